// Joining attentions of the same queries over different keys.
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "npu/attention/sequences.h"

namespace npu_sim::npu::attention {
namespace {

// The shape of a list of tensors once they are stacked. A single tensor with one more dimension
// already is.
std::vector<c10::SymInt> stacked_shape(const op::Args& args, const char* name, int64_t rank) {
  const std::vector<Tensor> parts = args[name].toTensorVector();
  args.require(!parts.empty(), name, " must not be empty");
  auto shape = parts[0].sym_sizes().vec();
  if (parts.size() == 1 && parts[0].dim() == rank + 1) {
    return shape;
  }
  for (const Tensor& part : parts) {
    args.require(part.dim() == rank && part.sym_sizes() == parts[0].sym_sizes() &&
                     part.dtype() == parts[0].dtype(),
                 "the tensors of ", name, " must be ", rank,
                 "-D, with one shape and dtype, but one is ", part.dtype(), " of ",
                 part.sym_sizes());
  }
  shape.emplace(shape.begin(), std::ssize(parts));
  return shape;
}

op::Results update_shapes(const op::Args& args) {
  const auto lse = stacked_shape(args, "lse", 1);
  const auto outputs = stacked_shape(args, "local_out", 2);
  args.require(lse[0] == outputs[0] && lse[1] == outputs[1],
               "local_out and lse must have matching P and T dimensions, but have [", outputs,
               "] and [", lse, "]");
  const Tensor first = args["local_out"].toTensorVector()[0];
  return {first.new_empty_symint({outputs[1], outputs[2]}),
          integer_in(args, "update_type", 0, 1) == 1 ? first.new_empty_symint({lse[1]}, at::kFloat)
                                                     : Tensor()};
}

op::Results attention_update(const op::Args& args) {
  const bool has_lse = update_shapes(args)[1].toTensor().defined();
  const Tensor lse = at::stack(args["lse"].toTensorVector()).flatten(0, -2);
  const Tensor outputs = at::stack(args["local_out"].toTensorVector()).flatten(0, -3);
  args.require(lse.scalar_type() == at::kFloat, "lse must be float32, but got ", lse.dtype());
  // +Inf marks a row that saw no key.
  const Merge merge(
      Statistics::from_log_sum_exp(lse.masked_fill(lse.eq(INFINITY), -INFINITY).unsqueeze(-1)));
  return {merge.of(outputs).to(outputs.scalar_type()),
          has_lse ? merge.statistics.log_sum_exp().squeeze(-1) : Tensor()};
}

op::Results ring_update(const op::Args& args) {
  const bool packed = choice(args, "input_layout", {"SBH", "TND"}) == "TND";
  const bool by_token = choice(args, "input_softmax_layout", {"", "SBH", "TND"}) == "TND";
  const Tensor& previous = of_rank(args, "prev_attn_out", 3);
  const Tensor& previous_max = of_rank(args, "prev_softmax_max", packed ? 3 : 4);
  const int64_t heads = previous_max.size(1);
  const std::string_view layout = packed ? "TND" : "SBH";
  const auto sizes = as_bsnd(args, "prev_attn_out", layout, heads).sizes().vec();
  const auto shape = packed ? std::vector{sizes[1], heads, kStatisticCopies}
                            : std::vector{sizes[0], heads, sizes[1], kStatisticCopies};
  const auto both = [&](const char* first, const char* second) {
    return at::stack({args.shaped(first, shape), args.shaped(second, shape)});
  };
  require_dtype_of(args, "prev_attn_out", {"cur_attn_out"});
  const Tensor outputs = at::stack({previous, args.shaped("cur_attn_out", previous.sizes())});
  Merge merge(
      {both("prev_softmax_max", "cur_softmax_max"), both("prev_softmax_sum", "cur_softmax_sum")});

  args.ignore({"actual_seq_qlen"});
  args.require(!packed || args.tensor("actual_seq_qlen").defined(),
               "actual_seq_qlen is required when input_layout is 'TND'");
  if (!packed) {
    merge.shares = merge.shares.permute({0, 3, 1, 2, 4});
  } else if (!by_token) {
    const Tensor by_head = std::exchange(merge.shares, at::zeros_like(merge.shares)).contiguous();
    const auto sequences = Sequences::from_totals(args, "actual_seq_qlen", sizes[1]);
    for (const int64_t part : {0, 1}) {
      for (int64_t i = 0; i < sequences.size(); ++i) {
        sequences.put(merge.shares.narrow(0, part, 1), i,
                      head_by_head(by_head[part], sequences.spans[i]));
      }
    }
  }
  merge.shares = merge.shares.narrow(-1, 0, 1);
  const Tensor output = merge.of(packed ? outputs : outputs.unflatten(-1, {heads, sizes[3]}));
  return {args.like("prev_attn_out", output.reshape(previous.sizes())), merge.statistics.max,
          merge.statistics.sum};
}

op::Results ring_update_shapes(const op::Args& args) {
  return {args.empty_like("prev_attn_out"), args.empty_like("prev_softmax_max"),
          args.empty_like("prev_softmax_sum")};
}

const op::Kernels kMergeKernels{
    {"npu::npu_attention_update", attention_update, update_shapes},
    {"npu::npu_ring_attention_update", ring_update, ring_update_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::attention
