// MX formats: blocks of fp8 or fp4 values that share a power of two. The scales are e8m0 bytes,
// and those of each two neighbouring blocks lie side by side, in a last axis of their own.
#pragma once

#include "npu/quant/quantize.h"

namespace npu_sim::npu::quant {

inline constexpr int64_t kMxBlock = 32;
inline constexpr int64_t kMxPair = 2 * kMxBlock;

// In the dual-level format, this many values also share an fp32 scale.
inline constexpr int64_t kCoarseBlock = 512;

struct Mx {
  // From the arguments dst_type, round_mode, scale_alg and dst_type_max.
  static Mx of(const op::Args& args);

  [[nodiscard]] Quantized quantized(const Tensor& x, int64_t axis = -1) const;

  // Along the first of two axes, where each group of rows starts a pair of blocks.
  [[nodiscard]] Quantized quantized(const Tensor& x, at::IntArrayRef group_sizes) const;

  // What these return, but empty.
  [[nodiscard]] Quantized empty(const Tensor& like, const Shape& shape, int64_t axis = -1) const;
  [[nodiscard]] Quantized empty_grouped(const Tensor& like, const Shape& shape,
                                        const c10::SymInt& groups) const;

  // The scale for blocks with these largest magnitudes.
  [[nodiscard]] Tensor exponents(const Tensor& peaks) const;

  Codec codec;
  Rounding rounding = Rounding::kRint;
  int64_t block = kMxBlock;

  // If not 0, scales round up, so that no value exceeds this. Otherwise the largest may saturate.
  double ceiling = 0;
  double least_peak = 0;
};

// Paired scales as one fp32 for each block, in the place of `axis`, which must not be negative.
inline Tensor unpaired(const Tensor& scale, int64_t axis) {
  return kE8M0.decode(scale).movedim(-1, axis + 1).flatten(axis, axis + 1);
}

}  // namespace npu_sim::npu::quant
