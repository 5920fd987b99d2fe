// This target's members of the Kernels table, which documents them.
#pragma once

#include "simd/simd.h"

namespace npu_sim::simd::NPU_SIM_TARGET {

bool select(Type type, Selection selection, void* out, const Operand* operands, int64_t count,
            bool watch);
void classify(Type type, FloatClass wanted, bool* out, const void* in, int64_t count);
void reduce_rows(const Reduction& job);
void reduce_columns(const Reduction& job);
void copy(int64_t element_bytes, void* out, int64_t out_stride, const void* in, int64_t in_stride,
          int64_t count);
double peak_magnitude(Type type, const void* data, int64_t count);
void saturate(Type type, void* data, int64_t count);
bool unscale(Type type, void* data, int64_t count, float factor);

extern const Kernels kKernels;

}  // namespace npu_sim::simd::NPU_SIM_TARGET
