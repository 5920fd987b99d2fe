// The fastest way to a product of 16-bit floats on this host. All of them accumulate in fp32.
#pragma once

#include <ATen/core/Tensor.h>

namespace npu_sim::kernels {

// If not, the fp32 kernel on widened operands is many times faster than the CPU's own.
bool host_multiplies(c10::ScalarType dtype);

// Whether the CPU's own kernel is the faster even so.
bool is_too_small_to_widen(const at::Tensor& left, const at::Tensor& right);

// Whether dot_products() is faster than either.
bool dot_products_pay(const at::Tensor& left, const at::Tensor& right);

}  // namespace npu_sim::kernels
