// The CPU adds 16-bit terms one at a time, rounding each sum. These gather the terms that are used,
// and sum them in fp32: widening a whole table would cost far more.
#include <ATen/ops/_unique.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/nll_loss_forward.h>

#include "op/registry.h"
#include "rules/precision.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;

bool is_16_bit(const op::Args& args) {
  return rules::needs_widening(args, runtime::dtype_set(at::kHalf, at::kBFloat16));
}

// The rows that `index` names, and the place among them of each of its elements.
std::tuple<Tensor, Tensor> rows_of(const Tensor& index) {
  return at::_unique(index.to(at::kLong), /*sorted=*/false, /*return_inverse=*/true);
}

op::Results index_add(const op::Args& args) {
  const Tensor& self = args.tensor("self");
  const Tensor& index = args.tensor("index");
  if (!is_16_bit(args) || self.dim() == 0 || index.is_floating_point()) {
    return args.run_on_cpu();
  }
  const auto [rows, places] = rows_of(index);
  const at::Scalar alpha = args["alpha"].toScalar();
  if (rows.numel() == index.numel() && alpha.equal(1)) {
    return args.run_on_cpu();
  }
  const int64_t dim = args.integer("dim");
  const Tensor sums =
      op::widened(self.index_select(dim, rows)).index_add_(dim, places, args.wide("source"), alpha);
  const Tensor result = args.op.arguments[0].written ? self : self.clone();
  return {result.index_copy_(dim, rows, args.like("self", sums))};
}

op::Results embedding_backward(const op::Args& args) {
  if (!is_16_bit(args)) {
    return args.run_on_cpu();
  }
  const auto [rows, places] = rows_of(args.tensor("indices"));
  const Tensor sums =
      at::embedding_dense_backward(args.wide("grad_output"), places, rows.numel(),
                                   /*padding_idx=*/-1, args.flag("scale_grad_by_freq"));
  const int64_t count = args.integer("num_weights");
  const Tensor table = args.tensor("grad_output").new_zeros({count, sums.size(1)});
  table.index_copy_(0, rows, args.like("grad_output", sums));
  if (const int64_t padding = args.integer("padding_idx"); padding >= 0 && padding < count) {
    table[padding].zero_();
  }
  return {table};
}

op::Results nll_loss(const op::Args& args) {
  const int64_t reduction = args.integer("reduction");
  if (!is_16_bit(args) || reduction == at::Reduction::None) {
    return args.run_on_cpu();
  }
  const Tensor& target = args.tensor("target");
  const int64_t ignored = args.integer("ignore_index");
  const Tensor& self = args.tensor("self");
  Tensor losses = op::widened(
      std::get<0>(at::nll_loss_forward(self, target, {}, at::Reduction::None, ignored)));
  Tensor weights = target.ne(ignored).to(at::kFloat);
  if (const Tensor per_class = args.wide("weight"); per_class.defined()) {
    args.require(per_class.dim() == 1 && per_class.numel() == self.size(-1),
                 "weight tensor should be defined either for all ", self.size(-1),
                 " classes or no classes");
    weights.mul_(per_class.take(target.masked_fill(target.eq(ignored), 0)));
    losses = losses.mul(weights);
  }
  const Tensor total = weights.sum();
  return {
      args.like("self", reduction == at::Reduction::Mean ? losses.sum().div_(total) : losses.sum()),
      args.like("self", total)};
}

const op::Kernels kIndexedSumsKernels{{"nll_loss_forward", nll_loss},
                                      {"index_add", index_add},
                                      {"embedding_dense_backward", embedding_backward}};

}  // namespace
}  // namespace npu_sim::aten
