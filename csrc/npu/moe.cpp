// npu_moe_token_permute and npu_moe_token_unpermute: tokens to expert order and back.
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

constexpr int64_t kMaxIndex = 16777215;

const Tensor& checked_indices(const op::Args& args, const char* name) {
  args.require(!args.flag("padded_mode"), "padded_mode must be False");
  const Tensor& indices = args.tensor(name);
  args.require(indices.scalar_type() == at::kInt || indices.scalar_type() == at::kLong, name,
               " must be int32 or int64, but got ", indices.dtype());
  return indices;
}

op::Results permute(const op::Args& args) {
  const Tensor& tokens = args.tensor("tokens").scalar_type() == at::kChar ? args.tensor("tokens")
                                                                          : args.floats("tokens");
  const Tensor& indices = checked_indices(args, "indices");
  args.require(tokens.dim() == 2 && (indices.dim() == 1 || indices.dim() == 2) &&
                   indices.size(0) == tokens.size(0),
               "expected tokens [T, H] and indices [T] or [T, K], but got ", tokens.sizes(),
               " and ", indices.sizes());
  const int64_t experts_per_token = indices.dim() == 2 ? indices.size(1) : 1;
  rules::check(args, "expert_ids", experts_per_token <= 512, "K must be at most 512.");
  rules::check(args, "expert_ids",
               indices.numel() == 0 || indices.max().item<int64_t>() < kMaxIndex,
               "indices must be below 16777215.");
  const Tensor order = indices.flatten().argsort(/*stable=*/true, 0);
  const int64_t wanted = args["num_out_tokens"].toOptional<int64_t>().value_or(0);
  const Tensor rows = order.slice(0, 0, wanted == 0 ? order.numel() : wanted)
                          .floor_divide(std::max<int64_t>(experts_per_token, 1));
  const Tensor places = at::arange(order.numel(), order.options().dtype(at::kInt));
  return {tokens.index_select(0, rows), places.scatter(0, order, places)};
}

op::Results permute_shapes(const op::Args& args) {
  const Tensor& tokens = args.tensor("tokens");
  const c10::SymInt all = args.tensor("indices").sym_numel();
  const int64_t wanted = args["num_out_tokens"].toOptional<int64_t>().value_or(0);
  const c10::SymInt rows =
      wanted > 0 ? all.min(wanted) : (wanted == 0 ? all : (all + wanted).max(0));
  return {tokens.new_empty_symint({rows, tokens.sym_size(1)}),
          tokens.new_empty_symint({all}, at::kInt)};
}

op::Results unpermute(const op::Args& args) {
  const Tensor& permuted = args.floats("permuted_tokens");
  const Tensor& places = checked_indices(args, "sorted_indices");
  args.require(permuted.dim() == 2 && places.dim() == 1,
               "expected 2-D permuted_tokens and 1-D sorted_indices, but got ", permuted.sizes(),
               " and ", places.sizes());
  const Tensor probs = args.tensor("probs").defined()
                           ? op::widened(args.floats("probs"))
                           : permuted.new_ones({places.numel(), 1}, at::kFloat);
  args.require(probs.dim() == 2 && probs.numel() == places.numel(),
               "probs must be [T, K] with T * K = ", places.numel(), ", but got ", probs.sizes());
  // The index -1, and those of rows that num_out_tokens dropped, get a row of zeros.
  const int64_t kept = permuted.size(0);
  const Tensor dropped =
      places.eq(-1).logical_or_(places.ge(kept).logical_and_(places.lt(places.numel())));
  const bool drops = dropped.any().item<bool>();
  const Tensor rows =
      drops ? at::constant_pad_nd(permuted, {0, 0, 0, 1})
                  .index_select(0,
                                places.masked_fill(places.eq(kept), -1).masked_fill_(dropped, kept))
            : permuted.index_select(0, places);
  return {args.like("permuted_tokens",
                    op::widened(rows).unflatten(0, probs.sizes()).mul_(probs.unsqueeze(2)).sum(1))};
}

op::Results unpermute_shapes(const op::Args& args) {
  const Tensor& permuted = args.tensor("permuted_tokens");
  const Tensor& probs = args.tensor("probs");
  return {permuted.new_empty_symint(
      {(probs.defined() ? probs : args.tensor("sorted_indices")).sym_size(0),
       permuted.sym_size(1)})};
}

const op::Kernels kMoeKernels{
    {"npu::npu_moe_token_permute", permute, permute_shapes},
    {"npu::npu_moe_token_unpermute", unpermute, unpermute_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
