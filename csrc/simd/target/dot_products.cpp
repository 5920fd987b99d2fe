// A few rows of activations against a matrix of 16-bit weights, as in decoding. The weights are
// read just once, and widened in registers.
#include "simd/target/entry_points.h"
#include "simd/target/vector.h"

#ifdef __AVX2__

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

constexpr int kLanes = kFullLanes<float>;
constexpr int kWeightRows = kDotColumnUnit;
constexpr int kMostRows = kVectorBytes == 64 ? 4 : 2;  // All the sums must stay in registers.

using Floats = Vector<float, kLanes>;

template <Type kType>
NPU_SIM_INLINE Floats load_widened(const int16_t* from) {
  using Words = Vector<uint32_t, kLanes>;
#ifdef __AVX512BW__
  const auto bits = load<__m256i>(from);
  return kType == Type::kFloat16
             ? as<Floats>(_mm512_maskz_cvtph_ps(0xFFFF, bits))
             : as<Floats>(as<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, bits)) << 16);
#else
  const auto bits = load<__m128i>(from);
  return kType == Type::kFloat16 ? as<Floats>(_mm256_cvtph_ps(bits))
                                 : as<Floats>(as<Words>(_mm256_cvtepu16_epi32(bits)) << 16);
#endif
}

NPU_SIM_INLINE float sum_of_lanes(Floats vector) {
  using Picks = Vector<int32_t, kLanes>;
#pragma GCC unroll 4
  for (int step = kLanes / 2; step > 0; step /= 2) {
    const auto bits = as<Picks>(vector);
    vector += as<Floats>(pick_lanes(bits, bits, lane_numbers<Picks>() ^ step));
  }
  return vector[0];
}

// Rows from `row` on, against the weights' rows from `column` on.
template <Type kType, int kRows = kMostRows>
NPU_SIM_INLINE void multiply_rows(const DotProducts& job, int64_t row, int64_t column) {
  const int16_t* weights = static_cast<const int16_t*>(job.weights) + column * job.weight_stride;
  for (; row + kRows <= job.rows; row += kRows) {
    Floats sums[kRows][kWeightRows] = {};
    for (int64_t at = 0; at < job.length; at += kLanes) {
#pragma GCC unroll 4
      for (int j = 0; j < kWeightRows; ++j) {
        __builtin_prefetch(weights + (j + kWeightRows) * job.weight_stride + at, 0, 2);
        const Floats weight = load_widened<kType>(weights + j * job.weight_stride + at);
#pragma GCC unroll 4
        for (int i = 0; i < kRows; ++i) {
          sums[i][j] += weight * load<Floats>(job.activations + (row + i) * job.length + at);
        }
      }
    }
#pragma GCC unroll 16
    for (int k = 0; k < kRows * kWeightRows; ++k) {
      const int i = k / kWeightRows;
      const int j = k % kWeightRows;
      job.out[(row + i) * job.out_stride + column + j] = sum_of_lanes(sums[i][j]);
    }
  }
  if constexpr (kRows > 1) {
    multiply_rows<kType, kRows / 2>(job, row, column);
  }
}

template <Type kType>
void multiply(const DotProducts job) {
  for (int64_t column = 0; column < job.columns; column += kWeightRows) {
    multiply_rows<kType>(job, 0, column);
  }
}

}  // namespace

void dot_products(const DotProducts& job) {
  static_assert(kDotLengthUnit % kLanes == 0);
  (job.type == Type::kFloat16 ? multiply<Type::kFloat16> : multiply<Type::kBFloat16>)(job);
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET

#endif
