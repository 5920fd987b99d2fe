// This target's members of the Kernels table, which documents them.
#pragma once

#include "simd/simd.h"

namespace npu_sim::simd::NPU_SIM_TARGET {

void select(Type type, Selection selection, const Block& block, bool saturate);
void classify(Type type, FloatClass wanted, const Block& block);
void reduce_rows(const Reduction& job);
void reduce_columns(const Reduction& job);
bool reduce_by_early_nans(const Reduction& whole);
void dot_products(const DotProducts& job);
void copy(int64_t element_bytes, void* out, Strides out_strides, const void* in, Strides in_strides,
          int64_t rows, int64_t columns);
double peak_magnitude(Type type, const void* data, int64_t count);
void saturate(Type type, void* data, int64_t count);
bool unscale(Type type, void* data, int64_t count, float factor);
bool round(float* out, const float* in, int64_t count, int bits);
void random_words(uint64_t key, void* out, int64_t count);

extern const Kernels kKernels;

}  // namespace npu_sim::simd::NPU_SIM_TARGET
