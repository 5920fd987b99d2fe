// The attention of inference: npu_fused_infer_attention_score, and the prompt and incremental ops
// that it replaces. They differ in the names of their options.
#include <cmath>

#include "npu/attention/inference_source.h"

namespace npu_sim::npu::attention {
namespace {

constexpr int64_t kTreeMask = 9;  // A value of sparse_mode.

at::ScalarType output_dtype(const op::Args& args, const Form& form) {
  const Tensor& query = args.tensor("query");
  const at::ScalarType usual = form.output_scale.defined() ? at::kChar : query.scalar_type();
  const at::ScalarType asked =
      name_among(args, {"out_dtype"}).empty() ? usual : args.dtype("out_dtype").value_or(usual);
  args.require_simulated(query.element_size() > 1, "a quantised query");
  args.require_simulated(asked == usual || form.output_scale.defined(),
                         "out_dtype without quant_scale_out");
  return asked;
}

op::Results inferred_shapes(const op::Args& args) {
  const Form form(args);
  const Tensor& query = args.tensor("query");
  const auto shape = [&](std::string_view layout, c10::SymInt size) {
    return shape_in(layout,
                    {axis_size(query, form.input, 'B', form.heads),
                     axis_size(query, form.input, 'S', form.heads), form.heads, std::move(size)});
  };
  op::Results results{query.new_empty_symint(
      shape(form.output, head_size(form, args.tensor("value"))), output_dtype(args, form))};
  if (args.op.returned.size() > 1) {
    results.emplace_back(form.has_lse
                             ? query.new_empty_symint(shape(form.lse_layout(), 1), at::kFloat)
                             : query.new_empty({0}, at::kFloat));
  }
  return results;
}

// With this option the sequences end that far before the end of their entries. One that would then
// start before its entry is empty.
void pad_on_the_left(const op::Args& args, std::string_view option, std::string_view lengths,
                     int64_t tokens, Sequences& sequences) {
  const std::vector<int64_t> size = listed(args, name_among(args, {option}));
  if (size.empty() || listed(args, lengths).empty()) {
    return;
  }
  for (Span& span : sequences.spans) {
    const int64_t start = tokens - std::max<int64_t>(size[0], 0) - span.length;
    span = start < 0 ? Span{0, 0} : Span{start, span.length};
  }
}

class Masks {
 public:
  // `decodes` is for one query in each entry, when sparse_mode does not apply to a whole mask.
  Masks(const op::Args& args, int64_t batch, bool decodes, Tensor bias)
      : args_(args),
        batch_(batch),
        mode_(integer_among(args, {"sparse_mode"})),
        band_{integer_among(args, {"pre_tokens"}), integer_among(args, {"next_tokens"})},
        zeroes_empty_rows_((integer_among(args, {"inner_precise"}) & kZeroEmptyRows) != 0 ||
                           decodes),
        mask_(args.tensor("atten_mask")),
        bias_(std::move(bias)) {
    args.require_simulated(mode_ != kTreeMask, "sparse_mode=9");
    args.require(decodes || (mode_ >= 0 && mode_ <= kBand), "sparse_mode must be 0 to 4, but got ",
                 mode_);
    if (!mask_.defined()) {
      return;
    }
    args.require(mask_.dim() >= 2 && mask_.dim() <= 4 && mask_.element_size() == 1,
                 "atten_mask must be bool, int8 or uint8 with 2 to 4 dimensions, but is ",
                 mask_.dtype(), " of ", mask_.sizes());
    const bool is_triangle =
        mask_.size(-1) == kCompressedMaskSize && mask_.size(-2) == kCompressedMaskSize;
    mode_ = decodes && (mode_ == kMaskAndWindow || !is_triangle) ? kWholeMask : mode_;
    args.require(mode_ <= kWholeMask || is_triangle, "sparse_mode=", mode_,
                 " takes the 2048 x 2048 upper triangle as atten_mask, but got shape ",
                 mask_.sizes());
    if (mask_.dim() == 2) {
      mask_ = mask_.unsqueeze(decodes && mask_.size(0) == batch ? 1 : 0);
    }
    mask_ = mask_.dim() == 3 ? mask_.unsqueeze(1) : mask_;
  }

  // `corner` is the row and the column of a whole mask at which the sequence starts.
  void apply(Operands& block, Span rows, int64_t i, int64_t queries,
             std::pair<int64_t, int64_t> corner) const {
    const int64_t keys = block.k.size(2);
    const auto part = [&](const Tensor& whole, const char* name) {
      const auto [top, left] = corner;
      args_.require(whole.dim() == 4 && (whole.size(0) == 1 || whole.size(0) >= batch_) &&
                        (whole.size(1) == 1 || whole.size(1) == block.q.size(1)) &&
                        whole.size(2) >= top + queries && whole.size(3) >= left + keys,
                    name, " of shape ", args_.tensor(name).sizes(), " does not cover ", batch_,
                    " sequences of ", top + queries, " queries and ", left + keys, " keys");
      return Span{i, 1}.of(whole, 0).narrow(2, top + rows.start, rows.length).narrow(3, left, keys);
    };
    block.bias = bias_.defined() ? part(bias_, "pse_shift") : bias_;
    if (!mask_.defined()) {
      return;
    }
    const Window window = Window::of_mode(mode_, band_, queries, keys);
    block.zeroes_empty_rows = zeroes_empty_rows_ || window.has_empty_rows(queries, keys);
    block.hidden = window.outside(mask_, rows, keys);
    if (mode_ <= kWholeMask) {
      block.hidden = block.hidden.logical_or(part(mask_, "atten_mask"));
    }
  }

 private:
  const op::Args& args_;
  int64_t batch_;
  int64_t mode_;
  Window band_;
  bool zeroes_empty_rows_;
  Tensor mask_;
  Tensor bias_;
};

// `output` is [1, heads, length, size].
Tensor quantised(const op::Args& args, const Form& form, const Tensor& output) {
  if (!form.output_scale.defined()) {
    return output;
  }
  const auto by_channel = [&](const Tensor& given) {
    args.require(given.numel() == 1 || given.numel() == output.size(1) * output.size(3),
                 "the output's scale and offset must have 1 item or one for each of ",
                 output.size(1) * output.size(3), " channels, but got shape ", given.sizes());
    return given.reshape({given.numel() == 1 ? 1 : output.size(1), 1, -1});
  };
  output.mul_(by_channel(form.output_scale));
  if (const Tensor offset = tensor_among(args, {"quant_offset2", "quant_offset_out"});
      offset.defined()) {
    output.add_(by_channel(offset));
  }
  const Tensor like = output.new_empty({0}, output_dtype(args, form));
  return like.element_size() == 1 ? quant::codec_of(args, like, "out_dtype").encode(output)
                                  : output;
}

op::Results infer(const op::Args& args, std::string_view query_lengths,
                  std::string_view key_lengths, const Tensor& bias) {
  const Form form(args);
  args.ignore({"block_size"});
  args.require_simulated(args.tensor("query").element_size() > 1, "a quantised query");
  const Tensor query = as_bsnd(args, "query", form.input, form.heads);
  const Source key(args, form, "key");
  const Source value(args, form, "value");
  const auto same_tokens = [](const Tensor& a, const Tensor& b) {
    return a.sizes().slice(0, 2) == b.sizes().slice(0, 2);
  };
  args.require(head_size(form, args.tensor("key")) == query.size(3) &&
                   same_tokens(key.tokens(), value.tokens()),
               "query ", args.floats("query").sizes(), ", key ", args.tensor("key").sizes(),
               " and value ", args.tensor("value").sizes(), " do not fit ", form.heads,
               " query heads and ", form.key_heads, " key heads in the ", form.input, " layout");

  const bool has_rope = tensor_among(args, {"query_rope"}).defined();
  args.require(has_rope == tensor_among(args, {"key_rope"}).defined(),
               "query_rope and key_rope must be given together");
  require_dtype_if_given(args, "query", {"query_rope", "key_rope"});
  const Tensor query_rope =
      has_rope ? as_bsnd(args, "query_rope", form.input, form.heads) : Tensor();
  const Tensor key_rope = has_rope ? by_token(args, form, "key_rope") : Tensor();
  args.require(
      !has_rope || (same_tokens(query_rope, query) && same_tokens(key_rope, key.tokens()) &&
                    head_size(form, args.tensor("key_rope")) == query_rope.size(3)),
      "query_rope and key_rope must have the tokens of query and key, and one head size");
  const Tensor sink = tensor_among(args, {"learnable_sink"});
  args.require(!sink.defined() || sink.numel() == form.heads,
               "learnable_sink must have an item for each of ", form.heads, " heads");

  Sequences queries = Sequences::in_layout(args, query_lengths, form.input, query);
  Sequences keys = Sequences::of_keys(args, key_lengths, form.paged ? "PA_BSND" : form.input,
                                      key.tokens(), queries);
  const bool is_padded = !form.paged && !form.packed();
  if (is_padded) {
    pad_on_the_left(args, "query_padding_size", query_lengths, query.size(1), queries);
    pad_on_the_left(args, "kv_padding_size", key_lengths, key.tokens().size(1), keys);
  } else if (form.paged) {
    args.ignore({"query_padding_size", "kv_padding_size"});
  }
  const Masks masks(args, queries.size(), !form.packed() && query.size(1) == 1, bias);

  op::Results results = inferred_shapes(args);
  const Tensor output = as_bsnd(results[0].toTensor().zero_(), form.output, form.heads);
  // The chip marks a row that sees no key with +Inf.
  const Tensor lse =
      form.has_lse ? as_bsnd(results[1].toTensor().fill_(INFINITY), form.lse_layout(), form.heads)
                   : Tensor();
  args.ignore({"quant_offset2", "quant_offset_out"});
  const double scale = args.real(name_among(args, {"scale", "softmax_scale", "scale_value"}));
  for (int64_t i = 0; i < queries.size(); ++i) {
    Operands sequence{.q = queries.by_head(query, i, form.heads),
                      .k = key.of(keys, i),
                      .v = value.of(keys, i),
                      .scale = scale,
                      .sink = sink};
    if (has_rope) {
      sequence.append_rope(queries.by_head(query_rope, i, form.heads),
                           keys.by_head(key_rope, i, form.key_heads));
    }
    const auto [attended, statistics] = attend(sequence, [&](Operands& block, Span rows) {
      masks.apply(block, rows, i, queries.length(i),
                  {is_padded ? queries.spans[i].start : 0, is_padded ? keys.spans[i].start : 0});
    });
    queries.put(output, i, quantised(args, form, attended));
    if (form.has_lse) {
      queries.put(lse, i, statistics.log_sum_exp().masked_fill_(statistics.sum.eq(0), INFINITY));
    }
  }
  return results;
}

op::Results fused(const op::Args& args) {
  return infer(args, name_among(args, {"actual_seq_lengths", "actual_seq_qlen"}),
               name_among(args, {"actual_seq_lengths_kv", "actual_seq_kvlen"}),
               args.tensor("pse_shift"));
}

op::Results incremental(const op::Args& args) {
  const Form form(args);
  const c10::SymInt tokens = axis_size(args.tensor("query"), form.input, 'S', form.heads);
  args.require(!form.packed() && tokens == 1, "query must have one token, but has ", tokens);
  return infer(args, {}, "actual_seq_lengths", {});
}

// For a later call of the out= form.
op::Results allocate(const op::Args& args) {
  args.ignore({"query_rope"});
  return inferred_shapes(args);
}

const op::Kernels kInferenceKernels{
    {"npu::npu_fused_infer_attention_score", delivering<fused>, delivering<inferred_shapes>},
    {"npu::npu_fused_infer_attention_score_v2", delivering<fused>, delivering<inferred_shapes>},
    {"npu::_npu_fused_infer_attention_score_get_max_workspace", workspace, workspace},
    {"npu::_npu_fused_infer_attention_score_v2_get_max_workspace", workspace, workspace},
    {"npu::_npu_fused_infer_attention_score_infer_output", allocate, inferred_shapes},
    {"npu::_npu_fused_infer_attention_score_v2_infer_output", allocate, inferred_shapes},
    {"npu::npu_prompt_flash_attention", fused, inferred_shapes},
    {"npu::npu_incre_flash_attention", incremental, inferred_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::attention
