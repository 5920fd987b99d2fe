// Element-wise kernels over host tensors of any strides.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/loop_nest.h"
#include "simd/simd.h"

namespace npu_sim::kernels {

void select(const LoopNest& nest, c10::ScalarType dtype, simd::Selection selection, bool saturate);

// The input is fp16, bf16, fp32 or fp64.
void classify(const LoopNest& nest, c10::ScalarType dtype, simd::FloatClass wanted);
at::Tensor classify(const at::Tensor& tensor, simd::FloatClass wanted);

// The largest magnitude in a float tensor, or infinity if it holds Inf or NaN.
double peak_magnitude(const at::Tensor& tensor);

void saturate(const at::Tensor& tensor);

// Multiplies in place. Returns whether every element was finite before.
bool unscale(const at::Tensor& tensor, float factor);

// A copy of an fp32 tensor with so many bits of mantissa, and whether all of it is finite.
std::pair<at::Tensor, bool> rounded(const at::Tensor& tensor, int bits);

// A copy with the strides of a new tensor.
at::Tensor row_major_copy(const at::Tensor& tensor);

}  // namespace npu_sim::kernels
