#include "npu/attention/problem.h"

#include <ATen/ExpandUtils.h>

#include "chip/text.h"
#include "npu/attention/sequences.h"
#include "rules/refusal.h"

namespace npu_sim::npu::attention {
namespace {

// More values of sparse_mode: causal, but every query sees the first keys.
constexpr int64_t kPrefix = 5;
constexpr int64_t kCompressedPrefix = 6;
constexpr int64_t kCompressedPrefixRows = 3072;

// And those for packed sequences, of which the last or the first goes on in another card's call.
// That one has a band, and the others are causal.
constexpr int64_t kLastIsCut = 7;
constexpr int64_t kFirstIsCut = 8;

constexpr int64_t kAlibiRoot = 3;  // A value of pse_type.
constexpr int64_t kCompressedPseRows = 1024;

std::string layout_of(const op::Args& args) {
  return chip::upper(args["input_layout"].toStringRef());
}

}  // namespace

std::vector<c10::SymInt> output_shape(const op::Args& args) {
  auto shape = args.tensor("query").sym_sizes().vec();
  shape.back() =
      args.tensor("value").sym_size(-1) * (shape.back() / args.tensor("key").sym_size(-1));
  return shape;
}

std::vector<c10::SymInt> statistic_shape(const op::Args& args) {
  const std::string layout = layout_of(args);
  const int64_t heads = args.integer("head_num");
  const auto size = [&](char axis) { return axis_size(args.tensor("query"), layout, axis, heads); };
  return shape_in(layout == "TND" ? "TND" : "BNSD",
                  {size('B'), size('S'), heads, kStatisticCopies});
}

AttentionProblem::AttentionProblem(const op::Args& args)
    : query(args.floats("query")),
      key(args.floats("key")),
      value(args.floats("value")),
      query_rope(tensor_among(args, {"query_rope"})),
      key_rope(tensor_among(args, {"key_rope"})),
      pse(args.tensor("pse")),
      sink(args.tensor("sink")),
      keep_prob(args.real("keep_prob")),
      args_(args),
      layout_(layout_of(args)),
      heads_(args.integer("head_num")),
      scale_(args.real(name_among(args, {"scale", "scale_value"}))),
      zeroes_empty_rows_(args.integer("inner_precise") == kZeroEmptyRows),
      mask_(args.tensor("atten_mask")),
      sparse_mode_(args.integer("sparse_mode")),
      band_{integer_among(args, {"pre_tockens", "pre_tokens"}),
            integer_among(args, {"next_tockens", "next_tokens"})},
      prefix_(listed(args, "prefix")),
      pse_type_(integer_among(args, {"pse_type"}, kAddThenScale)),
      softmax_layout_(args["softmax_layout"].toStringRef()) {
  args.ignore({"gen_mask_parallel", "sync", "seed", "offset"});
  args.require(softmax_layout_.empty() || (softmax_layout_ == "TND" && layout_ == "TND"),
               "softmax_layout must be '' or, in the TND layout, 'TND', but got '", softmax_layout_,
               "'");
  args.require(sparse_mode_ >= 0 && sparse_mode_ <= 8, "sparse_mode must be 0 to 8, but got ",
               sparse_mode_);
  args.require(sparse_mode_ < kLastIsCut || layout_ == "TND" || !mask_.defined(),
               "sparse_mode=", sparse_mode_, " needs the TND layout");
  args.require(pse_type_ >= 0 && pse_type_ <= kAlibiRoot, "pse_type must be 0 to 3, but got ",
               pse_type_);
  args.require(keep_prob > 0 && keep_prob <= 1, "keep_prob must be in (0, 1], but got ", keep_prob);
  args.require(key.dtype() == query.dtype() && value.dtype() == query.dtype() &&
                   (!has_bias() || pse.dtype() == query.dtype()),
               "query, key, value and pse must have one dtype");
  require_dtype_if_given(args, "query", {"query_rope", "key_rope"});
  for (const auto& [name, sign] : {std::pair("q_start_idx", 1), std::pair("kv_start_idx", -1)}) {
    const std::vector<int64_t> start = listed(args, name_among(args, {name}));
    alibi_shift_ += start.empty() ? 0 : sign * std::clamp<int64_t>(start[0], INT32_MIN, INT32_MAX);
  }
  check_shapes();
  list_groups();
  if (mask_.defined()) {
    check_mask();
  }
  if (pse.defined()) {
    check_pse();
  }
}

void AttentionProblem::check_shapes() {
  const bool merged_heads = layout_ == "BSH" || layout_ == "SBH";
  args_.require(merged_heads || layout_ == "BSND" || layout_ == "BNSD" || layout_ == "TND",
                "input_layout must be BSH, SBH, BSND, BNSD or TND, but got '", layout_, "'");
  const auto dims = static_cast<int64_t>(layout_.size());
  args_.require(query.dim() == dims && key.dim() == dims && value.dim() == dims, "the ", layout_,
                " layout needs ", dims, "-D query, key and value");
  args_.require(heads_ > 0 && query.size(-1) > 0 && (!merged_heads || query.size(-1) % heads_ == 0),
                "head_num=", heads_, " does not fit a query of shape ", query.sizes());
  const Tensor q = as_bsnd(query, layout_, heads_);
  key_heads_ = merged_heads ? key.size(-1) / q.size(3) : as_bsnd(key, layout_, 0).size(2);
  args_.require(
      q.size(2) == heads_ && key_heads_ > 0 && heads_ % key_heads_ == 0 &&
          (!merged_heads || (key.size(-1) % key_heads_ == 0 && value.size(-1) % key_heads_ == 0)),
      "head_num=", heads_, " must be the query's head count and a multiple of the key's");
  const Tensor k = as_bsnd(key, layout_, key_heads_);
  const Tensor v = as_bsnd(value, layout_, key_heads_);
  const auto same_rows = [](const Tensor& a, const Tensor& b) {
    return a.sizes().slice(0, 3) == b.sizes().slice(0, 3);
  };
  args_.require(k.size(0) == q.size(0) && k.size(3) == q.size(3) && same_rows(k, v),
                "the shapes of query ", query.sizes(), ", key ", key.sizes(), " and value ",
                value.sizes(), " do not agree in the ", layout_, " layout");
  rules::check(args_, "head_sizes", v.size(3) <= q.size(3),
               "the value's head size must not exceed the query's.");
  rules::check(args_, "head_sizes", q.size(3) <= 768, "the head size must be at most 768.");
  args_.require(query_rope.defined() == key_rope.defined(),
                "query_rope and key_rope must be given together");
  if (query_rope.defined()) {
    const Tensor q_rope = as_bsnd(args_, "query_rope", layout_, heads_);
    const Tensor k_rope = as_bsnd(args_, "key_rope", layout_, key_heads_);
    args_.require(
        same_rows(q_rope, q) && same_rows(k_rope, k) && q_rope.size(3) == k_rope.size(3),
        "query_rope and key_rope must have the tokens of query and key, and one head size");
  }
  args_.require(!sink.defined() ||
                    (sink.sizes() == at::IntArrayRef{heads_} && sink.scalar_type() == at::kFloat),
                "sink must be float32, with an item for each of ", heads_, " heads");
}

void AttentionProblem::check_pse() const {
  if (!has_bias()) {
    args_.require(
        pse.scalar_type() == at::kFloat && (pse.sizes() == at::IntArrayRef{heads_} ||
                                            pse.sizes() == at::IntArrayRef{sequences_, heads_}),
        "pse_type=", pse_type_, " takes float32 slopes of [N] or [B, N], but got ", pse.dtype(),
        " of ", pse.sizes());
    return;
  }
  if (layout_ == "TND") {
    args_.require_simulated(pse.dim() != 4, "a 4-D pse in the TND layout");
    args_.require(pse.dim() == 1 && pse.numel() == scores,
                  "in the TND layout, pse must be a vector with an item for each of ", scores,
                  " scores, but has shape ", pse.sizes());
    return;
  }
  const int64_t queries = as_bsnd(query, layout_, heads_).size(1);
  const int64_t keys = as_bsnd(key, layout_, key_heads_).size(1);
  args_.require_simulated(
      pse.dim() != 4 || pse.size(2) != kCompressedPseRows || queries <= kCompressedPseRows,
      "pse cut to its last 1024 rows");
  args_.require(
      pse.dim() == 4 && at::is_expandable_to(pse.sizes(), {sequences_, heads_, queries, keys}),
      "pse must broadcast to [B, N, Sq, Skv], but has shape ", pse.sizes());
  rules::check(args_, "pse_shape", pse.size(1) == heads_ && pse.size(3) == keys,
               "get unsupported pse shape. Only its batch and its queries may broadcast.");
}

void AttentionProblem::list_groups() {
  const Tensor q = as_bsnd(query, layout_, heads_);
  const int64_t tokens = as_bsnd(key, layout_, key_heads_).size(1);
  if (layout_ != "TND") {
    sequences_ = q.size(0);
    return add_groups({0, sequences_}, {0, q.size(1)}, {0, tokens});
  }
  const auto queries = Sequences::from_totals(args_, "actual_seq_qlen", q.size(1));
  const auto keys = Sequences::from_totals(args_, "actual_seq_kvlen", tokens);
  sequences_ = queries.size();
  args_.require(keys.size() == sequences_,
                "actual_seq_qlen and actual_seq_kvlen must have one length");
  for (int64_t i = 0; i < sequences_; ++i) {
    if (queries.length(i) > 0 && (sparse_mode_ == kLastIsCut || cut_sequence_ < 0)) {
      cut_sequence_ = i;
    }
  }
  for (int64_t i = 0; i < sequences_; ++i) {
    add_groups({i, 1}, queries.spans[i], keys.spans[i]);
  }
}

void AttentionProblem::add_groups(Span sequences, Span queries, Span keys) {
  if (queries.length == 0 || keys.length == 0) {
    return;
  }
  const Window own = window(sequences.start, queries.length, keys.length);
  check_window(own, queries.length, keys.length);
  const int64_t each = heads_ * queries.length * keys.length;
  const int64_t entries = std::max<int64_t>(kScoresPerStep / each, 1);
  for (int64_t entry = 0; entry < sequences.length; entry += entries) {
    const Span batch{entry, std::min(entries, sequences.length - entry)};
    for (const Span rows : row_blocks(heads_, queries.length, keys.length)) {
      groups.push_back({.batch = batch,
                        .queries = queries,
                        .keys = keys,
                        .rows = rows,
                        .sequences = {sequences.start + entry, batch.length},
                        .first_score = scores,
                        .window = own});
    }
    scores += batch.length * each;
  }
}

bool AttentionProblem::has_prefix() const {
  return sparse_mode_ == kPrefix || sparse_mode_ == kCompressedPrefix;
}

Window AttentionProblem::window(int64_t sequence, int64_t queries, int64_t keys) const {
  int64_t mode = sparse_mode_;
  if (mode >= kLastIsCut) {
    const int64_t causal = mode == kFirstIsCut ? kCausalFromTopLeft : kCausalFromBottomRight;
    mode = sequence == cut_sequence_ ? kBand : causal;
  }
  // Without a mask, the chip ignores sparse_mode.
  return Window::of_mode(mask_.defined() ? mode : kWholeMask, band_, queries, keys);
}

void AttentionProblem::check_window(Window own, int64_t queries, int64_t keys) {
  rules::check(args_, "window",
               own.before + own.after >= 0 && -own.before < keys && -own.after < queries,
               "pre_tockens and next_tockens config error, there is no valid data block.");
  const bool has_empty_rows = own.has_empty_rows(queries, keys);
  rules::check(args_, "window", layout_ != "TND" || !has_empty_rows || sparse_mode_ >= kPrefix,
               "in the TND layout, each query must have a key in its window, but there is an "
               "invalid row.");
  zeroes_empty_rows_ |= has_empty_rows;
}

void AttentionProblem::check_mask() const {
  args_.require(mask_.scalar_type() == at::kBool || mask_.scalar_type() == at::kByte,
                "atten_mask must be bool or uint8, but got ", mask_.dtype());
  const auto is = [&](at::IntArrayRef shape) { return mask_.sizes() == shape; };
  args_.require(!has_prefix() || std::ssize(prefix_) == sequences_, "sparse_mode=", sparse_mode_,
                " needs a prefix for each of ", sequences_, " sequences, but got ", prefix_.size());
  if (sparse_mode_ >= kCausalFromTopLeft && sparse_mode_ != kPrefix) {
    const int64_t rows =
        sparse_mode_ == kCompressedPrefix ? kCompressedPrefixRows : kCompressedMaskSize;
    args_.require(is({rows, kCompressedMaskSize}), "sparse_mode=", sparse_mode_, " takes the ",
                  rows, " x 2048 compressed mask as atten_mask, but got shape ", mask_.sizes());
    return;
  }
  int64_t queries = 0;
  int64_t keys = 0;
  for (const Group& group : groups) {
    queries = std::max(queries, group.queries.length);
    keys = std::max(keys, group.keys.length);
  }
  args_.require(
      groups.empty() || is({queries, keys}) ||
          (layout_ != "TND" && (is({1, 1, queries, keys}) || is({sequences_, 1, queries, keys}) ||
                                is({sequences_, heads_, queries, keys}))),
      "atten_mask must be [Sq, Skv] or, outside TND, [1, 1, Sq, Skv], [B, 1, Sq, Skv] or "
      "[B, N, Sq, Skv], with Sq=",
      queries, " and Skv=", keys, ", but got ", mask_.sizes());
}

Tensor AttentionProblem::queries_of(const Tensor& tensor, const Group& group) const {
  const Span rows{group.queries.start + group.rows.start, group.rows.length};
  return rows.of(group.batch.of(as_bsnd(tensor, layout_, heads_), 0), 1).transpose(1, 2);
}

Tensor AttentionProblem::keys_of(const Tensor& tensor, const Group& group) const {
  return group.keys.of(group.batch.of(as_bsnd(tensor, layout_, key_heads_), 0), 1).transpose(1, 2);
}

Tensor AttentionProblem::scores_of(const Tensor& flat, const Group& group) const {
  const std::array shape{group.batch.length, heads_, group.queries.length, group.keys.length};
  return group.rows.of(flat.narrow(0, group.first_score, c10::multiply_integers(shape)).view(shape),
                       2);
}

Tensor AttentionProblem::bias_of(const Tensor& tensor, const Group& group) const {
  return layout_ == "TND" ? scores_of(tensor, group) : group.rows.of(group.batch.of(tensor, 0), 2);
}

Tensor AttentionProblem::statistic_of(const Tensor& statistic, const Group& group) const {
  if (layout_ != "TND") {
    return bias_of(statistic, group);
  }
  if (!softmax_layout_.empty()) {
    return queries_of(statistic, group);
  }
  return group.rows.of(head_by_head(statistic, group.queries), 2);
}

Tensor AttentionProblem::hidden(const Group& group) const {
  if (!mask_.defined()) {
    return {};
  }
  const int64_t keys = group.keys.length;
  const auto given = [&] {
    const Tensor own = mask_.dim() == 4 ? group.batch.of(mask_, 0) : mask_;
    return own.narrow(-2, group.rows.start, group.rows.length).narrow(-1, 0, keys).to(at::kBool);
  };
  if (sparse_mode_ == kWholeMask) {
    return given();
  }
  Tensor outside = group.window.outside(mask_, group.rows, keys);
  if (has_prefix()) {
    outside = outside.repeat({group.sequences.length, 1, 1, 1});
    for (int64_t i = 0; i < group.sequences.length; ++i) {
      outside[i].slice(-1, 0, std::max<int64_t>(prefix_[group.sequences.start + i], 0)).zero_();
    }
  }
  return sparse_mode_ == kMaskAndWindow || sparse_mode_ == kPrefix ? given().logical_or(outside)
                                                                   : outside;
}

Tensor AttentionProblem::bias(const Group& group) const {
  if (!pse.defined()) {
    return {};
  }
  if (has_bias()) {
    return op::widened(bias_of(pse, group)).mul(bias_factor());
  }
  const Tensor slopes = group.sequences.of(pse.detach().reshape({-1, heads_, 1, 1}), 0);
  return slopes.neg().mul(
      distances(slopes, group.rows, group.keys.length, alibi_shift_, pse_type_ == kAlibiRoot));
}

Operands AttentionProblem::operands(const Group& group, const Tensor& kept) const {
  Operands own{.q = queries_of(query, group),
               .k = keys_of(key, group),
               .v = keys_of(value, group),
               .scale = scale_,
               .bias = bias(group),
               .hidden = hidden(group),
               .sink = sink,
               .zeroes_empty_rows = zeroes_empty_rows_};
  if (query_rope.defined()) {
    own.append_rope(queries_of(query_rope, group), keys_of(key_rope, group));
  }
  if (kept.defined()) {
    own.kept = scores_of(kept, group).to(at::kFloat).div_(keep_prob);
  }
  return own;
}

}  // namespace npu_sim::npu::attention
