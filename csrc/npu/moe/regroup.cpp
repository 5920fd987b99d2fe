// Rows that are already routed: from the order of ranks to that of experts, and back to tokens.
#include "npu/moe/rows.h"
#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

op::Results rerouted_shapes(const op::Args& args) {
  const Tensor& tokens = of_rank(args, "tokens", 2);
  const Tensor& counts = of_rank(args, "expert_token_num_per_rank", 2);
  return {args.empty_like("tokens"),
          args.tensor("per_token_scales").defined()
              ? args.empty_like("per_token_scales")
              : tokens.new_empty_symint({tokens.sym_size(0)}, at::kFloat),
          tokens.new_empty_symint({tokens.sym_size(0)}, at::kInt),
          counts.new_empty_symint({counts.sym_size(1)})};
}

// After an all-to-all, each rank's rows are sorted by expert. This merges the ranks.
op::Results rerouted(const op::Args& args) {
  const op::Results shapes = rerouted_shapes(args);
  const Tensor& tokens = args.tensor("tokens");
  const Tensor& scales = args.tensor("per_token_scales");
  const int64_t rows = tokens.size(0);
  args.require(!scales.defined() || (scales.dim() > 0 && scales.size(0) == rows),
               "per_token_scales must have a row for each of the ", rows, " tokens");
  const bool lists_targets = integer_in(args, "idx_type", 0, 1) == 1;
  const bool counted = integer_in(args, "expert_token_num_type", 0, 1) == 1;
  rules::check(args, "default_forms", counted && !lists_targets && args["tokens_dtype"].isNone(),
               "only expert_token_num_type=1 and idx_type=0 are supported, with no tokens_dtype.");
  args.require_simulated(counted, "expert_token_num_type=0");
  args.ignore({"tokens_dtype"});

  const char* name = "expert_token_num_per_rank";
  const Tensor counts = within(args, name, integers(args, name), 0, INT32_MAX);
  const auto used = counts.sum().item<int64_t>();
  args.require(used <= rows, name, " adds up to ", used, ", but there are ", rows, " tokens");
  const Tensor expert = count_to(counts.size(1), counts).expand_as(counts).flatten();
  const Tensor sources =
      at::cat({expert.repeat_interleave(counts.flatten(), 0).argsort(/*stable=*/true, 0),
               count_to(rows, counts).slice(0, used)});
  return {tokens.index_select(0, sources),
          scales.defined() ? scales.index_select(0, sources) : shapes[1].toTensor().zero_(),
          (lists_targets ? inverse_of(sources) : sources).to(at::kInt),
          args.like(name, counts.sum(0))};
}

int64_t stated_choices(const op::Args& args) { return integer_in(args, "k", 1, INT32_MAX); }

op::Results finalized_shapes(const op::Args& args) {
  const Tensor& rows = args.floats("expanded_permuted_rows");
  const bool padded = integer_in(args, "drop_pad_mode", 0, 3) % 2 == 1;
  const c10::SymInt tokens =
      args.tensor("scales").defined()
          ? of_rank(args, "scales", 2).sym_size(0)
          : of_rank(args, "expanded_src_to_dst_row", 1).sym_size(0) / stated_choices(args);
  return {rows.new_empty_symint(
      {tokens, of_rank(args, "expanded_permuted_rows", padded ? 3 : 2).sym_size(-1)})};
}

// The row of each choice, as [tokens, choices]. Modes 0 and 1 list them column by column.
Tensor finalized_places(const op::Args& args, int64_t tokens, int64_t rows) {
  const Tensor& scales = args.tensor("scales");
  const int64_t choices = scales.defined() ? scales.size(1) : stated_choices(args);
  args.require(stated_choices(args) == 1 || stated_choices(args) == choices,
               "k must be the second size of scales, ", choices, ", but is ", stated_choices(args));
  const Tensor places = places_among(args, "expanded_src_to_dst_row", rows);
  args.require(places.numel() == tokens * choices, "expanded_src_to_dst_row must have ", choices,
               " elements for each of ", tokens, " tokens, but has ", places.numel());
  const int64_t mode = integer_in(args, "drop_pad_mode", 0, 3);
  rules::check(args, "all_rows", mode % 2 == 1 || rows == places.numel(),
               "the dim 0 of expanded_x should be tokens * k when drop_pad_mode is 0 or 2.");
  return mode < 2 ? places.reshape({choices, tokens}).t() : places.reshape({tokens, choices});
}

// Each token gets the weighted sum of its experts' rows, and up to two residuals.
op::Results finalized(const op::Args& args) {
  const Tensor result = finalized_shapes(args)[0].toTensor();
  const Tensor rows = args.tensor("expanded_permuted_rows").flatten(0, -2);
  const Tensor places = finalized_places(args, result.size(0), rows.size(0));
  const Tensor terms = chosen_rows(rows, places);
  if (args.tensor("bias").defined()) {
    const int64_t experts = of_rank(args, "bias", 2).size(0);
    const char* name = "export_for_source_row";
    Tensor expert = within(args, name, integers(args, name, places.sizes()), 0, experts);
    // A dropped choice keeps its bias where the kernel is the older one.
    if (!applies_here(args, "all_rows")) {
      expert = expert.masked_fill(places.lt(0), -1);
    }
    terms.add_(chosen_rows(args.shaped("bias", {experts, rows.size(1)}), expert));
  }
  if (args.tensor("scales").defined()) {
    terms.mul_(args.floats("scales").unsqueeze(2));
  }
  const Tensor sum = terms.sum(1);
  args.require(args.tensor("skip1").defined() || !args.tensor("skip2").defined(),
               "skip2 needs skip1");
  for (const char* name : {"skip1", "skip2"}) {
    if (args.tensor(name).defined()) {
      sum.add_(args.shaped(name, sum.sizes()));
    }
  }
  return {result.copy_(sum)};
}

const op::Kernels kRegroupKernels{
    {"npu::npu_moe_re_routing", rerouted, rerouted_shapes},
    {"npu::npu_moe_finalize_routing", finalized, finalized_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
