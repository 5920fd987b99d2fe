// The dispatcher's kernels that lead into a Call.
#pragma once

#include "bridge/plan.h"

namespace npu_sim::bridge {

c10::KernelFunction make_entry(const c10::OperatorHandle& op, HostKernel kernel);

}  // namespace npu_sim::bridge
