// Element-wise kernels over host tensors of any strides.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/loop_nest.h"
#include "simd/simd.h"

namespace npu_sim::kernels {

void select(const LoopNest& nest, c10::ScalarType dtype, simd::Selection selection, bool saturate);

// An unwritten bool tensor, laid out as the result of a comparison with `tensor` is.
at::Tensor new_answers(const at::Tensor& tensor);

// The input is fp16, bf16, fp32 or fp64.
void classify(const LoopNest& nest, c10::ScalarType dtype, simd::FloatClass wanted);
at::Tensor classify(const at::Tensor& tensor, simd::FloatClass wanted);

// The largest magnitude in a float tensor, or infinity if it holds Inf or NaN.
double peak_magnitude(const at::Tensor& tensor);

void saturate(const at::Tensor& tensor);

// Multiplies in place. Returns whether every element was finite before.
bool unscale(const at::Tensor& tensor, float factor);

}  // namespace npu_sim::kernels
