// Min and max reductions over any dims of a host tensor of any strides.
#pragma once

#include <ATen/core/TensorBase.h>

#include <bitset>

#include "simd/simd.h"

namespace npu_sim::kernels {

using DimSet = std::bitset<64>;

inline constexpr DimSet kAllDims{~0ULL};

// The outputs are contiguous, in the order of the kept dims. `second` is unused for kValue.
// `first` may be null for kIndexed, if only the indices are wanted.
// An index counts the reduced dims in row-major order. The input is not empty.
void reduce(const at::TensorBase& input, DimSet dims, simd::Fold fold, simd::Extreme extreme,
            void* first, void* second, bool saturate);

struct Range {
  double low;
  double high;
};

// Both ends are NaN if any element is. The input is not empty.
Range value_range(const at::TensorBase& input);

}  // namespace npu_sim::kernels
