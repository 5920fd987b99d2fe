// Shows a boxed call's arguments to the chip rules.
#pragma once

#include "bridge/plan.h"
#include "policy/refusal.h"
#include "policy/result_rule.h"

namespace npu_sim::bridge {

using Arguments = c10::ArrayRef<c10::IValue>;

// Calls visit(tensor) for each defined tensor in a tensor, a list, or a None.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  const auto visit_one = [&](const c10::IValue& item) {
    if (item.isTensor() && item.toTensor().defined()) {
      visit(item.toTensor());
    }
  };
  if (value.isList()) {
    std::ranges::for_each(value.toListRef(), visit_one);
  } else {
    visit_one(value);
  }
}

// Checks that the arguments are on one card, as CUDA does, and returns it.
c10::DeviceIndex card_of(const Plan& plan, Arguments arguments);

policy::Inspection inspect(const Plan& plan, Arguments arguments);

inline bool is_written(const Plan& plan, Arguments arguments, size_t position) {
  const Plan::Argument& argument = plan.arguments[position];
  return argument.written ||
         (argument.running_statistic && (!plan.training || arguments[*plan.training].toBool()));
}

// False if this call only moves values, or writes nothing.
bool computes(const Plan& plan, Arguments arguments);

// The arguments are on the host.
void add_operands(policy::ResultRule& rule, const Plan& plan, Arguments arguments);

}  // namespace npu_sim::bridge
