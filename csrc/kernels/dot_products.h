// Matrix products of a few rows with 16-bit weights, summed in fp32.
#pragma once

#include <ATen/core/Tensor.h>

namespace npu_sim::kernels {

// Whether the kernel takes these operands on this host.
bool fit_dot_products(const at::Tensor& left, const at::Tensor& right);

// left @ right, in fp32.
at::Tensor dot_products(const at::Tensor& left, const at::Tensor& right);

}  // namespace npu_sim::kernels
