// npu_scaled_masked_softmax: the softmax of x * scale, with masked scores set to -10000.
#include <ATen/ExpandUtils.h>

#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

constexpr double kMaskedScore = -10000;

const Tensor& mask_for(const op::Args& args, const Tensor& x) {
  const Tensor& mask = args.tensor("mask");
  args.require(mask.scalar_type() == at::kBool, "mask must be bool, but got ", mask.dtype());
  args.require(at::is_expandable_to(mask.sizes(), x.sizes()), "the mask's shape ", mask.sizes(),
               " must broadcast to ", x.sizes());
  args.require_simulated(!args.flag("fixed_triu_mask"), "fixed_triu_mask");
  return mask;
}

op::Results masked_softmax(const op::Args& args) {
  const Tensor x = op::widened(args.floats("x"));
  const Tensor& mask = mask_for(args, x);
  rules::check(args, "whole_mask",
               x.dim() < 2 ||
                   (mask.dim() >= 2 && mask.size(-1) == x.size(-1) && mask.size(-2) == x.size(-2)),
               "x and mask should be same in dim3 and dim4.");
  return {
      args.like("x", x.mul(args["scale"].toScalar()).masked_fill_(mask, kMaskedScore).softmax(-1))};
}

op::Results masked_softmax_backward(const op::Args& args) {
  const Tensor y = op::widened(args.floats("y"));
  const Tensor grad = op::widened(args.shaped("y_grad", y.sizes()));
  const Tensor unmasked = grad.sub(grad.mul(y).sum(-1, /*keepdim=*/true)).mul_(y);
  return {args.like("y_grad",
                    unmasked.mul_(args["scale"].toScalar()).masked_fill_(mask_for(args, y), 0))};
}

const op::Kernels kMaskedSoftmaxKernels{
    {"npu::npu_scaled_masked_softmax", masked_softmax,
     [](const op::Args& args) { return op::Results{args.empty_like("x")}; }},
    {"npu::npu_scaled_masked_softmax_backward", masked_softmax_backward,
     [](const op::Args& args) { return op::Results{args.empty_like("y_grad")}; }},
};

}  // namespace
}  // namespace npu_sim::npu
