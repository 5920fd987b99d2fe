#include "npu/attention/problem.h"

#include <ATen/ExpandUtils.h>

#include "chip/text.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

// The values of sparse_mode.
constexpr int64_t kMaskAndWindow = 0;
constexpr int64_t kCausalFromTopLeft = 2;
constexpr int64_t kCausalFromBottomRight = 3;
constexpr int64_t kBand = 4;

constexpr int64_t kCompressedMaskSize = 2048;
constexpr int64_t kScoresPerGroup = 1 << 18;
constexpr int64_t kLeastRows = 256;
constexpr int64_t kStatisticCopies = 8;

// The list holds running totals. A fall, as to padding of zeros, is an empty sequence.
std::vector<AttentionProblem::Span> spans_of(const op::Args& args, const char* name,
                                             int64_t total) {
  args.require(!args[name].isNone() && !args[name].toIntList().empty(), "the TND layout needs ",
               name);
  std::vector<AttentionProblem::Span> spans;
  int64_t start = 0;
  int64_t previous = 0;
  for (const int64_t end : args[name].toIntVector()) {
    args.require(end >= 0, name, " must hold running totals, but has ", end);
    const int64_t length = std::max<int64_t>(end - std::exchange(previous, end), 0);
    args.require(length <= total - start, name, " counts more than the ", total, " tokens given");
    spans.push_back({start, length});
    start += length;
  }
  return spans;
}

}  // namespace

std::vector<c10::SymInt> output_shape(const op::Args& args) {
  auto shape = args.tensor("query").sym_sizes().vec();
  shape.back() =
      args.tensor("value").sym_size(-1) * (shape.back() / args.tensor("key").sym_size(-1));
  return shape;
}

std::vector<c10::SymInt> statistic_shape(const op::Args& args) {
  const std::string layout = chip::upper(args["input_layout"].toStringRef());
  const Tensor& query = args.tensor("query");
  const auto size = [&](char axis) {
    return layout.find(axis) == std::string::npos
               ? 1
               : query.sym_size(static_cast<int64_t>(layout.find(axis)));
  };
  const int64_t heads = args.integer("head_num");
  if (layout == "TND") {
    return {size('T'), heads, kStatisticCopies};
  }
  return {size('B'), heads, size('S'), kStatisticCopies};
}

op::Results attention_shapes(const op::Args& args) {
  const Tensor& query = args.tensor("query");
  const auto statistic = [&] { return query.new_empty_symint(statistic_shape(args), at::kFloat); };
  return {query.new_empty_symint(output_shape(args)),
          statistic(),
          statistic(),
          query.new_empty({0}),
          args["seed"],
          args["offset"],
          0};
}

AttentionProblem::AttentionProblem(const op::Args& args)
    : query(args.floats("query")),
      key(args.floats("key")),
      value(args.floats("value")),
      pse(args.tensor("pse")),
      heads(args.integer("head_num")),
      keep_prob(args.real("keep_prob")),
      zeroes_empty_rows(args.integer("inner_precise") == kZeroEmptyRows),
      args_(args),
      layout_(chip::upper(args["input_layout"].toStringRef())),
      mask_(args.tensor("atten_mask")),
      sparse_mode_(args.integer("sparse_mode")),
      softmax_layout_(args["softmax_layout"].toStringRef()) {
  args.ignore({"gen_mask_parallel", "sync", "pre_tockens", "next_tockens", "seed", "offset"});
  args.require(softmax_layout_.empty() || (softmax_layout_ == "TND" && layout_ == "TND"),
               "softmax_layout must be '' or, in the TND layout, 'TND', but got '", softmax_layout_,
               "'");
  args.require(sparse_mode_ >= 0 && sparse_mode_ <= 8, "sparse_mode must be 0 to 8, but got ",
               sparse_mode_);
  args.require_simulated(sparse_mode_ <= kBand, c10::str("sparse_mode=", sparse_mode_));
  args.require(keep_prob > 0 && keep_prob <= 1, "keep_prob must be in (0, 1], but got ", keep_prob);
  args.require(key.dtype() == query.dtype() && value.dtype() == query.dtype() &&
                   (!pse.defined() || pse.dtype() == query.dtype()),
               "query, key, value and pse must have one dtype");
  check_shapes();
  list_groups();
  if (mask_.defined()) {
    check_mask();
  }
}

void AttentionProblem::check_shapes() {
  const bool merged_heads = layout_ == "BSH" || layout_ == "SBH";
  args_.require(merged_heads || layout_ == "BSND" || layout_ == "BNSD" || layout_ == "TND",
                "input_layout must be BSH, SBH, BSND, BNSD or TND, but got '", layout_, "'");
  const auto dims = static_cast<int64_t>(layout_.size());
  args_.require(query.dim() == dims && key.dim() == dims && value.dim() == dims, "the ", layout_,
                " layout needs ", dims, "-D query, key and value");
  args_.require(heads > 0 && query.size(-1) > 0 && (!merged_heads || query.size(-1) % heads == 0),
                "head_num=", heads, " does not fit a query of shape ", query.sizes());
  const Tensor q = by_head(query, heads);
  key_heads = merged_heads ? key.size(-1) / q.size(3) : by_head(key, 0).size(1);
  args_.require(
      q.size(1) == heads && key_heads > 0 && heads % key_heads == 0 &&
          (!merged_heads || (key.size(-1) % key_heads == 0 && value.size(-1) % key_heads == 0)),
      "head_num=", heads, " must be the query's head count and a multiple of the key's");
  const Tensor k = by_head(key, key_heads);
  const Tensor v = by_head(value, key_heads);
  args_.require(k.size(0) == q.size(0) && k.size(3) == q.size(3) &&
                    v.sizes().slice(0, 3) == k.sizes().slice(0, 3),
                "the shapes of query ", query.sizes(), ", key ", key.sizes(), " and value ",
                value.sizes(), " do not agree in the ", layout_, " layout");
  rules::check(args_, "head_sizes", v.size(3) <= q.size(3),
               "the value's head size must not exceed the query's.");
  rules::check(args_, "head_sizes", q.size(3) <= 768, "the head size must be at most 768.");
  if (pse.defined()) {
    args_.require_simulated(layout_ != "TND", "pse in the TND layout");
    args_.require(pse.dim() == 4 &&
                      at::is_expandable_to(pse.sizes(), {q.size(0), heads, q.size(2), k.size(2)}),
                  "pse must broadcast to [B, N, Sq, Skv], but has shape ", pse.sizes());
    rules::check(args_, "pse_shape", pse.size(1) == heads && pse.size(3) == k.size(2),
                 "get unsupported pse shape. Only its batch and its queries may broadcast.");
  }
}

void AttentionProblem::list_groups() {
  const Tensor q = by_head(query, heads);
  const int64_t keys = by_head(key, key_heads).size(2);
  if (layout_ != "TND") {
    add_groups(q.size(0), {0, q.size(2)}, {0, keys});
  } else {
    const auto query_spans = spans_of(args_, "actual_seq_qlen", q.size(2));
    const auto key_spans = spans_of(args_, "actual_seq_kvlen", keys);
    args_.require(query_spans.size() == key_spans.size(),
                  "actual_seq_qlen and actual_seq_kvlen must have one length");
    for (size_t i = 0; i < query_spans.size(); ++i) {
      add_groups(1, query_spans[i], key_spans[i]);
    }
  }
}

void AttentionProblem::add_groups(int64_t batches, Span queries, Span keys) {
  if (queries.length == 0 || keys.length == 0) {
    return;
  }
  check_window(queries.length, keys.length);
  const int64_t fitting_rows = kScoresPerGroup / (heads * keys.length);
  const int64_t rows = std::max(fitting_rows, kLeastRows);
  const int64_t entries = std::max<int64_t>(fitting_rows / queries.length, 1);
  for (int64_t entry = 0; entry < batches; entry += entries) {
    for (int64_t row = 0; row < queries.length; row += rows) {
      groups.push_back({.batch = {entry, std::min(entries, batches - entry)},
                        .queries = queries,
                        .keys = keys,
                        .rows = {row, std::min(rows, queries.length - row)}});
    }
  }
}

AttentionProblem::Window AttentionProblem::window(int64_t queries, int64_t keys) const {
  const int64_t all = queries + keys;
  if (!mask_.defined() || sparse_mode_ == kWholeMask) {
    return {all, all};  // Without a mask, the chip ignores sparse_mode.
  }
  const int64_t shift = sparse_mode_ >= kCausalFromBottomRight ? keys - queries : 0;
  if (sparse_mode_ == kCausalFromTopLeft || sparse_mode_ == kCausalFromBottomRight) {
    return {all, shift};
  }
  const auto reach = [&](const char* name) {
    return std::clamp(args_.integer(name), -2 * all, 2 * all);
  };
  return {reach("pre_tockens") - shift, reach("next_tockens") + shift};
}

void AttentionProblem::check_window(int64_t queries, int64_t keys) {
  const auto [before, after] = window(queries, keys);
  rules::check(args_, "window", before + after >= 0 && -before < keys && -after < queries,
               "pre_tockens and next_tockens config error, there is no valid data block.");
  const bool has_empty_rows = before < queries - keys || after < 0;
  rules::check(args_, "window", layout_ != "TND" || !has_empty_rows,
               "in the TND layout, each query must have a key in its window, but there is an "
               "invalid row.");
  zeroes_empty_rows |= has_empty_rows;
}

void AttentionProblem::check_mask() const {
  args_.require(mask_.scalar_type() == at::kBool || mask_.scalar_type() == at::kByte,
                "atten_mask must be bool or uint8, but got ", mask_.dtype());
  if (sparse_mode_ >= kCausalFromTopLeft) {
    args_.require(mask_.sizes() == at::IntArrayRef{kCompressedMaskSize, kCompressedMaskSize},
                  "sparse_mode=", sparse_mode_,
                  " takes the 2048 x 2048 upper triangle as atten_mask, but got shape ",
                  mask_.sizes());
    return;
  }
  int64_t queries = 0;
  int64_t keys = 0;
  for (const Group& group : groups) {
    queries = std::max(queries, group.queries.length);
    keys = std::max(keys, group.keys.length);
  }
  const int64_t batches = by_head(query, heads).size(0);
  const auto is = [&](at::IntArrayRef shape) { return mask_.sizes() == shape; };
  args_.require(
      groups.empty() || is({queries, keys}) ||
          (layout_ != "TND" && (is({1, 1, queries, keys}) || is({batches, 1, queries, keys}) ||
                                is({batches, heads, queries, keys}))),
      "atten_mask must be [Sq, Skv] or, outside TND, [1, 1, Sq, Skv], [B, 1, Sq, Skv] or "
      "[B, N, Sq, Skv], with Sq=",
      queries, " and Skv=", keys, ", but got ", mask_.sizes());
}

Tensor AttentionProblem::by_head(const Tensor& tensor, int64_t head_count) const {
  if (layout_ == "BNSD") {
    return tensor;
  }
  if (layout_ == "BSND" || layout_ == "TND") {
    return (layout_ == "TND" ? tensor.unsqueeze(0) : tensor).transpose(1, 2);
  }
  const Tensor split = tensor.unflatten(-1, {head_count, tensor.size(-1) / head_count});
  return layout_ == "BSH" ? split.transpose(1, 2) : split.permute({1, 2, 0, 3});
}

Tensor AttentionProblem::statistic_of(const Tensor& statistic, const Group& group) const {
  if (layout_ != "TND") {
    return group.rows.of(group.batch.of(statistic, 0), 2);
  }
  // Whatever the shape says, each sequence's data is head by head unless the call asks otherwise.
  const Tensor own = statistic.narrow(0, group.queries.start, group.queries.length);
  return group.rows.of(
      softmax_layout_.empty() ? own.view({1, heads, -1, kStatisticCopies}) : by_head(own, heads),
      2);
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
  const auto [before, after] = window(group.queries.length, keys);
  const Tensor outside = mask_.new_ones({group.rows.length, keys}, at::kBool)
                             .tril_(group.rows.start + after)
                             .triu_(group.rows.start - before)
                             .logical_not_();
  return sparse_mode_ == kMaskAndWindow ? given().logical_or(outside) : outside;
}

}  // namespace npu_sim::npu
