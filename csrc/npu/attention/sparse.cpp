// DeepSeek's sparse attention: an indexer picks each query's best keys, and attention sees only
// those. All query heads share one key head.
#include <ATen/ops/cat.h>

#include <cmath>

#include "npu/attention/sequences.h"

namespace npu_sim::npu::attention {
namespace {

constexpr int64_t kNoKey = -1;   // It ends a list of indices.
constexpr int64_t kPerTile = 2;  // A value of key_quant_mode and value_quant_mode.

// The int8 indexer divides its products by this, to keep them in fp16.
constexpr double kInt8Headroom = 1024;

struct SparseCall {
  explicit SparseCall(const op::Args& given)
      : args(given),
        layout(choice(args, "layout_query", {"BSND", "TND"})),
        key_layout(
            choice(args, name_among(args, {"layout_key", "layout_kv"}), {layout, "PA_BSND"})),
        heads(of_rank(args, "query", std::ssize(layout)).size(-2)),
        query(as_bsnd(args, "query", layout, heads)),
        key(by_key("key")),
        queries(Sequences::in_layout(args, "actual_seq_lengths_query", layout, query)),
        keys(Sequences::of_keys(
            args, name_among(args, {"actual_seq_lengths_key", "actual_seq_lengths_kv"}), key_layout,
            key, queries)),
        causal(args.integer("sparse_mode") == kCausalFromBottomRight) {
    args.require(causal || args.integer("sparse_mode") == 0, "sparse_mode must be 0 or 3, but got ",
                 args.integer("sparse_mode"));
    args.require(query.numel() > 0 && key.numel() > 0, "query and key must not be empty");
  }

  [[nodiscard]] Tensor by_key(std::string_view name) const {
    return as_bsnd(args, name, key_layout == "TND" ? "TND" : "BSND", 1);
  }

  // Of an argument with `like`'s tokens and heads, and perhaps no last dimension.
  [[nodiscard]] Tensor beside(const char* name, const char* like, bool has_features) const {
    const Tensor& tensor = args.tensor(name);
    const auto rows = args.tensor(like).sizes().slice(0, args.tensor(like).dim() - 1);
    args.require(tensor.dim() == std::ssize(rows) + (has_features ? 1 : 0) &&
                     tensor.sizes().slice(0, rows.size()) == rows,
                 name, " must have the tokens and heads of ", like, ", ", rows, ", but has shape ",
                 tensor.sizes());
    const Tensor full = has_features ? tensor : tensor.unsqueeze(-1);
    return full.dim() == 3 ? full.unsqueeze(0) : full;
  }

  [[nodiscard]] Tensor hidden(int64_t i, Span rows) const {
    return Window::of_mode(causal ? kCausalFromBottomRight : kWholeMask, {}, queries.length(i),
                           keys.length(i))
        .outside(query, rows, keys.length(i));
  }

  const op::Args& args;
  std::string layout;
  std::string key_layout;
  int64_t heads;
  Tensor query;
  Tensor key;
  Sequences queries;
  Sequences keys;
  bool causal;
};

op::Results indexer_shapes(const op::Args& args) {
  const Tensor& query = args.tensor("query");
  args.require(query.dim() >= 3, "query must have 3 or 4 dimensions, but has ", query.dim());
  auto shape = query.sym_sizes().vec();
  shape.end()[-2] = 1;
  shape.back() = integer_in(args, "sparse_count", 1, INT32_MAX);
  op::Results results{query.new_empty_symint(shape, at::kInt)};
  if (args.op.returned.size() > 1) {
    results.emplace_back(args.flag("return_value") ? query.new_empty_symint(shape)
                                                   : query.new_empty({0}));
  }
  return results;
}

// A key's score is the weighted sum, over the heads, of its positive products with the query.
op::Results indexer(const op::Args& args) {
  const SparseCall call(args);
  require_dtype_of(args, "query", {"key"});
  args.require(call.key.size(3) == call.query.size(3),
               "query and key must have one head size, but have ", call.query.size(3), " and ",
               call.key.size(3));
  Tensor weights = call.beside("weights", "query", /*has_features=*/false);
  Tensor key_scales;
  if (!name_among(args, {"key_dequant_scale"}).empty()) {
    integer_in(args, "query_quant_mode", 0, 0);
    integer_in(args, "key_quant_mode", 0, 0);
    args.require_simulated(call.query.scalar_type() != at::kByte, "hifloat8");
    weights = weights.mul(call.beside("query_dequant_scale", "query", /*has_features=*/false));
    key_scales = call.beside("key_dequant_scale", "key", /*has_features=*/false);
  }
  op::Results results = indexer_shapes(args);
  const Tensor places = as_bsnd(results[0].toTensor().fill_(kNoKey), call.layout, 1);
  const Tensor values = integer_among(args, {"return_value"}) != 0
                            ? as_bsnd(results[1].toTensor().fill_(-INFINITY), call.layout, 1)
                            : Tensor();
  for (int64_t i = 0; i < call.queries.size(); ++i) {
    const Tensor key = call.keys.by_head(call.key, i, 1).to(at::kFloat);
    const int64_t count = std::min(places.size(3), key.size(2));
    for (const Span rows : row_blocks(call.heads, call.queries.length(i), key.size(2))) {
      const auto own = [&](const Tensor& tensor) {
        return rows.of(call.queries.by_head(tensor, i, tensor.size(2)), 2);
      };
      Tensor products = shared_product(own(call.query).to(at::kFloat), key.mT()).relu_();
      if (call.query.scalar_type() == at::kChar) {
        products = products.div_(kInt8Headroom).to(at::kHalf).to(at::kFloat);
      }
      const Tensor scores = products.mul_(own(weights)).sum(1, /*keepdim=*/true);
      if (key_scales.defined()) {
        scores.mul_(call.keys.by_head(key_scales, i, 1).mT());
      }
      const Tensor hidden = call.hidden(i, rows);
      const auto [best, order] =
          scores.masked_fill_(hidden, -INFINITY).sort(/*stable=*/true, -1, /*descending=*/true);
      const Tensor chosen = order.narrow(3, 0, count);
      own(places)
          .narrow(3, 0, count)
          .copy_(chosen.masked_fill(hidden.expand_as(scores).gather(3, chosen), kNoKey));
      if (values.defined()) {
        own(values).narrow(3, 0, count).copy_(best.narrow(3, 0, count));
      }
    }
  }
  return results;
}

// How often each row of `indices` names each key, as [rows, keys]. As on the chip, an index past
// the last key names none.
Tensor times_named(const Tensor& indices, int64_t block_size, int64_t keys) {
  const int64_t blocks = (keys + block_size - 1) / block_size;
  const Tensor ended = indices.eq(kNoKey).cumsum(-1).gt(0);
  return indices.new_zeros({indices.size(0), blocks + 1}, at::kFloat)
      .scatter_add_(1, indices.clamp_max(blocks).masked_fill_(ended, blocks),
                    indices.new_ones(indices.sizes(), at::kFloat))
      .repeat_interleave(std::min(block_size, keys), 1)
      .narrow(1, 0, keys);
}

// Calls `take(i, attended)` for each sequence, whose tensors `operands(i)` gives.
void attend_to_named(const SparseCall& call, c10::function_ref<Operands(int64_t)> operands,
                     c10::function_ref<void(int64_t, const Attended&)> take) {
  const op::Args& args = call.args;
  const int64_t block_size = integer_in(args, "sparse_block_size", 1, INT32_MAX);
  args.ignore({"attention_mode"});
  const Tensor given = as_bsnd(args, "sparse_indices", call.layout, 1);
  args.require(given.sizes().slice(0, 2) == call.query.sizes().slice(0, 2),
               "sparse_indices must have a row for each query, but has shape ",
               args.tensor("sparse_indices").sizes());
  const Tensor all = as_bsnd(integers(args, "sparse_indices"), call.layout, 1);
  for (int64_t i = 0; i < call.queries.size(); ++i) {
    const Tensor named =
        within(args, "sparse_indices", call.queries.rows(all, i).select(1, 0), kNoKey, INT64_MAX);
    Operands sequence = operands(i);
    sequence.scale = args.real("scale_value");
    take(i, attend(sequence, [&](Operands& block, Span rows) {
           block.bias = times_named(rows.of(named, 0), block_size, block.k.size(2)).log();
           block.hidden = call.hidden(i, rows);
         }));
  }
}

op::Results sparse_shapes(const op::Args& args) {
  const Tensor& query = args.tensor("query");
  args.require(query.dim() >= 3, "query must have 3 or 4 dimensions, but has ", query.dim());
  auto shape = query.sym_sizes().vec();
  shape.pop_back();
  shape.insert(shape.end() - 2, 1);
  const auto statistic = [&] {
    return args.flag("return_softmax_lse") ? query.new_empty_symint(shape, at::kFloat)
                                           : query.new_empty({0}, at::kFloat);
  };
  return {args.empty_like("query"), statistic(), statistic()};
}

op::Results sparse(const op::Args& args) {
  const SparseCall call(args);
  require_dtype_if_given(args, "query", {"key", "value", "query_rope", "key_rope"});
  const Tensor value = args.tensor("value").defined()
                           ? call.beside("value", "key", /*has_features=*/true)
                           : call.key;
  args.require(call.key.size(3) == call.query.size(3) && value.size(3) == call.query.size(3),
               "query, key and value must have one head size, but have ", call.query.size(3), ", ",
               call.key.size(3), " and ", value.size(3));
  const bool has_rope = args.tensor("query_rope").defined();
  args.require(has_rope == args.tensor("key_rope").defined(),
               "query_rope and key_rope must be given together");
  const Tensor query_rope =
      has_rope ? call.beside("query_rope", "query", /*has_features=*/true) : Tensor();
  const Tensor key_rope =
      has_rope ? call.beside("key_rope", "key", /*has_features=*/true) : Tensor();
  args.require(!has_rope || query_rope.size(3) == key_rope.size(3),
               "query_rope and key_rope must have one head size");
  const Tensor sink = wide_if_given(args, "sinks", {call.heads});

  op::Results results = sparse_shapes(args);
  for (const c10::IValue& result : results) {
    result.toTensor().zero_();
  }
  const auto put = [&](const Tensor& result, int64_t i, const Tensor& own) {
    call.queries.put(as_bsnd(result, call.layout, call.heads), i, own);
  };
  attend_to_named(
      call,
      [&](int64_t i) {
        Operands own{.q = call.queries.by_head(call.query, i, call.heads),
                     .k = call.keys.by_head(call.key, i, 1),
                     .v = call.keys.by_head(value, i, 1),
                     .sink = sink};
        if (has_rope) {
          own.append_rope(call.queries.by_head(query_rope, i, call.heads),
                          call.keys.by_head(key_rope, i, 1));
        }
        return own;
      },
      [&](int64_t i, const Attended& own) {
        put(results[0].toTensor(), i, own.output);
        if (args.flag("return_softmax_lse")) {
          put(results[1].toTensor().squeeze(-3).unsqueeze(-1), i, own.statistics.max);
          put(results[2].toTensor().squeeze(-3).unsqueeze(-1), i, own.statistics.sum.detach());
        }
      });
  return results;
}

op::Results quantised_sparse_shapes(const op::Args& args) {
  const Tensor& query = args.tensor("query");
  const int64_t rope = integer_in(args, "rope_head_dim", 0, INT32_MAX);
  args.require(query.dim() >= 3 && query.sym_size(-1) > rope,
               "query must have 3 or 4 dimensions, and more features than rope_head_dim=", rope);
  auto shape = query.sym_sizes().vec();
  shape.back() = shape.back() - rope;
  return {query.new_empty_symint(shape)};
}

// A key's bytes hold its quantised features, its rope in the query's dtype, and an fp32 scale for
// each tile of features. The features are the values too.
op::Results quantised_sparse(const op::Args& args) {
  const SparseCall call(args);
  integer_in(args, "key_quant_mode", kPerTile, kPerTile);
  integer_in(args, "value_quant_mode", kPerTile, kPerTile);
  args.require_simulated(call.key.scalar_type() != at::kByte, "hifloat8");
  args.ignore({"key_dequant_scale", "value_dequant_scale"});
  const Tensor output = quantised_sparse_shapes(args)[0].toTensor().zero_();
  const int64_t size = output.size(-1);
  const int64_t tile = integer_in(args, "tile_size", 1, size);
  const std::array bytes{size, args.integer("rope_head_dim") * call.query.element_size(),
                         size / tile * 4};
  args.require(call.key.element_size() == 1 && size % tile == 0 &&
                   call.key.size(3) == bytes[0] + bytes[1] + bytes[2],
               "each key must be ", bytes[0], " bytes in tiles of ", tile, ", then ", bytes[1],
               " of rope and ", bytes[2], " of scales, but key is ", call.key.dtype(), " of ",
               args.tensor("key").sizes());
  attend_to_named(
      call,
      [&](int64_t i) {
        const auto parts = call.keys.by_head(call.key, i, 1).split_with_sizes(bytes, 3);
        const auto viewed = [](const Tensor& part, at::ScalarType dtype) {
          return as_bits(part).clone(at::MemoryFormat::Contiguous).view(dtype);
        };
        const Tensor features = args.like(
            "query",
            parts[0].to(at::kFloat).mul_(viewed(parts[2], at::kFloat).repeat_interleave(tile, 3)));
        return Operands{.q = call.queries.by_head(call.query, i, call.heads),
                        .k = at::cat({features, viewed(parts[1], features.scalar_type())}, 3),
                        .v = features};
      },
      [&](int64_t i, const Attended& own) {
        call.queries.put(as_bsnd(output, call.layout, call.heads), i, own.output);
      });
  return {output};
}

const op::Kernels kSparseKernels{
    {"npu::npu_lightning_indexer", indexer, indexer_shapes},
    {"npu::npu_quant_lightning_indexer", indexer, indexer_shapes},
    {"npu::npu_sparse_flash_attention", sparse, sparse_shapes},
    {"npu::npu_kv_quant_sparse_flash_attention", quantised_sparse, quantised_sparse_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::attention
