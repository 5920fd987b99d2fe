// torch_npu's ops for a mixture whose experts are spread evenly over the ranks, in their order.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "distributed/group.h"
#include "op/registry.h"

namespace npu_sim::distributed {
namespace {

using at::Tensor;
using op::Args;

// ---- Grouped products around an all-to-all ----

// Counts of rows, for each rank and each of a rank's experts.
class Counts {
 public:
  Counts(const Args& args, const char* name)
      : counts_(args[name].toIntVector()), ranks_(args.integer("ep_world_size")) {
    const c10::SymInt experts = args.tensor("gmm_weight").sym_size(0);
    args.require(experts * ranks_ == std::ssize(counts_) && !counts_.empty(), name,
                 " needs a count for each of ", experts, " experts on ", ranks_, " ranks, but has ",
                 counts_.size());
    args.require(std::ranges::min(counts_) >= 0 && std::ranges::max(counts_) <= INT32_MAX, name,
                 " must hold counts of rows, but is ", at::IntArrayRef(counts_));
    experts_ = std::ssize(counts_) / ranks_;
  }

  [[nodiscard]] int64_t total() const { return c10::sum_integers(counts_); }
  [[nodiscard]] Hccl::Sizes per_rank() const { return sums(counts_, experts_); }
  [[nodiscard]] Hccl::Sizes per_expert() const { return sums(transposed(counts_, ranks_), ranks_); }

  // Between the order in which rows travel, by rank, and that in which they are multiplied.
  [[nodiscard]] Tensor by_expert(const Tensor& rows) const {
    return at::cat(transposed(rows.split_with_sizes(counts_), ranks_));
  }
  [[nodiscard]] Tensor by_rank(const Tensor& rows) const {
    return at::cat(transposed(rows.split_with_sizes(transposed(counts_, ranks_)), experts_));
  }

 private:
  template <class Item>
  static std::vector<Item> transposed(const std::vector<Item>& items, int64_t rows) {
    const int64_t columns = std::ssize(items) / rows;
    std::vector<Item> result(items.size());
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      result[(i % columns * rows) + (i / columns)] = items[i];
    }
    return result;
  }

  static Hccl::Sizes sums(const Hccl::Sizes& counts, int64_t run) {
    Hccl::Sizes result(std::ssize(counts) / run);
    for (int64_t i = 0; i < std::ssize(counts); ++i) {
      result[i / run] += counts[i];
    }
    return result;
  }

  Hccl::Sizes counts_;
  int64_t ranks_;
  int64_t experts_ = 0;
};

Tensor weights(const Args& args, const std::string& prefix) {
  const Tensor& found = args.tensor(prefix + "_weight");
  const Tensor& rows = args.tensor(prefix + "_x");
  const int64_t rank = prefix == "gmm" ? 3 : 2;
  args.require(found.defined() && found.dim() == rank && rows.dim() == 2, prefix,
               "_x must be 2D and ", prefix, "_weight ", rank, "D");
  Tensor result = args.flag("trans_" + prefix + "_weight") ? found.transpose(-2, -1) : found;
  args.require(rows.sym_size(1) == result.sym_size(-2), prefix, "_x has ", rows.sym_size(1),
               " columns, but ", prefix, "_weight takes ", result.sym_size(-2));
  return result;
}

op::Results grouped_shapes(const Args& args) {
  const Tensor& rows = args.tensor("gmm_x");
  const c10::SymInt columns = weights(args, "gmm").sym_size(2);
  const int64_t sent = Counts(args, "send_counts").total();
  args.require(rows.sym_size(0) == sent, "send_counts add up to ", sent, ", but gmm_x has ",
               rows.sym_size(0), " rows");
  args.ignore({"comm_mode", "trans_mm_weight"});
  const Tensor& shared = args.tensor("mm_x");
  return {rows.new_empty_symint({Counts(args, "recv_counts").total(), columns}),
          shared.defined()
              ? shared.new_empty_symint({shared.sym_size(0), weights(args, "mm").sym_size(1)})
              : Tensor()};
}

Tensor grouped_product(const Args& args, const Tensor& rows, const Counts& counts) {
  Tensors parts = rows.split_with_sizes(counts.per_expert());
  const Tensors experts = weights(args, "gmm").unbind();
  std::ranges::transform(parts, experts, parts.begin(), std::mem_fn(&Tensor::mm));
  return at::cat(parts);
}

Tensor shared_product(const Args& args) {
  const Tensor& rows = args.tensor("mm_x");
  return rows.defined() ? rows.mm(weights(args, "mm")) : Tensor();
}

op::Results exchange_then_product_shapes(const Args& args) {
  op::Results results = grouped_shapes(args);
  const Tensor& rows = args.tensor("gmm_x");
  const c10::SymInt received = results[0].toTensor().sym_size(0);
  results.emplace_back(args.flag("permute_out_flag")
                           ? rows.new_empty_symint({received, rows.sym_size(1)})
                           : Tensor());
  return results;
}

op::Results exchange_then_product(const Args& args) {
  grouped_shapes(args);
  const Group group(args, "hcom", "ep_world_size");
  const Counts received(args, "recv_counts");
  const Tensor rows = received.by_expert(group.exchange(
      args.tensor("gmm_x"), Counts(args, "send_counts").per_rank(), received.per_rank()));
  return {grouped_product(args, rows, received), shared_product(args),
          args.flag("permute_out_flag") ? rows : Tensor()};
}

op::Results product_then_exchange(const Args& args) {
  grouped_shapes(args);
  const Group group(args, "hcom", "ep_world_size");
  const Counts sent(args, "send_counts");
  const Tensor rows = sent.by_rank(grouped_product(args, args.tensor("gmm_x"), sent));
  return {group.exchange(rows, sent.per_rank(), Counts(args, "recv_counts").per_rank()),
          shared_product(args)};
}

// ---- Dispatch and combine ----

struct Sizes {
  explicit Sizes(const Args& args) : ranks(args.integer("ep_world_size")) {
    const Tensor& ids = args.tensor("expert_ids");
    args.require(ids.dim() == 2 && ids.scalar_type() == at::kInt, "expert_ids must be 2D int32");
    const int64_t rank = args.integer("ep_rank_id");
    args.require(rank >= 0 && rank < ranks, "ep_rank_id should be in [0, ep_world_size), but got ",
                 rank, " of ", ranks);
    const int64_t all = args.integer("moe_expert_num");
    args.require(all > 0 && all % ranks == 0, "moe_expert_num must be a multiple of ", ranks,
                 ", but is ", all);
    args.require_simulated(args.integer("tp_world_size") <= 1, "tp_world_size above 1");
    args.ignore({"group_tp", "shared_expert_num", "comm_alg"});
    const int64_t global = args.integer("global_bs");
    experts = all / ranks;
    tokens = global == 0 ? ids.sym_size(0) : global / ranks;
    args.require(tokens >= ids.sym_size(0), "global_bs must be 0, or ", ranks,
                 " times the most tokens on a rank, but is ", global);
    choices = ids.sym_size(1);
    rows = tokens * ranks * choices.min(experts);
  }

  int64_t ranks;
  int64_t experts = 0;  // On each rank.
  c10::SymInt tokens;   // The most on any rank.
  c10::SymInt choices;
  c10::SymInt rows;  // The most that a rank can receive.
};

Tensor padded(const Tensor& rows, int64_t count, int64_t filler) {
  return at::constant_pad_nd(rows, {0, 0, 0, count - rows.size(0)}, filler);
}

// Which of all the ranks' choices come to this rank. Combine works it out again, as dispatch did.
struct Routes {
  Routes(const Args& args, const Group& group)
      : sizes(args), tokens(sizes.tokens.expect_int()), choices(sizes.choices.expect_int()) {
    args.require(args.integer("ep_rank_id") == group.rank(), "ep_rank_id is ",
                 args.integer("ep_rank_id"), " on rank ", group.rank());
    const int64_t all = sizes.experts * sizes.ranks;
    constexpr int64_t kNowhere = INT64_MAX / 2;
    Tensor ids = args.tensor("expert_ids").to(at::kLong);
    if (const Tensor& active = args.tensor("x_active_mask"); active.defined()) {
      args.require(active.sizes() == ids.sizes() || active.sizes() == ids.sizes().slice(0, 1),
                   "x_active_mask needs a flag for each token or choice, but is ", active.sizes());
      ids = ids.where(active.dim() == 1 ? active.unsqueeze(1) : active, kNowhere);
    }
    ids = group.gather(padded(ids, tokens, kNowhere)).flatten();
    args.require(!(ids.lt(0) | (ids.ge(all) & ids.ne(kNowhere))).any().item<bool>(),
                 "expert_ids must be in [0, ", all, ") on every rank");
    ids = ids.sub(group.rank() * sizes.experts);
    expert = ids.where(ids.ge(0) & ids.lt(sizes.experts), sizes.experts);
    const int64_t rows = sizes.rows.expect_int();
    args.require(expert.lt(sizes.experts).sum().item<int64_t>() <= rows,
                 "a token must not choose an expert twice");
    order = expert.argsort(/*stable=*/true, 0).slice(0, 0, rows);
    used = expert.index_select(0, order).lt(sizes.experts).unsqueeze(1);
  }

  Sizes sizes;
  int64_t tokens;
  int64_t choices;
  Tensor expert;  // Of each choice of each rank, counted within this rank. Others' come last.
  Tensor order;   // The choice that each received row serves.
  Tensor used;    // Whether it serves one.
};

constexpr int64_t kDynamicInt8 = 2;
constexpr int64_t kNotesPerRow = 128;

template <bool kHasNotes>
op::Results dispatch_shapes(const Args& args) {
  const Sizes sizes(args);
  const Tensor& x = args.tensor("x");
  const c10::SymInt tokens = args.tensor("expert_ids").sym_size(0);
  args.require(x.dim() == 2 && x.sym_size(0) == tokens, "x must be 2D with a row for each of ",
               tokens, " tokens, but is ", x.sym_sizes());
  const int64_t mode = args.integer("quant_mode");
  args.require_simulated(mode == 0 || mode == kDynamicInt8, c10::str("quant_mode=", mode));
  const int64_t totals = args.integer("expert_token_nums_type");
  args.require(totals == 0 || totals == 1, "The expert_token_nums_type should be 0 or 1.");
  const c10::SymInt own = tokens * sizes.choices;
  return {x.new_empty_symint({sizes.rows, x.sym_size(1)}, mode == 0 ? x.scalar_type() : at::kChar),
          x.new_empty_symint({sizes.rows}, at::kFloat),
          x.new_empty_symint({kHasNotes ? own.max(sizes.rows * kNotesPerRow) : own}, at::kInt),
          x.new_empty({sizes.experts}, at::kLong),
          x.new_empty({sizes.experts * sizes.ranks}, at::kInt),
          x.new_empty({args.integer("tp_world_size")}, at::kInt),
          x.new_empty_symint({sizes.rows}, at::kFloat)};
}

template <bool kHasNotes>
op::Results dispatch(const Args& args) {
  op::Results results = dispatch_shapes<kHasNotes>(args);
  const Group group(args, "group_ep", "ep_world_size");
  const Routes routes(args, group);
  for (const c10::IValue& result : results) {
    result.toTensor().zero_();  // Those that only the chip's combine reads stay so.
  }
  const Tensor token = routes.order.floor_divide(routes.choices);
  const Tensor rows = group.gather(padded(args.tensor("x"), routes.tokens, 0))
                          .index_select(0, token)
                          .where(routes.used, 0);
  results[0] = rows;
  if (args.integer("quant_mode") == kDynamicInt8) {
    std::ranges::copy(call_op("npu::npu_dynamic_quant", {rows}), results.begin());
  }
  const Tensor own_experts = at::arange(routes.sizes.experts, routes.expert.options());
  const Tensor counts = routes.expert.view({1, group.size(), routes.tokens * routes.choices})
                            .eq(own_experts.view({-1, 1, 1}))
                            .sum(2);
  results[3] =
      args.integer("expert_token_nums_type") == 1 ? counts.sum(1) : counts.sum(1).cumsum(0);
  results[4] = counts.flatten().cumsum(0).to(at::kInt);
  if (const Tensor& scales = args.tensor("expert_scales"); scales.defined()) {
    const Tensor& own = args.shaped("expert_scales", args.tensor("expert_ids").sizes());
    results[6] = group.gather(padded(own.to(at::kFloat), routes.tokens, 0))
                     .flatten()
                     .index_select(0, routes.order)
                     .where(routes.used.flatten(), 0);
  }
  return results;
}

op::Results combine_shapes(const Args& args) {
  const Sizes sizes(args);
  const Tensor& rows = args.tensor("expand_x");
  args.require(rows.dim() == 2 && rows.sym_size(0) >= sizes.rows, "expand_x must be 2D with ",
               sizes.rows, " rows, as dispatch gave it, but is ", rows.sym_sizes());
  return {rows.new_empty_symint({args.tensor("expert_ids").sym_size(0), rows.sym_size(1)})};
}

op::Results combine_rows(const Args& args) {
  const Tensor result = combine_shapes(args)[0].toTensor();
  const Tensor& scales = args.shaped("expert_scales", args.tensor("expert_ids").sizes());
  args.ignore({"tp_send_counts", "expand_scales"});
  const Group group(args, "group_ep", "ep_world_size");
  const Routes routes(args, group);
  const Tensor rows = args.floats("expand_x").slice(0, 0, routes.order.size(0));

  // Each choice gets its row from one rank, and zeros from the others.
  const Tensor chosen =
      group
          .sum_share(rows.new_zeros({routes.expert.size(0), rows.size(1)})
                         .index_copy_(0, routes.order, rows.where(routes.used, 0)))
          .view({routes.tokens, routes.choices, rows.size(1)})
          .slice(0, 0, result.size(0));
  Tensor sum = op::widened(chosen).mul(scales.unsqueeze(2)).sum(1);
  if (const Tensor& shared = args.tensor("shared_expert_x"); shared.defined()) {
    args.require(shared.numel() == sum.numel(), "shared_expert_x must have the output's size, ",
                 sum.sizes(), ", but is ", shared.sizes());
    sum.add_(shared.reshape_as(sum));
  }
  return {args.like("expand_x", sum)};
}

const op::Kernels kExpertParallelKernels{
    {"npu::npu_alltoallv_gmm", exchange_then_product, exchange_then_product_shapes},
    {"npu::npu_gmm_alltoallv", product_then_exchange, grouped_shapes},
    {"npu::npu_moe_distribute_dispatch", dispatch<false>, dispatch_shapes<false>},
    {"npu::npu_moe_distribute_dispatch_v2", dispatch<true>, dispatch_shapes<true>},
    {"npu::npu_moe_distribute_combine", combine_rows, combine_shapes},
    {"npu::npu_moe_distribute_combine_v2", combine_rows, combine_shapes},
};

}  // namespace
}  // namespace npu_sim::distributed
