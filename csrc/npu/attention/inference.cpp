// npu_prompt_flash_attention and npu_incre_flash_attention, by the kernel of npu_fusion_attention.
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;
using Options = std::unordered_map<std::string, c10::IValue>;

op::Spec fusion_attention() {
  constexpr std::string_view kName = "npu::npu_fusion_attention";
  return {op::find_op(kName),
          std::ranges::find(op::declarations(), kName, &op::Declaration::op)->kernel};
}

// Checks the layout too.
int64_t sequence_axis(const op::Args& args) {
  const std::string& layout = args["input_layout"].toStringRef();
  args.require_simulated(layout == "BSH" || layout == "BSND" || layout == "BNSD",
                         "input_layout=" + layout);
  const Tensor& query = args.tensor("query");
  const Tensor& key = args.tensor("key");
  args.require(query.dim() == std::ssize(layout) && key.dim() == query.dim(), "the ", layout,
               " layout needs ", layout.size(), "-D query and key");
  args.require(key.sizes() == args.tensor("value").sizes(), "key and value must have one shape");
  const int64_t heads = args.integer("num_heads");
  const int64_t named = args.integer("num_key_value_heads");
  const int64_t key_heads = named == 0 ? heads : named;
  const int64_t head_axis = layout == "BNSD" ? 1 : 2;
  args.require(key.size(head_axis) * heads == query.size(head_axis) * key_heads,
               "num_heads=", heads, " and num_key_value_heads=", named, " do not fit the query's ",
               query.sizes(), " and the key's ", key.sizes());
  return 3 - head_axis;
}

op::Results attend(const op::Args& args, Options options) {
  static const op::Spec kCore = fusion_attention();
  options.emplace("scale", args["scale_value"]);
  c10::Stack stack{args["query"], args["key"], args["value"], args["num_heads"],
                   args["input_layout"]};
  kCore.handle.schema().checkAndNormalizeInputs(stack, options);
  return {kCore.kernel(op::Args(kCore, stack, args.card))[0]};
}

// Undefined for None. It may be padded beyond the last key.
Tensor mask_of(const op::Args& args) {
  const Tensor& mask = args.tensor("atten_mask");
  if (!mask.defined()) {
    return mask;
  }
  args.require(mask.dim() >= 2 && mask.dim() <= 4 && mask.element_size() == 1,
               "atten_mask must be bool, int8 or uint8 with 2 to 4 dimensions, but is ",
               mask.dtype(), " of ", mask.sizes());
  return mask.to(at::kBool);
}

op::Results prompt(const op::Args& args) {
  const int64_t axis = sequence_axis(args);
  Options options{{"pre_tockens", args["pre_tokens"]},
                  {"next_tockens", args["next_tokens"]},
                  {"sparse_mode", args["sparse_mode"]}};
  if (Tensor mask = mask_of(args); mask.defined()) {
    if (args.integer("sparse_mode") <= kWholeMask) {
      mask = (mask.dim() == 3 ? mask.unsqueeze(1) : mask)
                 .slice(-2, 0, args.tensor("query").size(axis))
                 .slice(-1, 0, args.tensor("key").size(axis));
    } else if (mask.numel() == mask.size(-2) * mask.size(-1)) {
      mask = mask.flatten(0, -2);
    }
    options.emplace("atten_mask", mask);
  }
  return attend(args, std::move(options));
}

op::Results incremental(const op::Args& args) {
  args.require_simulated(!args.tensor("block_table").defined(), "block_table");
  args.ignore({"inner_precise"});
  const int64_t axis = sequence_axis(args);
  const Tensor& query = args.tensor("query");
  const int64_t batch = query.size(0);
  const int64_t keys = args.tensor("key").size(axis);
  args.require(query.size(axis) == 1, "query must have one token, but has ", query.size(axis));
  Tensor hidden = query.new_zeros({batch, 1, 1, keys}, at::kBool);
  if (const c10::IValue& given = args["actual_seq_lengths"]; !given.isNone()) {
    const std::vector<int64_t> lengths = given.toIntVector();
    args.require(lengths.size() <= 1 || std::ssize(lengths) >= batch,
                 "actual_seq_lengths must have 1 or ", batch, " items");
    for (int64_t i = 0; i < batch && !lengths.empty(); ++i) {
      const int64_t length = lengths[lengths.size() == 1 ? 0 : i];
      args.require(length >= 0 && length <= keys, "the length ", length, " is out of range for ",
                   keys, " keys");
      hidden[i].slice(-1, length).fill_(true);
    }
  }
  if (const Tensor mask = mask_of(args); mask.defined()) {
    args.require((mask.size(0) == batch || mask.size(0) == 1) && mask.size(-1) >= keys,
                 "atten_mask must be [B, ..., Skv], but got ", mask.sizes());
    hidden =
        hidden.logical_or(mask.reshape({mask.size(0), -1, 1, mask.size(-1)}).slice(-1, 0, keys));
  }
  return attend(
      args,
      {{"atten_mask", hidden}, {"sparse_mode", kWholeMask}, {"inner_precise", kZeroEmptyRows}});
}

op::Results query_shape(const op::Args& args) { return {args.empty_like("query")}; }

const op::Kernels kInferenceKernels{
    {"npu::npu_prompt_flash_attention", prompt, query_shape},
    {"npu::npu_incre_flash_attention", incremental, query_shape},
};

}  // namespace
}  // namespace npu_sim::npu
