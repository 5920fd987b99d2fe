// Where the attention of inference finds its keys and values: in which layout, and how quantised.
#pragma once

#include <ATen/ops/cat.h>

#include "npu/attention/sequences.h"
#include "npu/quant/codec.h"

namespace npu_sim::npu::attention {

inline constexpr int64_t kInt4PerWord = 8;

// The values of an antiquant mode.
inline constexpr int64_t kPerChannel = 0;
inline constexpr int64_t kPerToken = 1;
inline constexpr int64_t kPerHead = 2;
inline constexpr int64_t kPerTokenAndHead = 3;
inline constexpr int64_t kPagedPerToken = 4;
inline constexpr int64_t kPagedPerTokenAndHead = 5;

// What decides the shapes of the results.
struct Form {
  explicit Form(const op::Args& args)
      : heads(integer_among(args, {"num_heads", "num_query_heads"})),
        key_heads(args.integer("num_key_value_heads")),
        paged(tensor_among(args, {"block_table"}).defined()),
        has_lse(integer_among(args, {"softmax_lse_flag", "return_softmax_lse"}) != 0),
        output_scale(tensor_among(args, {"quant_scale2", "quant_scale_out"})) {
    const std::string both =
        choice(args, "input_layout",
               {"BSH", "BSND", "BNSD", "TND", "NTD", "NSD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD",
                "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"});
    input = both.substr(0, both.find('_'));
    output = both.substr(both.find('_') + 1);
    key_heads = key_heads == 0 ? heads : key_heads;
    args.require(heads > 0 && key_heads > 0 && heads % key_heads == 0, "the ", heads,
                 " query heads must be a positive multiple of the ", key_heads, " key heads");
    const int64_t dims = args.tensor("value").dim();
    args.require(args.tensor("query").dim() == std::ssize(input) &&
                     (paged ? dims >= 3 && dims <= 5 : dims == std::ssize(input)),
                 "the ", input, " layout needs ", input.size(),
                 "-D query, key and value, or caches of 3 to 5 dimensions");
  }

  [[nodiscard]] bool packed() const { return input.find('T') != std::string::npos; }
  [[nodiscard]] std::string_view lse_layout() const { return packed() ? "TND" : "BNSD"; }

  std::string input;
  std::string output;
  int64_t heads;
  int64_t key_heads;
  bool paged;
  bool has_lse;
  Tensor output_scale;
};

inline c10::SymInt head_size(const Form& form, const Tensor& tensor) {
  c10::SymInt size = tensor.sym_size(-1);
  if (form.paged ? tensor.dim() == 3 : form.input == "BSH") {
    size = size / form.key_heads;
  } else if (tensor.dim() == 5) {
    size = size * tensor.sym_size(2);
  }
  return tensor.scalar_type() == at::kInt ? size * kInt4PerWord : size;
}

// A tensor with a row for each key, in the form that Sequences takes.
inline Tensor by_token(const op::Args& args, const Form& form, std::string_view name) {
  if (!form.paged) {
    return as_bsnd(args, name, form.input, form.key_heads);
  }
  const Tensor& cache = args.tensor(name);
  args.require(cache.dim() == 3
                   ? cache.size(2) % form.key_heads == 0
                   : cache.dim() > 3 && cache.dim() < 6 && cache.size(1) == form.key_heads,
               name,
               " must be [blocks, block_size, N * D], [blocks, N, block_size, D] or [blocks, "
               "N, D / width, block_size, width] with N=",
               form.key_heads, ", but has shape ", cache.sizes());
  Tensor pages = cache.movedim(-2, 1);
  const int64_t block_size = args.integer("block_size");
  args.require(block_size == pages.size(1), "block_size is ", block_size, ", but the blocks of ",
               name, " hold ", pages.size(1), " tokens");
  return pages;
}

// The keys or the values, which may be quantised and may follow a prefix that all sequences share.
class Source {
 public:
  Source(const op::Args& args, const Form& form, const std::string& name)
      : args_(args),
        heads_(form.key_heads),
        name_(name),
        tokens_(by_token(args, form, name)),
        scale_(tensor_among(args, {name + "_antiquant_scale", "dequant_scale_" + name})),
        offset_(tensor_among(args, {name + "_antiquant_offset", "dequant_offset_" + name})),
        mode_(integer_among(args, {name + "_antiquant_mode", name + "_quant_mode"})) {
    const Tensor both_scales = half_of("antiquant_scale");
    const Tensor both_offsets = half_of("antiquant_offset");
    const int64_t mode_of_both = integer_among(args, {"antiquant_mode"});
    if (!scale_.defined()) {
      std::tie(scale_, offset_, mode_) = std::tie(both_scales, both_offsets, mode_of_both);
    }
    args.require_simulated(mode_ >= kPerChannel && mode_ <= kPagedPerTokenAndHead,
                           c10::str("the antiquant mode ", mode_));
    const bool quantised = tokens_.element_size() == 1 || tokens_.scalar_type() == at::kInt;
    args.require(quantised == scale_.defined(), name, " is ", tokens_.dtype(), ", so it ",
                 quantised ? "needs an" : "takes no", " antiquant scale");
    args.require(mode_ < kPagedPerToken || form.paged, "the antiquant mode ", mode_,
                 " needs block_table");
    if (!quantised) {
      require_dtype_if_given(args, "query", {name});
    }
    if (const std::string prefix = name + "_shared_prefix";
        tensor_among(args, {prefix}).defined()) {
      args.require_simulated(!form.paged && !form.packed() && mode_ == kPerChannel,
                             "a shared prefix with paging, TND or scales by token");
      require_dtype_if_given(args, name.c_str(), {prefix});
      const Tensor whole = by_token(args, form, prefix);
      args.require(whole.size(0) == 1 && whole.size(3) == tokens_.size(3), prefix,
                   " must be one sequence with the head size of ", name);
      prefix_ = Sequences::in_layout(args, "actual_shared_prefix_len", form.input, whole)
                    .by_head(whole, 0, heads_);
    }
  }

  [[nodiscard]] const Tensor& tokens() const { return tokens_; }

  [[nodiscard]] Tensor of(const Sequences& keys, int64_t i) const {
    Tensor own = keys.by_head(tokens_, i, heads_);
    own = prefix_.defined() ? at::cat({prefix_, own}, 2) : own;
    if (!scale_.defined()) {
      return own;
    }
    own = (own.scalar_type() == at::kInt ? quant::kInt4.decode(own) : own).to(at::kFloat);
    if (offset_.defined()) {
      own.add_(spread(offset_, keys, i, own.size(3)));
    }
    return own.mul_(spread(scale_, keys, i, own.size(3)));
  }

 private:
  // The key's part or the value's, of an option that stacks them.
  [[nodiscard]] Tensor half_of(std::string_view option) const {
    const Tensor both = tensor_among(args_, {option});
    args_.require(!both.defined() || (both.dim() > 0 && both.size(0) == 2), option,
                  " must have a first dimension of 2");
    return both.defined() ? both[name_ == "key" ? 0 : 1] : both;
  }

  // Scales or offsets, to broadcast to one sequence.
  [[nodiscard]] Tensor spread(const Tensor& given, const Sequences& keys, int64_t i,
                              int64_t size) const {
    const auto require = [&](bool holds) {
      args_.require(holds, "an antiquant scale or offset of shape ", given.sizes(),
                    " does not fit ", name_, " in mode ", mode_);
    };
    if (mode_ == kPerChannel || mode_ == kPerHead) {
      require(given.numel() == 1 || given.numel() == heads_ * (mode_ == kPerHead ? 1 : size));
      return given.reshape({given.numel() == 1 ? 1 : heads_, 1, -1});
    }
    const int64_t heads = mode_ == kPerToken || mode_ == kPagedPerToken ? 1 : heads_;
    const bool paged = mode_ > kPerTokenAndHead;
    const int64_t entries = paged ? tokens_.size(0) : keys.size();
    require(given.numel() > 0 && given.numel() % (entries * heads) == 0);
    const Tensor by_entry = given.reshape({entries, heads, -1});
    if (paged) {
      require(by_entry.size(2) == tokens_.size(1));
      return keys.by_head(by_entry.mT(), i, heads);
    }
    const auto [start, length] = keys.spans[i];
    require(start + length <= by_entry.size(2));
    return by_entry[i].narrow(1, start, length).unsqueeze(-1);
  }

  const op::Args& args_;
  int64_t heads_;
  std::string name_;
  Tensor tokens_;
  Tensor prefix_;
  Tensor scale_;
  Tensor offset_;
  int64_t mode_;
};

}  // namespace npu_sim::npu::attention
