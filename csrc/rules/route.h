// The ops that a card leaves to the host's CPU. The chip's dtypes and saturation do not reach them.
#pragma once

#include "op/spec.h"

namespace npu_sim::rules {

namespace detail {
bool leaves_card(const op::Spec& op, op::Values values, const chip::Family& family);
}

// If so, it also gives torch_npu's warning, or its error where the user has forbidden that.
inline bool leaves_card(const op::Spec& op, op::Values values, const chip::Family& family) {
  return (op.falls_back || !op.on[index_of(family)].leaves_card.empty()) &&
         detail::leaves_card(op, values, family);
}

}  // namespace npu_sim::rules
