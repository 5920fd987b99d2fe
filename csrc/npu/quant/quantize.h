// The steps that quantising ops share. Values and scales are in fp32.
//
//   kInt8.encode(x)           rounds to even and saturates
//   quantized_rows(x, kInt8)  does so after dividing each row by a scale of its own
#pragma once

#include <ATen/ops/constant_pad_nd.h>

#include "npu/quant/codec.h"

namespace npu_sim::npu::quant {

struct Quantized {
  Tensor values;
  Tensor scale;

  [[nodiscard]] op::Results results() const { return {values, scale}; }
  [[nodiscard]] op::Results results(const Quantized& next) const {
    return {values, scale, next.values, next.scale};
  }
};

// Each row's largest magnitude becomes the codec's. A row of zeros has the scale 0.
inline Quantized quantized_rows(const Tensor& x, const Codec& codec = kInt8,
                                Rounding rounding = Rounding::kRint) {
  TORCH_CHECK(x.dim() > 0 && x.size(-1) > 0, "Rows must not be empty to be quantised, but got ",
              x.sizes());
  const Tensor scale = x.abs().amax(-1).div_(codec.most);
  return {codec.encode(x.div(scale.unsqueeze(-1)), rounding), scale};
}

// What that returns for values of this shape, but empty.
inline Quantized empty_rows(const Tensor& like, Shape shape, const Codec& codec = kInt8) {
  TORCH_CHECK(!shape.empty(), "A tensor needs a dimension to be quantised by rows");
  const Tensor values = codec.empty(like, shape);
  shape.pop_back();
  return {values, like.new_empty_symint(shape, at::kFloat)};
}

// `x` scaled and shifted. The offset may be undefined.
inline Tensor affine(const Tensor& x, const Tensor& scale, const Tensor& offset, bool divides) {
  const Tensor scaled = divides ? x.div(scale) : x.mul(scale);
  return offset.defined() ? scaled.add_(offset) : scaled;
}

// An argument with one element, or one for each place along `axis` of `x`, shaped to broadcast.
// Undefined for None.
Tensor along(const op::Args& args, std::string_view name, const Tensor& x, int64_t axis = -1);

// How a list gives the sizes of consecutive groups, in the order of group_list_type.
enum class Listing : uint8_t { kEnds, kCounts };
Listing listing_of(const op::Args& args, std::string_view name, Listing unset = Listing::kEnds);

// The groups take up at most `available` places.
std::vector<int64_t> group_sizes(const op::Args& args, std::string_view name,
                                 const c10::IValue& list, Listing listing, int64_t available);

// From a list of ends, whose last must be `rows`.
std::vector<int64_t> covering_groups(const op::Args& args, std::string_view name, int64_t rows);

// An argument with one value or one row for each group, shaped to broadcast over the rows of `x`.
// Rows past the groups get zeros. Undefined for None.
Tensor by_group(const op::Args& args, std::string_view name, const Tensor& x,
                at::IntArrayRef sizes);

inline int64_t rows_of(const Tensor& x) {
  return c10::multiply_integers(x.sizes().slice(0, std::max<int64_t>(x.dim() - 1, 0)));
}

template <class Size>
Size blocks_in(const Size& length, int64_t block) {
  return (length + (block - 1)) / block;
}

// With zeros after it along `axis`, up to `length`.
inline Tensor padded(const Tensor& x, int64_t axis, int64_t length) {
  std::vector<int64_t> padding(2 * (x.dim() - at::maybe_wrap_dim(axis, x.dim())));
  padding.back() = length - x.size(axis);
  return padding.back() == 0 ? x : at::constant_pad_nd(x, padding);
}

// The largest of each block of magnitudes along `axis`. The last block may be short.
inline Tensor block_peaks(const Tensor& magnitudes, int64_t axis, int64_t block) {
  axis = at::maybe_wrap_dim(axis, magnitudes.dim());
  block = std::clamp<int64_t>(magnitudes.size(axis), 1, block);
  const int64_t count = blocks_in(magnitudes.size(axis), block);
  return padded(magnitudes, axis, count * block).unflatten(axis, {count, block}).amax(axis + 1);
}

// Each block's value for all of its places, of which there are `length` in all.
inline Tensor spread(const Tensor& blocks, int64_t axis, int64_t block, int64_t length) {
  return blocks.repeat_interleave(std::clamp<int64_t>(length, 1, block), axis)
      .narrow(axis, 0, length);
}

// Where a group that starts at `start` has its first block, if groups share no block.
inline int64_t first_block(int64_t group, int64_t start, int64_t block) {
  return start / block + group;
}

// Runs `scaled` on each group along `axis`, and puts its scales in their place in `scale`.
template <class Function>
Tensor scaled_by_group(const Tensor& x, int64_t axis, at::IntArrayRef sizes, int64_t block,
                       const Tensor& scale, const Function& scaled) {
  const Tensor values = x.new_zeros(x.sizes());
  scale.zero_();
  int64_t start = 0;
  for (int64_t group = 0; group < std::ssize(sizes); start += sizes[group++]) {
    const Quantized own = scaled(x.narrow(axis, start, sizes[group]));
    values.narrow(axis, start, sizes[group]).copy_(own.values);
    scale.narrow(axis, first_block(group, start, block), own.scale.size(axis)).copy_(own.scale);
  }
  return values;
}

}  // namespace npu_sim::npu::quant
