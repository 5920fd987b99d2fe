// npu_moe_gating_top_k_softmax: each token's most probable experts.
#include <ATen/ops/arange.h>
#include <c10/util/accumulate.h>

#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

op::Results gating_shapes(const op::Args& args) {
  const Tensor& x = args.floats("x");
  const int64_t k = args.integer("k");
  args.require(x.dim() == 2 || x.dim() == 3, "The x should be 2D or 3D");
  args.require(k >= 0 && k <= x.sym_size(-1), "The k should be in [0, ", x.sym_size(-1), "]");
  auto shape = x.sym_sizes().vec();
  shape.back() = k;
  return {x.new_empty_symint(shape), x.new_empty_symint(shape, at::kInt),
          x.new_empty_symint(shape, at::kInt)};
}

op::Results gating(const op::Args& args) {
  op::Results results = gating_shapes(args);
  const Tensor x = args.wide("x");
  const int64_t k = args.integer("k");
  rules::check(args, "most_experts", k <= 1024, "k is too large. It must be at most 1024.");
  const auto [probabilities, order] = x.softmax(-1).sort(/*stable=*/true, -1, /*descending=*/true);
  results[0].toTensor().copy_(probabilities.narrow(-1, 0, k));
  const Tensor experts = results[1].toTensor().copy_(order.narrow(-1, 0, k));
  const at::IntArrayRef tokens = x.sizes().slice(0, x.dim() - 1);
  if (const Tensor& finished = args.tensor("finished"); finished.defined()) {
    args.require(finished.scalar_type() == at::kBool && finished.sizes() == tokens,
                 "finished must be a bool tensor of the shape ", tokens, ", but is ",
                 finished.dtype(), " of ", finished.sizes());
    experts.masked_fill_(finished.unsqueeze(-1), x.size(-1));
  }
  const Tensor places = at::arange(experts.numel(), experts.options());
  results[2].toTensor().copy_(
      places.view({k, c10::multiply_integers(tokens)}).t().reshape(experts.sizes()));
  return results;
}

const op::Kernels kMoeGatingKernels{{"npu::npu_moe_gating_top_k_softmax", gating, gating_shapes}};

}  // namespace
}  // namespace npu_sim::npu
