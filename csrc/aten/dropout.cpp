// native_dropout has no generator argument, so the CPU kernel would draw from the CPU's stream.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>

#include "op/registry.h"
#include "runtime/generator.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;

// ATen converts uint8 with vectors, and bool one element at a time.
Tensor scaled_where(const Tensor& values, const Tensor& mask, double scale) {
  return mask.view(at::kByte).to(values.scalar_type()).mul_(values).mul_(scale);
}

op::Results dropout(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  const double keep = 1 - args.real("p");
  if (!args["train"].toOptional<bool>().value_or(true)) {
    return {input.clone(), at::ones_like(input, at::kBool)};
  }
  const Tensor mask = at::empty_like(input, at::kBool);
  mask.view(at::kByte).bernoulli_(
      keep, runtime::next_host_generator(runtime::default_generator(args.card)));
  return {scaled_where(input, mask, keep == 0 ? 0 : 1 / keep), mask};
}

op::Results dropout_backward(const op::Args& args) {
  const Tensor& grad = args.tensor("grad_output");
  const Tensor& mask = args.tensor("mask");
  if (mask.scalar_type() == at::kBool && grad.is_floating_point() && mask.sizes() == grad.sizes()) {
    return {scaled_where(grad, mask, args.real("scale"))};
  }
  return args.run_on_cpu();
}

const op::Kernels kDropoutKernels{{"native_dropout", dropout},
                                  {"native_dropout_backward", dropout_backward}};

}  // namespace
}  // namespace npu_sim::aten
