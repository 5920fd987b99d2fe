// The softmaxes of attention that is computed step by step.
#include <ATen/ExpandUtils.h>
#include <c10/util/accumulate.h>

#include "npu/arguments.h"
#include "npu/layers/formulas.h"
#include "op/registry.h"
#include "rules/precision.h"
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

// The softmax of x * scale, with masked scores set to -10000.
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
  return {args.like(
      "y_grad",
      softmax_slope(y, grad).mul_(args["scale"].toScalar()).masked_fill_(mask_for(args, y), 0))};
}

// Swin's window attention. x is [B, W, N, S1, S2], or has B and W as one axis.
op::Results softmax_with_position_bias(const op::Args& args) {
  const Tensor x = op::widened(args.floats("x"));
  args.require(x.dim() == 4 || x.dim() == 5, "x must have 4 or 5 dimensions, but has ", x.dim());
  args.ignore({"inner_precision_mode"});
  const auto addend = [&](const char* name, at::IntArrayRef shape) {
    const Tensor& given = args.floats(name);
    args.require(given.dim() >= 3 && given.numel() == c10::multiply_integers(shape) &&
                     given.size(-1) == x.size(-1) && given.size(-2) == x.size(-2),
                 name, "'s shape ", given.sizes(), " does not fit x's ", x.sizes());
    return given.reshape(shape);
  };
  Tensor scores = x.mul(args.real("scale_value")).flatten(0, -4);
  if (const Tensor& mask = args.tensor("atten_mask"); mask.defined()) {
    const int64_t windows = mask.dim() < 3 ? 1 : mask.size(mask.dim() == 5 ? 1 : 0);
    args.require(windows > 0 && scores.size(0) % windows == 0, "atten_mask's ", windows,
                 " windows must divide x's ", scores.size(0));
    scores = scores.unflatten(0, {scores.size(0) / windows, windows})
                 .add_(addend("atten_mask", {windows, 1, x.size(-2), x.size(-1)}));
  }
  scores.add_(addend("relative_pos_bias", x.sizes().slice(x.dim() - 3)));
  return {args.like("x", scores.softmax(-1).reshape(x.sizes()))};
}

op::Results softmax_in_place(const op::Args& args) {
  return {args.floats("input").copy_(args.wide("input").softmax(-1))};
}

// Turns the probabilities of attention into the gradient of their logits.
op::Results softmax_backward_in_place(const op::Args& args) {
  const Tensor& y = args.floats("input");
  const Tensor grad = rules::product(args.floats("grad_output"), args.floats("values").mT());
  args.require(grad.sizes() == y.sizes(), "grad_output times the transposed values has the shape ",
               grad.sizes(), ", but the input has ", y.sizes());
  return {y.copy_(softmax_slope(op::widened(y), op::widened(args.like("grad_output", grad))))};
}

const op::Kernels kSoftmaxKernels{
    {"npu::npu_scaled_masked_softmax", masked_softmax, like_first},
    {"npu::npu_scaled_masked_softmax_backward", masked_softmax_backward, like_first},
    {"npu::npu_masked_softmax_with_rel_pos_bias", softmax_with_position_bias, like_first},
    {"npu::npu_attn_softmax_", softmax_in_place, first_itself},
    {"npu::npu_attn_softmax_backward_", softmax_backward_in_place, first_itself},
};

}  // namespace
}  // namespace npu_sim::npu
