// Attention in which a mask lets whole blocks of queries see whole blocks of keys.
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "npu/attention/sequences.h"
#include "rules/refusal.h"

namespace npu_sim::npu::attention {
namespace {

constexpr int64_t kDefaultBlock = 128;

struct BlockSparse {
  explicit BlockSparse(const op::Args& given)
      : args(given),
        layout(choice(args, "q_input_layout", {"TND", "BNSD", "BSND"})),
        heads(of_rank(args, "query", std::ssize(layout)).size(layout == "BSND" ? 2 : 1)),
        key_heads(args.integer("num_key_value_heads")),
        query(as_bsnd(args, "query", layout, heads)),
        key(as_bsnd(args, "key", choice(args, "kv_input_layout", {layout}), key_heads)),
        value(as_bsnd(args.shaped("value", args.tensor("key").sizes()), layout, key_heads)),
        queries(sequences("actual_seq_lengths", query)),
        keys(sequences("actual_seq_lengths_kv", key)),
        mask(of_rank(args, "block_sparse_mask", 4)),
        block_shape(args["block_shape"].isNone() ? std::vector(2, kDefaultBlock)
                                                 : listed(args, "block_shape")) {
    require_dtype_of(args, "query", {"key", "value"});
    keys.require_size_of(queries);
    args.require(heads % key_heads == 0 && key.size(3) == query.size(3), "query ",
                 args.tensor("query").sizes(), " and key ", args.tensor("key").sizes(),
                 " must have one head size, and the key's heads must divide the query's");
    args.require(block_shape.size() == 2 && block_shape[0] > 0 && block_shape[1] > 0,
                 "block_shape must be two positive sizes, but is [", block_shape, "]");
  }

  [[nodiscard]] Operands operands(int64_t i) const {
    const double scale = args.real("scale_value");
    return {.q = queries.by_head(query, i, heads),
            .k = keys.by_head(key, i, key_heads),
            .v = keys.by_head(value, i, key_heads),
            .scale = scale != 0 ? scale : 1 / std::sqrt(query.size(3))};
  }

  [[nodiscard]] auto masking(int64_t i) const {
    return [this, i](Operands& block, Span rows) {
      args.require(mask.size(0) > i && mask.size(1) == heads &&
                       (queries.length(i) - 1) / block_shape[0] < mask.size(2) &&
                       (keys.length(i) - 1) / block_shape[1] < mask.size(3),
                   "block_sparse_mask of shape ", mask.sizes(), " does not cover sequence ", i,
                   ", with ", heads, " heads, ", queries.length(i), " queries and ", keys.length(i),
                   " keys");
      const auto blocks = [&](Span span, int64_t size) {
        return at::arange(span.start, span.start + span.length, mask.options().dtype(at::kLong))
            .floor_divide(size);
      };
      block.hidden = mask[i]
                         .eq(0)
                         .index_select(1, blocks(rows, block_shape[0]))
                         .index_select(2, blocks({0, keys.length(i)}, block_shape[1]));
    };
  }

  // Of a tensor with a row for each query or key.
  [[nodiscard]] Tensor tokens(const Tensor& tensor) const { return as_bsnd(tensor, layout, 0); }

  // Unlike those of other ops, these lists hold counts in TND too.
  [[nodiscard]] Sequences sequences(const char* lengths, const Tensor& tensor) const {
    if (layout != "TND") {
      return Sequences::padded(args, lengths, tensor.size(0), tensor.size(1));
    }
    const std::vector<int64_t> counts = listed(args, lengths);
    args.require(!counts.empty(), lengths, " must be specified in the TND layout");
    return Sequences::from_counts(args, lengths, counts, tensor.size(1));
  }

  const op::Args& args;
  std::string layout;
  int64_t heads;
  int64_t key_heads;
  Tensor query;
  Tensor key;
  Tensor value;
  Sequences queries;
  Sequences keys;
  Tensor mask;
  std::vector<int64_t> block_shape;
};

op::Results block_sparse_shapes(const op::Args& args) {
  const Tensor& query = args.tensor("query");
  auto shape = query.sym_sizes().vec();
  args.require(!shape.empty(), "query must have 3 or 4 dimensions");
  shape.back() = 1;
  return {args.empty_like("query"), query.new_empty_symint(shape, at::kFloat)};
}

op::Results block_sparse(const op::Args& args) {
  const BlockSparse call(args);
  args.ignore({"softmax_lse_flag"});
  rules::check(args, "wide_blocks", call.block_shape[1] % kDefaultBlock == 0,
               "elem1 of blockShape must be a multiple of 128.");
  rules::check(args, "narrow_blocks", call.block_shape[1] % 16 == 0,
               "elem1 of blockShape must be a multiple of 16.");
  rules::check(args, "no_bsnd", call.layout != "BSND",
               "BSND inputLayout is supported only on chip 950.");
  rules::check(
      args, "bf16_precision",
      args.integer("inner_precise") != 1 || args.tensor("query").scalar_type() != at::kBFloat16,
      "when query dtype is bfloat16, only innerPrec = 0 is supported.");
  op::Results results = block_sparse_shapes(args);
  const Tensor output = call.tokens(results[0].toTensor().zero_());
  const Tensor lse = call.tokens(results[1].toTensor().zero_());
  for (int64_t i = 0; i < call.queries.size(); ++i) {
    const Attended own = attend(call.operands(i), call.masking(i));
    call.queries.put(output, i, own.output);
    call.queries.put(lse, i, own.statistics.log_sum_exp().detach());
  }
  return results;
}

op::Results block_sparse_backward(const op::Args& args) {
  const BlockSparse call(args);
  auto shape = args.tensor("query").sizes().vec();
  const Tensor grad = call.tokens(args.shaped("d_out", shape));
  const Tensor output = call.tokens(args.shaped("attention_out", shape));
  shape.back() = 1;
  const Tensor lse = call.tokens(op::widened(args.shaped("softmax_lse", shape)));
  const auto zeros = [&](const char* name) {
    return at::zeros_like(args.tensor(name), at::kFloat);
  };
  const Tensor grad_query = zeros("query");
  const Tensor grad_key = zeros("key");
  const Tensor grad_value = zeros("value");
  for (int64_t i = 0; i < call.queries.size(); ++i) {
    const int64_t keys = call.keys.length(i);
    for (const Span rows : row_blocks(call.heads, keys > 0 ? call.queries.length(i) : 0, keys)) {
      const auto own = [&](const Tensor& tensor) {
        return rows.of(call.queries.by_head(tensor, i, call.heads), 2);
      };
      const Step::Gradients grads = Step(block_of(call.operands(i), rows, call.masking(i)),
                                         Statistics::from_log_sum_exp(own(lse)))
                                        .backward(own(grad), own(output));
      own(call.tokens(grad_query)).copy_(grads.q);
      call.keys.by_head(call.tokens(grad_key), i, call.key_heads).add_(grads.k);
      call.keys.by_head(call.tokens(grad_value), i, call.key_heads).add_(grads.v);
    }
  }
  return {args.like("query", grad_query), args.like("key", grad_key),
          args.like("value", grad_value)};
}

op::Results block_sparse_backward_shapes(const op::Args& args) {
  return {args.empty_like("query"), args.empty_like("key"), args.empty_like("value")};
}

const op::Kernels kBlockSparseKernels{
    {"npu::npu_block_sparse_attention", block_sparse, block_sparse_shapes},
    {"npu::npu_block_sparse_attention_backward", block_sparse_backward,
     block_sparse_backward_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::attention
