// The conditions on a call's arguments that records name.
#pragma once

#include "op/spec.h"

namespace npu_sim::rules {

// `limit` is: measure, argument, least, most. Returns the complaint, or nothing if it is kept.
std::string broken_limit(const op::Spec& op, op::Values values, chip::Words limit);

// `condition` is a name and its parameters. Returns the chip's words for it, or null if it is not
// met.
const char* condition_met(const op::Spec& op, op::Values values, chip::Words condition);

}  // namespace npu_sim::rules
