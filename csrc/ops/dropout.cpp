// native_dropout has no generator argument, so the CPU kernel would draw from the CPU's stream.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>

#include "bridge/registration.h"
#include "host/scope.h"
#include "runtime/generator.h"

namespace npu_sim::ops {
namespace {

using at::Tensor;

// ATen converts uint8 with vectors, and bool one element at a time.
Tensor scaled_where(const Tensor& values, const Tensor& mask, double scale) {
  return mask.view(at::kByte).to(values.scalar_type()).mul_(values).mul_(scale);
}

void dropout(const c10::OperatorHandle& /*op*/, c10::Stack& stack) {
  const Tensor input = stack[0].toTensor();
  const double keep = 1 - stack[1].toDouble();
  if (!stack[2].toOptional<bool>().value_or(true)) {
    stack = {input.clone(), at::ones_like(input, at::kBool)};
    return;
  }
  const Tensor mask = at::empty_like(input, at::kBool);
  mask.view(at::kByte).bernoulli_(
      keep, runtime::next_host_generator(runtime::default_generator(host::Scope::card())));
  stack = {scaled_where(input, mask, keep == 0 ? 0 : 1 / keep), mask};
}

void dropout_backward(const c10::OperatorHandle& op, c10::Stack& stack) {
  const Tensor& grad = stack[0].toTensor();
  const Tensor& mask = stack[1].toTensor();
  if (mask.scalar_type() == at::kBool && grad.is_floating_point() && mask.sizes() == grad.sizes()) {
    stack = {scaled_where(grad, mask, stack[2].toDouble())};
  } else {
    bridge::run_cpu_kernel(op, stack);
  }
}

const bool kRegistered = [] {
  bridge::register_host_kernel({"native_dropout"}, dropout);
  bridge::register_host_kernel({"native_dropout_backward"}, dropout_backward);
  return true;
}();

}  // namespace
}  // namespace npu_sim::ops
