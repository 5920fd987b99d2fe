#include "npu/attention/core.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include <cfloat>
#include <cmath>

#include "rules/precision.h"

namespace npu_sim::npu::attention {
namespace {

constexpr int64_t kLeastRows = 256;
constexpr double kNearlyOne = 1 - 1e-5;

// The rows of all the query heads that share a key head, one after another.
Tensor folded(const Tensor& tensor, int64_t key_heads) {
  return tensor.reshape(
      {tensor.size(0), key_heads, tensor.size(1) / key_heads * tensor.size(2), tensor.size(3)});
}

}  // namespace

std::vector<Span> row_blocks(int64_t heads, int64_t queries, int64_t keys) {
  const int64_t rows = std::max(kScoresPerStep / std::max<int64_t>(heads * keys, 1), kLeastRows);
  std::vector<Span> blocks;
  for (int64_t row = 0; row < queries; row += rows) {
    blocks.push_back({row, std::min(rows, queries - row)});
  }
  return blocks;
}

Window Window::of_mode(int64_t sparse_mode, Window band, int64_t queries, int64_t keys) {
  const int64_t all = queries + keys;
  const int64_t shift = sparse_mode >= kCausalFromBottomRight ? keys - queries : 0;
  if (sparse_mode != kMaskAndWindow && sparse_mode != kBand) {
    return {all, sparse_mode == kWholeMask ? all : shift};
  }
  const auto reach = [&](int64_t tokens) { return std::clamp(tokens, -2 * all, 2 * all); };
  return {reach(band.before) - shift, reach(band.after) + shift};
}

Tensor Window::outside(const Tensor& like, Span rows, int64_t keys) const {
  return like.new_ones({rows.length, keys}, at::kBool)
      .tril_(rows.start + after)
      .triu_(rows.start - before)
      .logical_not_();
}

Tensor distances(const Tensor& like, Span rows, int64_t keys, int64_t shift, bool root) {
  const auto count = [&](int64_t n) { return at::arange(n, like.options().dtype(at::kFloat)); };
  const Tensor apart = count(rows.length).add_(rows.start + shift).unsqueeze(1).sub(count(keys));
  return root ? apart.abs_().sqrt_() : apart.abs_();
}

Tensor shared_product(const Tensor& by_query_head, const Tensor& by_key_head) {
  const auto sizes = by_query_head.sizes();
  return rules::product(folded(by_query_head, by_key_head.size(1)), by_key_head)
      .reshape({sizes[0], sizes[1], sizes[2], by_key_head.size(3)});
}

void Operands::append_rope(const Tensor& query_rope, const Tensor& key_rope) {
  q = at::cat({q, query_rope}, -1);
  k = at::cat({k, key_rope}, -1);
}

Step::Step(Operands operands, Statistics given)
    : statistics(std::move(given)), in_(std::move(operands)) {
  in_.q = op::widened(in_.q).mul(in_.scale);
  weights_ = shared_product(in_.q, in_.k.mT());
  if (in_.bias.defined()) {
    weights_.add_(op::widened(in_.bias));
  }
  if (in_.hidden.defined()) {
    weights_.add_(at::zeros_like(in_.hidden, at::kFloat)
                      .masked_fill_(in_.hidden, in_.zeroes_empty_rows ? -INFINITY : -FLT_MAX));
  }
  if (in_.sink.defined()) {
    in_.sink = op::widened(in_.sink).reshape({-1, 1, 1});
  }
  if (statistics.max.defined()) {
    weights_.sub_(statistics.max).exp_();
    return;
  }
  auto& [max, sum] = statistics;
  max = weights_.detach().amax(-1, /*keepdim=*/true).clamp_min_(-FLT_MAX);
  max = in_.sink.defined() ? max.maximum(in_.sink.detach()) : max;
  sum = weights_.sub_(max).exp_().sum(-1, /*keepdim=*/true);
  sum = in_.sink.defined() ? sum.add(in_.sink.sub(max).exp()) : sum;
}

Tensor Step::after_dropout(const Tensor& tensor) const {
  return in_.kept.defined() ? tensor.mul(in_.kept) : tensor;
}

Tensor Step::output() const {
  const Tensor weights =
      in_.has_int8_weights
          ? weights_.mul(INT8_MAX).to(at::kHalf).round_().to(at::kFloat).div_(INT8_MAX)
          : after_dropout(weights_);
  return shared_product(weights, in_.v).div_(statistics.divisor());
}

Step::Gradients Step::backward(const Tensor& grad, const Tensor& whole_output) const {
  const auto for_key_heads = [key_heads = in_.k.size(1)](const Tensor& scores, const Tensor& rows) {
    return rules::product(folded(scores, key_heads).mT(), folded(rows, key_heads));
  };
  const Tensor probabilities = weights_.div(statistics.divisor());
  const Tensor to_sink = in_.sink.defined()
                             ? in_.sink.sub(statistics.max).exp_().div_(statistics.divisor())
                             : Tensor();
  const Tensor grad_scores = after_dropout(shared_product(grad, in_.v.mT())).mul_(probabilities);
  Tensor mean = grad_scores.sum(-1, /*keepdim=*/true);
  if (whole_output.defined()) {
    // The output is rounded, so it serves only for rows that also attend to other calls' keys.
    const Tensor covered = probabilities.sum(-1, /*keepdim=*/true);
    mean = mean.where((to_sink.defined() ? covered.add(to_sink) : covered).gt(kNearlyOne),
                      op::widened(grad).mul(whole_output).sum(-1, /*keepdim=*/true));
  }
  grad_scores.addcmul_(probabilities, mean, -1);
  return {.q = shared_product(grad_scores, in_.k).mul_(in_.scale),
          .k = for_key_heads(grad_scores, in_.q),
          .v = for_key_heads(after_dropout(probabilities), grad),
          .bias = grad_scores,
          .sink = to_sink.defined() ? to_sink.mul_(mean).sum({0, 2, 3}).neg_() : Tensor()};
}

Operands block_of(const Operands& sequence, Span rows, Masking masking) {
  Operands block = sequence;
  block.q = rows.of(sequence.q, 2);
  masking(block, rows);
  return block;
}

Attended attend(const Operands& sequence, Masking masking) {
  const Tensor& q = sequence.q;
  if (q.size(2) == 0 || sequence.k.size(2) == 0) {
    const auto filled = [&](int64_t size, double value) {
      return q.new_full({q.size(0), q.size(1), q.size(2), size}, value, at::kFloat);
    };
    return {filled(sequence.v.size(3), 0), {filled(1, -FLT_MAX), filled(1, 0)}};
  }
  Operands wide = sequence;
  wide.k = op::widened(wide.k);
  wide.v = op::widened(wide.v);
  std::array<std::vector<Tensor>, 3> parts;
  for (const Span rows : row_blocks(q.size(1), q.size(2), wide.k.size(2))) {
    const Step step(block_of(wide, rows, masking));
    parts[0].push_back(step.output());
    parts[1].push_back(step.statistics.max);
    parts[2].push_back(step.statistics.sum);
  }
  return {at::cat(parts[0], 2), {at::cat(parts[1], 2), at::cat(parts[2], 2)}};
}

Merge::Merge(const Statistics& parts) {
  statistics.max = parts.max.amax(0).clamp_min_(-FLT_MAX);
  shares = parts.max.sub(statistics.max).exp_().mul_(parts.sum);
  statistics.sum = shares.sum(0);
  shares.div_(statistics.divisor());
}

}  // namespace npu_sim::npu::attention
