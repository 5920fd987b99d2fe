// The permutations of training: tokens to expert order and back, by indices.
#include "npu/moe/rows.h"
#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

constexpr int64_t kMaxIndex = 16777215;
constexpr int64_t kMaxChoices = 512;

// Only the padded mode would use restore_shape.
void require_unpadded(const op::Args& args) {
  args.require(!args.flag("padded_mode"), "padded_mode must be False");
  args.ignore({"restore_shape"});
}

int64_t choices_of(const Tensor& indices) {
  return indices.dim() == 2 ? indices.sym_size(1).guard_int(__FILE__, __LINE__) : 1;
}

op::Results permute(const op::Args& args) {
  const Tensor& tokens = args.tensor("tokens").scalar_type() == at::kChar ? args.tensor("tokens")
                                                                          : args.floats("tokens");
  require_unpadded(args);
  const Tensor indices = integers(args, "indices");
  args.require(tokens.dim() == 2 && (indices.dim() == 1 || indices.dim() == 2) &&
                   indices.size(0) == tokens.size(0),
               "expected tokens [T, H] and indices [T] or [T, K], but got ", tokens.sizes(),
               " and ", indices.sizes());
  const int64_t choices = choices_of(indices);
  rules::check(args, "expert_ids", choices <= kMaxChoices, "K must be at most 512.");
  rules::check(args, "expert_ids",
               indices.numel() == 0 || indices.max().item<int64_t>() < kMaxIndex,
               "indices must be below 16777215.");
  const Tensor order = indices.flatten().argsort(/*stable=*/true, 0);
  const int64_t wanted = args["num_out_tokens"].toOptional<int64_t>().value_or(0);
  const Tensor rows = order.slice(0, 0, wanted == 0 ? order.numel() : wanted)
                          .floor_divide(std::max<int64_t>(choices, 1));
  return {tokens.index_select(0, rows), inverse_of(order).to(at::kInt)};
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

// sorted_indices, as [tokens, choices].
Tensor places_by_token(const op::Args& args, int64_t kept, int64_t tokens, int64_t choices) {
  const Tensor places = places_among(args, "sorted_indices", kept);
  args.require(tokens >= 0 && choices >= 0 && places.numel() == tokens * choices,
               "sorted_indices must have T * K elements for ", tokens, " tokens and ", choices,
               " choices, but has ", places.numel());
  return places.view({tokens, choices});
}

Tensor tokens_grad(const op::Args& args, int64_t tokens, int64_t choices) {
  require_unpadded(args);
  const Tensor& grad = float_rows(args, "grad_permuted_tokens");
  return chosen_rows(grad, places_by_token(args, grad.size(0), tokens, choices)).sum(1);
}

op::Results permute_grad(const op::Args& args) {
  return {args.like("tokens", tokens_grad(args, float_rows(args, "tokens").size(0),
                                          choices_of(args.tensor("indices"))))};
}

op::Results permute_grad_v2(const op::Args& args) {
  return {tokens_grad(args, args.integer("tokens_size_0"), args.integer("num_topK"))
              .to(args["tokens_dtype"].toScalarType())};
}

op::Results permute_grad_v2_shapes(const op::Args& args) {
  const Tensor& grad = of_rank(args, "grad_permuted_tokens", 2);
  return {grad.new_empty_symint({args["tokens_size_0"].toSymInt(), grad.sym_size(1)},
                                args["tokens_dtype"].toScalarType())};
}

// Without probs, each token has one choice, of weight 1.
Tensor weights_of(const op::Args& args) {
  require_unpadded(args);
  const Tensor& places = args.tensor("sorted_indices");
  return args.tensor("probs").defined() ? op::widened(float_rows(args, "probs"))
                                        : places.new_ones({places.numel(), 1}, at::kFloat);
}

op::Results unpermute(const op::Args& args) {
  const Tensor& permuted = float_rows(args, "permuted_tokens");
  const Tensor probs = weights_of(args);
  const Tensor places = places_by_token(args, permuted.size(0), probs.size(0), probs.size(1));
  return {
      args.like("permuted_tokens", chosen_rows(permuted, places).mul_(probs.unsqueeze(2)).sum(1))};
}

op::Results unpermute_shapes(const op::Args& args) {
  const Tensor& permuted = args.tensor("permuted_tokens");
  const Tensor& probs = args.tensor("probs");
  return {permuted.new_empty_symint(
      {(probs.defined() ? probs : args.tensor("sorted_indices")).sym_size(0),
       permuted.sym_size(1)})};
}

// The second form is told the rows and dtype of permuted_tokens, and needs it only for probs.
template <bool kSecondForm>
op::Results unpermute_grad_shapes(const op::Args& args) {
  const Tensor& grad = float_rows(args, "grad_unpermuted_tokens");
  return {kSecondForm
              ? grad.new_empty_symint({args["permuted_tokens_size_0"].toSymInt(), grad.sym_size(1)},
                                      args["permuted_tokens_dtype"].toScalarType())
              : args.empty_like("permuted_tokens"),
          args.tensor("probs").defined() ? args.empty_like("probs") : grad.new_empty({})};
}

template <bool kSecondForm>
op::Results unpermute_grad(const op::Args& args) {
  op::Results results = unpermute_grad_shapes<kSecondForm>(args);
  const Tensor& rows_grad = results[0].toTensor();
  args.require(rows_grad.dim() == 2, "permuted_tokens must have 2 dimensions");
  const Tensor probs = weights_of(args);
  const Tensor grad =
      op::widened(args.shaped("grad_unpermuted_tokens", {probs.size(0), rows_grad.size(1)}))
          .unsqueeze(1);
  const Tensor places = places_by_token(args, rows_grad.size(0), probs.size(0), probs.size(1));
  rows_grad.copy_(
      summed_into(rows_grad.size(0), places.flatten(), grad.mul(probs.unsqueeze(2)).flatten(0, 1)));
  args.ignore({"permuted_tokens"});
  if (args.tensor("probs").defined()) {
    const Tensor& permuted = args.shaped("permuted_tokens", rows_grad.sizes());
    results[1].toTensor().copy_(chosen_rows(permuted, places).mul_(grad).sum(2));
  } else {
    results[1].toTensor().zero_();
  }
  return results;
}

const op::Kernels kPermuteKernels{
    {"npu::npu_moe_token_permute", permute, permute_shapes},
    {"npu::npu_moe_token_permute_grad", permute_grad, like_first},
    {"npu::npu_moe_token_permute_grad_v2", permute_grad_v2, permute_grad_v2_shapes},
    {"npu::npu_moe_token_unpermute", unpermute, unpermute_shapes},
    {"npu::npu_moe_token_unpermute_grad", unpermute_grad<false>, unpermute_grad_shapes<false>},
    {"npu::npu_moe_token_unpermute_grad_v2", unpermute_grad<true>, unpermute_grad_shapes<true>},
};

}  // namespace
}  // namespace npu_sim::npu
