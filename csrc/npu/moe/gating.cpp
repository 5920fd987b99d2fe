// The gates of a mixture of experts: each token's best experts, and their weights.
#include <ATen/ops/softplus.h>
#include <c10/util/accumulate.h>

#include "npu/layers/formulas.h"
#include "npu/moe/rows.h"
#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

constexpr int64_t kMostChoices = 1024;
constexpr int64_t kMostExperts = 2048;

// The positions of the `k` highest scores. The lower position wins a tie.
Tensor best(const Tensor& scores, int64_t k) {
  return scores.argsort(/*stable=*/true, -1, /*descending=*/true).narrow(-1, 0, k);
}

// Equal groups of neighbouring experts. A group scores the sum of its `summed` best.
struct Groups {
  const char* count;
  const char* kept;
  int64_t summed;
};

// Gives `filler` to the experts outside each token's best groups.
Tensor in_best_groups(const op::Args& args, const Tensor& scores, Groups groups, double filler) {
  const int64_t experts = scores.size(1);
  const int64_t count = integer_in(args, groups.count, 1, experts);
  const int64_t kept = integer_in(args, groups.kept, 1, count);
  args.require(experts % count == 0, groups.count, " must divide the ", experts,
               " experts, but is ", count);
  if (kept == count) {
    return scores;
  }
  args.require(groups.summed >= 1 && groups.summed <= experts / count, "a group of ",
               experts / count, " experts cannot be scored by its best ", groups.summed);
  const Tensor grouped = scores.unflatten(1, {count, experts / count});
  const Tensor totals = std::get<0>(grouped.topk(groups.summed)).sum(2);
  const Tensor lost = totals.new_ones(totals.sizes(), at::kBool).scatter(1, best(totals, kept), 0);
  return grouped.masked_fill(lost.unsqueeze(2), filler).flatten(1);
}

// The weights and the experts.
op::Results choice_shapes(const op::Args& args, at::ScalarType dtype) {
  const Tensor& x = args.floats("x");
  const int64_t k = args.integer("k");
  args.require(x.dim() == 2 || x.dim() == 3, "The x should be 2D or 3D");
  args.require(k >= 0 && k <= x.sym_size(-1), "The k should be in [0, ", x.sym_size(-1), "]");
  auto shape = x.sym_sizes().vec();
  shape.back() = k;
  return {x.new_empty_symint(shape, dtype), x.new_empty_symint(shape, at::kInt)};
}

// The k best experts. A finished token gets one past the last.
void choose_by_softmax(const op::Args& args, const Tensor& scores, bool softmax_of_chosen,
                       const op::Results& results) {
  const int64_t k = args.integer("k");
  rules::check(args, "most_experts", k <= kMostChoices, "k is too large. It must be at most 1024.");
  const Tensor chosen = best(scores, k);
  const Tensor weights = scores.gather(-1, chosen);
  results[0].toTensor().copy_(softmax_of_chosen ? weights.softmax(-1) : weights);
  const Tensor experts = results[1].toTensor().copy_(chosen);
  if (const Tensor& finished = args.tensor("finished"); finished.defined()) {
    const at::IntArrayRef tokens = scores.sizes().slice(0, scores.dim() - 1);
    args.require(finished.scalar_type() == at::kBool && finished.sizes() == tokens,
                 "finished must be a bool tensor of the shape ", tokens, ", but is ",
                 finished.dtype(), " of ", finished.sizes());
    experts.masked_fill_(finished.unsqueeze(-1), scores.size(-1));
  }
}

op::Results softmax_gate_shapes(const op::Args& args) {
  op::Results results = choice_shapes(args, args.tensor("x").scalar_type());
  results.emplace_back(
      args.tensor("x").new_empty_symint(results[1].toTensor().sym_sizes(), at::kInt));
  return results;
}

op::Results softmax_gate(const op::Args& args) {
  op::Results results = softmax_gate_shapes(args);
  choose_by_softmax(args, args.wide("x").softmax(-1), /*softmax_of_chosen=*/false, results);
  const Tensor& rows = results[2].toTensor();
  const int64_t tokens = c10::multiply_integers(rows.sizes().slice(0, rows.dim() - 1));
  rows.copy_(count_to(rows.numel(), rows).view({rows.size(-1), tokens}).t().reshape(rows.sizes()));
  return results;
}

bool returns_softmax(const op::Args& args) {
  const bool wanted = args["output_softmax"].toOptional<bool>().value_or(false);
  return integer_in(args, "renorm", 0, 1) == 0 && wanted;
}

op::Results softmax_gate_v2_shapes(const op::Args& args) {
  const Tensor& x = args.tensor("x");
  op::Results results = choice_shapes(args, x.scalar_type());
  results.emplace_back(returns_softmax(args) ? x.new_empty_symint(x.sym_sizes(), at::kFloat)
                                             : x.new_empty({0}, at::kFloat));
  return results;
}

op::Results softmax_gate_v2(const op::Args& args) {
  op::Results results = softmax_gate_v2_shapes(args);
  const bool renorm = integer_in(args, "renorm", 0, 1) == 1;
  const Tensor scores = renorm ? args.wide("x") : args.wide("x").softmax(-1);
  choose_by_softmax(args, scores, renorm, results);
  if (returns_softmax(args)) {
    results[2] = scores;
  }
  return results;
}

// How npu_moe_gating_top_k turns logits into weights.
struct Scoring {
  // In the order of norm_type.
  enum class Norm : uint8_t { kSoftmax, kSigmoidShares, kRootSoftplusShares, kSigmoid };

  explicit Scoring(const op::Args& args)
      : norm(static_cast<Norm>(integer_in(args, "norm_type", 0, 3))),
        shares(integer_in(args, "renorm", 0, 1) == 1 || norm == Norm::kSigmoidShares ||
               norm == Norm::kRootSoftplusShares),
        factor(args.real("routed_scaling_factor")),
        epsilon(args.real("eps")) {}

  [[nodiscard]] Tensor scores(const Tensor& x) const {
    if (norm == Norm::kRootSoftplusShares) {
      return at::softplus(x).sqrt();
    }
    return norm == Norm::kSoftmax ? x.softmax(1) : x.sigmoid();
  }

  [[nodiscard]] Tensor total(const Tensor& chosen) const {
    return chosen.sum(1, /*keepdim=*/true).add(epsilon);
  }

  Norm norm;
  bool shares;  // The chosen scores are divided by their sum.
  double factor;
  double epsilon;
};

Tensor experts_by_token_id(const op::Args& args, const Tensor& scores) {
  args.ignore({"k_group", "group_count", "group_select_mode"});
  const int64_t words = of_rank(args, "tid2eid", 2).size(0);
  const Tensor ids = integers(args, "input_ids", {scores.size(0)});
  const Tensor table = integers(args, "tid2eid", {words, args.integer("k")});
  return within(args, "tid2eid", table.index_select(0, within(args, "input_ids", ids, 0, words)), 0,
                scores.size(1));
}

Tensor experts_by_score(const op::Args& args, const Tensor& scores) {
  const Groups groups{.count = "group_count",
                      .kept = "k_group",
                      .summed = integer_in(args, "group_select_mode", 0, 1) + 1};
  const Tensor eligible = in_best_groups(args, scores, groups, -INFINITY);
  const int64_t most = scores.size(1) / args.integer("group_count") * args.integer("k_group");
  return best(eligible, integer_in(args, "k", 1, most));
}

op::Results grouped_gate(const op::Args& args) {
  const Tensor x = op::widened(float_rows(args, "x"));
  rules::check(args, "most_experts", x.size(1) <= kMostExperts,
               "there may be at most 2048 experts.");
  const Tensor bias = wide_if_given(args, "bias", {x.size(1)});
  if (bias.defined()) {
    require_dtype_of(args, "x", {"bias"});
  }
  const bool hashed = args.tensor("input_ids").defined();
  args.require(hashed == args.tensor("tid2eid").defined(),
               "input_ids and tid2eid must be both provided or both omitted");
  args.ignore({"out_flag"});
  const Scoring scoring(args);
  rules::check(
      args, "norm_types",
      scoring.norm != Scoring::Norm::kSigmoid &&
          (scoring.norm != Scoring::Norm::kRootSoftplusShares || args.integer("group_count") == 1),
      "norm_type must be 0, 1 or, with group_count=1, 2.");
  const Tensor scores = scoring.scores(x);
  const Tensor experts = hashed
                             ? experts_by_token_id(args, scores)
                             : experts_by_score(args, bias.defined() ? scores.add(bias) : scores);
  const Tensor chosen = scores.gather(1, experts);
  const Tensor weights = scoring.shares ? chosen.div(scoring.total(chosen)) : chosen;
  return {args.like("x", weights.mul(scoring.factor)), experts.to(at::kInt), scores.detach()};
}

op::Results grouped_gate_shapes(const op::Args& args) {
  const Tensor& x = of_rank(args, "x", 2);
  op::Results results = choice_shapes(args, x.scalar_type());
  results.emplace_back(x.new_empty_symint(x.sym_sizes(), at::kFloat));
  return results;
}

op::Results grouped_gate_backward(const op::Args& args) {
  const Tensor scores = op::widened(float_rows(args, "x_norm"));
  const at::DimVector shape{scores.size(0), of_rank(args, "grad_y", 2).size(1)};
  const Tensor experts =
      within(args, "expertIdx", integers(args, "expertIdx", shape), 0, scores.size(1));
  const Scoring scoring(args);
  args.require(scoring.norm != Scoring::Norm::kRootSoftplusShares, "norm_type=2 has no backward");
  rules::check(args, "sigmoid_only", scoring.norm == Scoring::Norm::kSigmoidShares,
               "norm_type must be 1.");
  const Tensor grad = op::widened(args.shaped("grad_y", shape)).mul(scoring.factor);
  if (scoring.shares) {
    const Tensor chosen = scores.gather(1, experts);
    const Tensor total = scoring.total(chosen);
    grad.sub_(grad.mul(chosen).sum(1, /*keepdim=*/true).div_(total)).div_(total);
  }
  const Tensor spread = scores.new_zeros(scores.sizes()).scatter_add_(1, experts, grad);
  return {args.like("grad_y", scoring.norm == Scoring::Norm::kSoftmax
                                  ? softmax_slope(scores, spread)
                                  : spread.mul_(scores).mul_(scores.neg().add_(1)))};
}

op::Results grouped_gate_backward_shapes(const op::Args& args) {
  return {args.tensor("grad_y").new_empty_symint(args.tensor("x_norm").sym_sizes())};
}

op::Results zero_other_groups(const op::Args& args) {
  const Tensor& scores = float_rows(args, "self");
  const Groups groups{.count = "group_num", .kept = "k", .summed = args.integer("n")};
  scores.copy_(in_best_groups(args, op::widened(scores), groups, 0));
  return {};
}

// An expert may have several copies, which the tokens take in turn.
Tensor copies_of(const op::Args& args, const Tensor& experts) {
  const int64_t count = args.tensor("x").size(1);
  const int64_t most = of_rank(args, "mapping_table", 2).size(1);
  const Tensor copies =
      within(args, "mapping_num", integers(args, "mapping_num", {count}).clamp_min(1), 1, most + 1);
  const Tensor turn =
      count_to(experts.size(0), experts).unsqueeze(1).remainder(copies.take(experts));
  return integers(args, "mapping_table", {count, most}).take(turn.add(experts, most));
}

op::Results sigmoid_gate(const op::Args& args) {
  const auto activation = args["activation_type"].toOptional<std::string>();
  args.require(!activation || activation == "activation_sigmoid",
               "activation_type must be activation_sigmoid, but is ", activation.value_or(""));
  const Tensor scores = op::widened(float_rows(args, "x")).sigmoid();
  const Tensor biased = scores.add(args.shaped("add_num", {scores.size(1)}));
  const Groups groups{.count = "group_num", .kept = "group_topk", .summed = args.integer("n")};
  const Tensor experts =
      best(in_best_groups(args, biased, groups, 0), integer_in(args, "k", 1, scores.size(1)));
  const Tensor weights = scores.gather(1, experts);
  args.ignore({"scale", "mapping_num", "mapping_table"});
  if (args.flag("is_norm")) {
    weights.div_(weights.sum(1, /*keepdim=*/true)).mul_(args.real("scale"));
  }
  op::Results results{
      weights,
      (args.flag("enable_expert_mapping") ? copies_of(args, experts) : experts).to(at::kInt)};
  for (size_t i = 0; i < results.size(); ++i) {
    if (const Tensor out = args.destination(i); out.defined()) {
      const Tensor& result = results[i].toTensor();
      args.require(out.sizes() == result.sizes() && out.dtype() == result.dtype(), "result ", i,
                   " needs a ", result.dtype(), " tensor of the shape ", result.sizes());
      results[i] = out.copy_(result);
    }
  }
  return results;
}

op::Results sigmoid_gate_shapes(const op::Args& args) {
  return args.destination().defined() ? op::Results{args.destination(0), args.destination(1)}
                                      : choice_shapes(args, at::kFloat);
}

const op::Kernels kGatingKernels{
    {"npu::npu_moe_gating_top_k_softmax", softmax_gate, softmax_gate_shapes},
    {"npu::npu_moe_gating_top_k_softmax_v2", softmax_gate_v2, softmax_gate_v2_shapes},
    {"npu::npu_moe_gating_top_k", grouped_gate, grouped_gate_shapes},
    {"npu::npu_moe_gating_top_k_backward", grouped_gate_backward, grouped_gate_backward_shapes},
    {"atb::_npu_group_topk", zero_other_groups, no_results},
    {"atb::npu_fused_add_topk_div", sigmoid_gate, sigmoid_gate_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
