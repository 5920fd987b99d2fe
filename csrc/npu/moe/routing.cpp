// The routing of inference: tokens into the order of their experts.
#include "npu/moe/routed_formats.h"
#include "npu/moe/rows.h"
#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

// How often each of 0 to `experts` - 1 occurs. -1 is not counted.
Tensor occurrences(const Tensor& expert, int64_t experts) {
  return summed_into(experts, expert, expert.new_ones(expert.sizes()));
}

// [tokens, choices].
const Tensor& chosen_experts(const op::Args& args) {
  const Tensor& experts = of_rank(args, "expert_idx", 2);
  args.require(experts.scalar_type() == at::kInt, "expert_idx must be int32, but got ",
               experts.dtype());
  args.require(experts.sym_size(0) == of_rank(args, "x", 2).sym_size(0),
               "x and expert_idx must have the same number of rows, but have the shapes ",
               args.tensor("x").sym_sizes(), " and ", experts.sym_sizes());
  return experts;
}

op::Results indexed_routing_shapes(const op::Args& args) {
  const Tensor& experts = chosen_experts(args);
  const Tensor& x = args.floats("x");
  const c10::SymInt tokens = x.sym_size(0).min(integer_in(args, "active_num", 0, INT64_MAX));
  return {x.new_empty_symint({tokens * experts.sym_size(1), x.sym_size(1)}),
          experts.new_empty_symint({experts.sym_numel()}),
          experts.new_empty_symint({experts.sym_numel()})};
}

// The first form. row_idx numbers the choices, column by column.
op::Results indexed_routing(const op::Args& args) {
  const int64_t rows = indexed_routing_shapes(args)[0].toTensor().size(0);
  require_dtype_of(args, "expert_idx", {"row_idx"});
  const Tensor& x = args.tensor("x");
  const Tensor& chosen = args.tensor("expert_idx");
  const Tensor numbers =
      within(args, "row_idx", integers(args, "row_idx", chosen.sizes()), 0, chosen.numel());
  const auto [experts, order] = chosen.flatten().sort(/*stable=*/true, 0, /*descending=*/false);
  const Tensor sources = numbers.take(order);
  return {x.index_select(0, sources.narrow(0, 0, rows).remainder(x.size(0))),
          inverse_of(sources).to(at::kInt), experts};
}

bool pads_to_capacity(const op::Args& args) { return integer_in(args, "drop_pad_mode", 0, 1) == 1; }

int64_t expert_count(const op::Args& args) { return integer_in(args, "expert_num", 0, INT32_MAX); }

c10::SymInt routed_rows(const op::Args& args) {
  const c10::SymInt all = chosen_experts(args).sym_numel();
  args.ignore({"active_num", "expert_capacity"});
  if (pads_to_capacity(args)) {
    return expert_count(args) * integer_in(args, "expert_capacity", 0, INT32_MAX);
  }
  return args.integer("active_num") > 0 ? all.min(args.integer("active_num")) : all;
}

// With a capacity, the rows are [experts, capacity, width].
Tensor shaped_by_expert(const op::Args& args, const Tensor& rows) {
  if (!pads_to_capacity(args)) {
    return rows;
  }
  const std::array<c10::SymInt, 3> shape{expert_count(args), args.integer("expert_capacity"),
                                         rows.sym_size(1)};
  return rows.is_meta() ? rows.new_empty_symint(shape) : rows.reshape_symint(shape);
}

// The experts on this card.
struct ExpertRange {
  int64_t start;
  int64_t size;
};

// All choices of experts, sorted by expert. Those for other cards come last.
struct Routes {
  Routes(const op::Args& args, ExpertRange range) : experts(range.size) {
    const Tensor chosen = chosen_experts(args).flatten().to(at::kLong).sub_(range.start);
    std::tie(expert, choice) =
        chosen.masked_fill_(chosen.lt(0), INT32_MAX).sort(/*stable=*/true, 0, /*descending=*/false);
    expert.masked_fill_(expert.ge(experts), -1);
    row = count_to(choice.numel(), choice);
    if (pads_to_capacity(args)) {
      const int64_t capacity = args.integer("expert_capacity");
      rules::check(args, "capacity", capacity > 0 && capacity <= args.tensor("x").size(0),
                   "expert_capacity must be greater than 0 and at most the number of tokens.");
      const Tensor sizes = counts();
      const Tensor turn = row.sub(rows_or_zeros(sizes.cumsum(0).sub_(sizes), expert));
      row = turn.add(expert, capacity).masked_fill_(turn.ge(capacity), -1);
    }
    row.masked_fill_(expert.lt(0), -1);
  }

  // Before any are dropped.
  [[nodiscard]] Tensor counts() const { return occurrences(expert, experts); }

  [[nodiscard]] Tensor row_by_choice() const { return row.scatter(0, choice, row).to(at::kInt); }

  [[nodiscard]] quant::Quantized routed(const op::Args& args) const {
    const int64_t rows = routed_rows(args).expect_int();
    const auto by_row = [&](const Tensor& values) {
      return summed_into(rows, row.masked_fill(row.ge(rows), -1), values.add(1)).sub_(1);
    };
    const int64_t choices = std::max<int64_t>(args.tensor("expert_idx").size(1), 1);
    return RoutedFormat(args).rows(by_row(choice.floor_divide(choices)), by_row(expert), experts);
  }

  int64_t experts;
  Tensor choice;  // Its place in expert_idx.
  Tensor expert;  // From the start of the range, or -1.
  Tensor row;     // Or -1.
};

ExpertRange active_experts(const op::Args& args) {
  const std::vector<int64_t> given = args["active_expert_range"].toIntVector();
  if (given.empty()) {
    return {.start = 0, .size = integer_in(args, "expert_num", 1, INT32_MAX)};
  }
  args.require(given.size() == 2 && given[0] >= 0 && given[0] < given[1] && given[1] <= INT32_MAX,
               "active_expert_range must be [start, end] with 0 <= start < end, but is ",
               at::IntArrayRef(given));
  return {.start = given[0], .size = given[1] - given[0]};
}

// In the order of expert_tokens_num_type.
enum class Tally : uint8_t { kRunningTotals, kCounts, kPairs };

// The 310P has an older kernel, which always gives running totals, in int32.
bool has_older_routing(const op::Args& args) { return applies_here(args, "plain_routing"); }

Tally tally_of(const op::Args& args) {
  const auto asked = static_cast<Tally>(integer_in(args, "expert_tokens_num_type", 0, 2));
  return has_older_routing(args) ? Tally::kRunningTotals : asked;
}

op::Results ranged_routing_shapes(const op::Args& args) {
  const Tensor& experts = chosen_experts(args);
  const auto [values, scale] = RoutedFormat(args).empty(routed_rows(args));
  return {shaped_by_expert(args, values), experts.new_empty_symint({experts.sym_numel()}),
          tally_of(args) == Tally::kPairs
              ? experts.new_empty({expert_count(args), 2}, at::kLong)
              : experts.new_empty({active_experts(args).size},
                                  has_older_routing(args) ? at::kInt : at::kLong),
          scale};
}

void check_ranged_routing(const op::Args& args, ExpertRange range) {
  constexpr int64_t kMostRoutedExperts = 10240;
  const int64_t end = range.start + range.size;
  const int64_t mode = args.integer("quant_mode");
  const bool padded = pads_to_capacity(args);
  const Tally tally = tally_of(args);
  rules::check(args, "plain_routing", mode == -1 && !padded,
               "quantisation and a capacity are not supported.");
  rules::check(args, "int8_only", mode <= 1, "quant_mode must be -1, 0 or 1.");
  rules::check(args, "attributes", end <= args.integer("expert_num"),
               "the end of active_expert_range must be at most expert_num.");
  rules::check(args, "attributes", end <= kMostRoutedExperts / (tally == Tally::kPairs ? 2 : 1),
               "there may be at most 10240 experts, or 5120 with expert_tokens_num_type=2.");
  rules::check(args, "attributes", padded || args.integer("active_num") >= -1,
               "active_num must be at least -1.");
  if (padded) {
    args.require(range.start == 0 && end == expert_count(args),
                 "with drop_pad_mode=1, active_expert_range must hold all experts");
    rules::check(args, "attributes",
                 args.integer("row_idx_type") == 0 &&
                     (tally == Tally::kCounts || !args.flag("expert_tokens_num_flag")),
                 "with drop_pad_mode=1, row_idx_type must be 0 and expert_tokens_num_type 1.");
  }
}

// Fills the start of `result`, which holds zeros.
void write_tally(const op::Args& args, const Tensor& counts, const Tensor& result) {
  if (tally_of(args) != Tally::kPairs) {
    result.copy_(tally_of(args) == Tally::kCounts ? counts : counts.cumsum(0));
    return;
  }
  const Tensor busy = counts.nonzero();
  args.require(busy.size(0) <= result.size(0), "expert_num is ", result.size(0), ", but ",
               busy.size(0), " experts have tokens");
  result.narrow(0, 0, busy.size(0))
      .copy_(at::cat({busy.add(active_experts(args).start), counts.take(busy)}, 1));
}

op::Results ranged_routing(const op::Args& args) {
  op::Results results = ranged_routing_shapes(args);
  const Tensor tally = results[2].toTensor().zero_();
  const bool counted = args.flag("expert_tokens_num_flag") || has_older_routing(args);
  const bool lists_sources = integer_in(args, "row_idx_type", 0, 1) == 1;
  const ExpertRange range = active_experts(args);
  if (args.tensor("x").size(0) == 0) {
    args.ignore({"scale", "offset", "x_dtype", "expert_num"});
    results[0].toTensor().zero_();
    results[3].toTensor().zero_();
    return results;
  }
  check_ranged_routing(args, range);
  const Routes routes(args, range);
  if (counted) {
    write_tally(args, routes.counts(), tally);
  }
  const auto [values, scale] = routes.routed(args);
  return {shaped_by_expert(args, values),
          lists_sources ? routes.choice.to(at::kInt) : routes.row_by_choice(), tally, scale};
}

// Which of its last three results the quantising form has.
struct QuantRoutingResults {
  explicit QuantRoutingResults(const op::Args& args)
      : tally(integer_in(args, "expert_tokens_num_mode", 0, 2) > 0 && !pads_to_capacity(args)),
        counts(args.flag("expert_tokens_before_capacity_flag") && pads_to_capacity(args)),
        scale(integer_in(args, "quant_mode", 0, 1) == 1) {}

  bool tally;
  bool counts;
  bool scale;
};

op::Results quant_routing_shapes(const op::Args& args) {
  const QuantRoutingResults has(args);
  const Tensor& experts = chosen_experts(args);
  const auto [values, scale] = RoutedFormat(args).empty(routed_rows(args));
  return {shaped_by_expert(args, values), experts.new_empty_symint({experts.sym_numel()}),
          has.tally ? experts.new_empty({expert_count(args)}) : Tensor(),
          has.counts ? experts.new_empty({expert_count(args)}) : Tensor(),
          has.scale ? scale : Tensor()};
}

op::Results quant_routing(const op::Args& args) {
  const QuantRoutingResults has(args);
  const Tensor& smoothing = args.tensor("scale");
  int64_t experts = expert_count(args);
  if (!has.tally && !pads_to_capacity(args)) {
    // Then expert_num means nothing.
    const bool by_expert = smoothing.defined() && smoothing.dim() == 2 && smoothing.size(0) > 1;
    experts = by_expert ? smoothing.size(0) : INT32_MAX;
  }
  within(args, "expert_idx", chosen_experts(args), 0, experts);
  const Routes routes(args, {.start = 0, .size = experts});
  const auto [values, scale] = routes.routed(args);
  const auto counts = [&](bool running) {
    return (running ? routes.counts().cumsum(0) : routes.counts()).to(at::kInt);
  };
  return {shaped_by_expert(args, values), routes.row_by_choice(),
          has.tally ? counts(args.integer("expert_tokens_num_mode") == 1) : Tensor(),
          has.counts ? counts(false) : Tensor(), has.scale ? scale : Tensor()};
}

op::Results expert_ends_shapes(const op::Args& args) {
  return {of_rank(args, "sorted_expert_for_source_row", 1)
              .new_empty({integer_in(args, "num_expert", 1, INT32_MAX)})};
}

// Where each expert's rows end. The gates give finished tokens an expert past the last.
op::Results expert_ends(const op::Args& args) {
  const Tensor ends = expert_ends_shapes(args)[0].toTensor();
  const char* name = "sorted_expert_for_source_row";
  const Tensor expert = within(args, name, integers(args, name), 0, INT32_MAX);
  return {ends.copy_(
      occurrences(expert.masked_fill(expert.ge(ends.numel()), -1), ends.numel()).cumsum(0))};
}

const op::Kernels kRoutingKernels{
    {"npu::npu_moe_init_routing", indexed_routing, indexed_routing_shapes},
    {"npu::npu_moe_init_routing_v2", ranged_routing, ranged_routing_shapes},
    {"npu::npu_moe_init_routing_quant", quant_routing, quant_routing_shapes},
    {"npu::npu_moe_compute_expert_tokens", expert_ends, expert_ends_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
