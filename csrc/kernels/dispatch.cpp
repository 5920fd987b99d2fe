#include "kernels/dispatch.h"

#include <ATen/Version.h>

namespace npu_sim::kernels {

const simd::Kernels& loops() {
  static const simd::Kernels& chosen = simd::kernels_for(at::get_cpu_capability());
  return chosen;
}

simd::Type checked_simd_type(c10::ScalarType dtype) {
  const auto type = simd_type(dtype);
  TORCH_CHECK_NOT_IMPLEMENTED(type.has_value(), "The npu kernels do not support ", dtype);
  return type.value_or(simd::Type{});
}

}  // namespace npu_sim::kernels
