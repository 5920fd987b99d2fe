// What torch_npu's fused ops share. Each is a function of host tensors that computes in fp32, run
// through the bridge like any op, so that it rounds and saturates once, at its outputs.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

#include "bridge/plan.h"
#include "ops/widening.h"

namespace npu_sim::fused {

using at::Tensor;
using ops::widened;

// One call's arguments, by the names in its schema.
class Arguments {
 public:
  Arguments(const c10::OperatorHandle& op, const c10::Stack& stack) : op_(op), stack_(stack) {}

  const c10::IValue& operator[](std::string_view name) const;

  // Undefined for None.
  [[nodiscard]] Tensor tensor(std::string_view name) const {
    return ops::tensor_or_undefined((*this)[name]);
  }

  // Also checks that it is fp16, bf16 or fp32.
  [[nodiscard]] Tensor floats(std::string_view name) const;

  // For a call that makes no sense.
  template <class... Message>
  void require(bool holds, const Message&... message) const {
    TORCH_CHECK(holds, name(), ": ", message...);
  }

  // For a documented limit of the chip's kernel, which NPU_SIM_STRICT=0 lifts.
  void limit(bool holds, const char* message) const;

  // For options that we do not simulate. None and an empty list count as unset.
  void require_unset(std::initializer_list<std::string_view> options) const;
  void require_simulated(bool holds, const std::string& what) const;

 private:
  [[nodiscard]] std::string name() const;

  const c10::OperatorHandle& op_;
  const c10::Stack& stack_;
};

using Forward = c10::Stack (*)(const Arguments&);

// Also sees `grad`, the gradient of the first result; the others are not differentiable. Returns
// the gradients of the leading tensor arguments.
using Backward = std::vector<Tensor> (*)(const Arguments&);

void define_with_kernels(const char* schema, bridge::HostKernel forward,
                         bridge::HostKernel backward);

// Defines npu::<schema> for the device, for meta tensors and for autograd. Returns true.
template <Forward kForward, Backward kBackward = nullptr>
bool define(const char* schema) {
  bridge::HostKernel backward = nullptr;
  if constexpr (kBackward != nullptr) {
    backward = [](const c10::OperatorHandle& op, c10::Stack& stack) {
      stack = {kBackward(Arguments(op, stack))};
    };
  }
  define_with_kernels(
      schema,
      [](const c10::OperatorHandle& op, c10::Stack& stack) {
        stack = kForward(Arguments(op, stack));
      },
      backward);
  return true;
}

}  // namespace npu_sim::fused
