// Moves between a 16-bit float dtype and the fp32 that the chip accumulates in.
#pragma once

#include <ATen/core/Tensor.h>

namespace npu_sim::ops {

// Undefined tensors and other dtypes pass through.
inline at::Tensor widened(const at::Tensor& tensor) {
  const bool narrow = tensor.defined() && c10::isReducedFloatingType(tensor.scalar_type());
  return narrow ? tensor.to(at::kFloat) : tensor;
}

inline at::Tensor tensor_or_undefined(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

inline at::Tensor widened_argument(const c10::IValue& value) {
  return widened(tensor_or_undefined(value));
}

}  // namespace npu_sim::ops
