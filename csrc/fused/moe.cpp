// npu_moe_token_permute and npu_moe_token_unpermute: tokens to expert order and back.
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include "fused/definition.h"

namespace npu_sim::fused {
namespace {

constexpr int64_t kMaxExpertsPerToken = 512;
constexpr int64_t kMaxIndex = 16777215;

Tensor checked_indices(const Arguments& arguments, const char* name) {
  arguments.require(!arguments["padded_mode"].toBool(), "padded_mode must be False");
  Tensor indices = arguments.tensor(name);
  arguments.require(indices.scalar_type() == at::kInt || indices.scalar_type() == at::kLong, name,
                    " must be int32 or int64, but got ", indices.dtype());
  arguments.limit(indices.numel() < kMaxIndex, "there must be fewer than 16777215 indices.");
  return indices;
}

struct Routing {
  explicit Routing(const Arguments& arguments) : tokens(arguments.floats("tokens")) {
    const Tensor indices = checked_indices(arguments, "indices");
    arguments.require(tokens.dim() == 2 && (indices.dim() == 1 || indices.dim() == 2) &&
                          indices.size(0) == tokens.size(0),
                      "expected tokens [T, H] and indices [T] or [T, K], but got ", tokens.sizes(),
                      " and ", indices.sizes());
    const int64_t experts_per_token = indices.dim() == 2 ? indices.size(1) : 1;
    arguments.limit(experts_per_token <= kMaxExpertsPerToken, "K must be at most 512.");
    arguments.limit(
        indices.is_meta() || indices.numel() == 0 || indices.max().item<int64_t>() < kMaxIndex,
        "indices must be below 16777215.");
    order = indices.flatten().argsort(/*stable=*/true, 0);
    const int64_t wanted = arguments["num_out_tokens"].toOptional<int64_t>().value_or(0);
    source_rows = order.slice(0, 0, wanted == 0 ? order.numel() : wanted)
                      .floor_divide(std::max<int64_t>(experts_per_token, 1));
  }

  Tensor tokens;
  Tensor order;
  Tensor source_rows;
};

c10::Stack permute(const Arguments& arguments) {
  const Routing routing(arguments);
  const Tensor places = at::arange(routing.order.numel(), routing.order.options().dtype(at::kInt));
  return {routing.tokens.index_select(0, routing.source_rows),
          places.scatter(0, routing.order, places)};
}

std::vector<Tensor> permute_backward(const Arguments& arguments) {
  const Routing routing(arguments);
  const Tensor grad = widened(arguments.tensor("grad"));
  return {grad.new_zeros(routing.tokens.sizes())
              .index_add_(0, routing.source_rows, grad)
              .to(routing.tokens.scalar_type())};
}

struct Combination {
  explicit Combination(const Arguments& arguments)
      : permuted(arguments.floats("permuted_tokens")),
        places(checked_indices(arguments, "sorted_indices")) {
    arguments.require_unset({"restore_shape"});
    arguments.require(permuted.dim() == 2 && places.dim() == 1,
                      "expected 2-D permuted_tokens and 1-D sorted_indices, but got ",
                      permuted.sizes(), " and ", places.sizes());
    probs = arguments.tensor("probs").defined()
                ? widened(arguments.floats("probs"))
                : permuted.new_ones({places.numel(), 1}, at::kFloat);
    arguments.require(probs.dim() == 2 && probs.numel() == places.numel(),
                      "probs must be [T, K] with T * K = ", places.numel(), ", but got ",
                      probs.sizes());
    // Rows that num_out_tokens dropped contribute nothing.
    const int64_t dropped = places.numel() - permuted.size(0);
    rows = dropped > 0 ? at::constant_pad_nd(permuted, {0, 0, 0, dropped}) : permuted;
  }

  // [T, K, H]
  [[nodiscard]] Tensor gathered() const {
    return widened(rows.index_select(0, places)).unflatten(0, probs.sizes());
  }

  Tensor permuted;
  Tensor places;
  Tensor probs;
  Tensor rows;
};

c10::Stack unpermute(const Arguments& arguments) {
  const Combination x(arguments);
  return {x.gathered().mul_(x.probs.unsqueeze(2)).sum(1).to(x.permuted.scalar_type())};
}

std::vector<Tensor> unpermute_backward(const Arguments& arguments) {
  const Combination x(arguments);
  const Tensor grad = widened(arguments.tensor("grad")).unsqueeze(1);
  const Tensor grad_rows =
      grad.new_zeros(x.rows.sizes())
          .index_add_(0, x.places, grad.mul(x.probs.unsqueeze(2)).flatten(0, 1));
  std::vector<Tensor> grads{grad_rows.slice(0, 0, x.permuted.size(0)).to(x.permuted.scalar_type())};
  if (const Tensor probs = arguments.tensor("probs"); probs.defined()) {
    grads.insert(grads.end(), {Tensor(), x.gathered().mul_(grad).sum(2).to(probs.scalar_type())});
  }
  return grads;
}

const bool kDefined =
    define<permute, permute_backward>(
        "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None,"
        " bool padded_mode=False) -> (Tensor, Tensor)") &&
    define<unpermute, unpermute_backward>(
        "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None,"
        " bool padded_mode=False, int[]? restore_shape=None) -> Tensor");

}  // namespace
}  // namespace npu_sim::fused
