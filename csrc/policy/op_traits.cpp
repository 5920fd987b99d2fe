#include "policy/op_traits.h"

#include <algorithm>
#include <initializer_list>

#include "policy/dtype_names.h"

namespace npu_sim::policy {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// The ops that only move values, by base name. Every other op computes. Views and same-dtype copies
// never reach the rules at all.
bool only_moves(std::string_view base) {
  // clang-format off
  return is_among(base, {
      // Filling
      "fill", "zero", "eye", "masked_fill", "index_fill", "where", "tril", "triu",
      // Joining and padding
      "cat", "stack", "_stack", "_chunk_cat", "block_diag", "diag_embed", "repeat",
      "repeat_interleave", "constant_pad_nd", "reflection_pad1d", "reflection_pad2d",
      "reflection_pad3d", "replication_pad1d", "replication_pad2d", "replication_pad3d",
      // Indexing
      "index", "_unsafe_index", "_unsafe_masked_index", "index_select", "gather", "take",
      "masked_select", "embedding", "narrow_copy", "index_put", "_index_put_impl",
      "_unsafe_index_put", "index_copy", "put", "scatter", "masked_scatter", "select_scatter",
      "slice_scatter", "diagonal_scatter", "as_strided_scatter", "max_unpool2d", "max_unpool3d",
      "select_backward", "slice_backward", "diagonal_backward", "masked_scatter_backward",
      // Reordering
      "flip", "roll", "rot90", "fft_fftshift", "fft_ifftshift", "im2col", "pixel_shuffle",
      "pixel_unshuffle", "channel_shuffle", "native_channel_shuffle", "complex",
      "conj_physical", "_conj_physical",
      // Testing the stored bits
      "isnan", "isinf", "isfinite", "isposinf", "isneginf",
      // Sorting
      "sort", "topk", "_unique", "_unique2", "unique_dim", "unique_consecutive",
      "unique_dim_consecutive",
      // torch_npu's own
      "npu::npu_moe_token_permute",
  });
  // clang-format on
}

std::string base_of(std::string_view name) {
  name = name.substr(0, name.find('.'));
  if (name.ends_with('_') && !name.ends_with("__")) {
    name.remove_suffix(1);
  }
  return std::string(name);
}

}  // namespace

OpTraits::OpTraits(const std::string& overloaded_name, bool is_pointwise)
    : name(overloaded_name.starts_with("aten::") ? overloaded_name.substr(6) : overloaded_name),
      base(base_of(name)),
      pointwise(is_pointwise),
      moves(only_moves(base) && name.find("reduce") == std::string::npos),  // As in scatter.reduce.
      selects(
          is_among(base, {"minimum", "maximum", "fmin", "fmax", "clamp", "clamp_min", "clamp_max",
                          "min", "max", "amin", "amax", "aminmax", "argmin", "argmax"})),
      saves_for_backward(is_among(base, {"_ctc_loss", "_scaled_dot_product_flash_attention_for_cpu",
                                         "log_sigmoid_forward"})),
      dtypes(chip::find_op_dtypes(name)) {
  if (dtypes == nullptr) {
    return;
  }
  for (const auto lists : {chip::DtypeLists::kA2A3, chip::DtypeLists::kA950}) {
    const auto accepted = dtypes->accepted(lists);
    for (const DtypeName& each : kDtypeNames) {
      if (!each.in_table.empty() && std::ranges::find(accepted, each.in_table) == accepted.end()) {
        unlisted_[static_cast<size_t>(lists)] |= runtime::dtype_set(each.dtype);
      }
    }
  }
}

bool is_selector(std::string_view argument) {
  return is_among(argument, {"index", "indices", "mask", "condition", "repeats", "sorter"});
}

}  // namespace npu_sim::policy
