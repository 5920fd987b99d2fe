// Connects tensors to the SIMD loops: the instruction set and the element type.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

#include "simd/simd.h"

namespace npu_sim::kernels {

// The loops for ATen's CPU capability, which ATEN_CPU_CAPABILITY can lower.
const simd::Kernels& loops();

inline std::optional<simd::Type> simd_type(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kBool:
    case c10::kByte:
      return simd::Type::kUInt8;
    case c10::kChar:
      return simd::Type::kInt8;
    case c10::kShort:
      return simd::Type::kInt16;
    case c10::kInt:
      return simd::Type::kInt32;
    case c10::kLong:
      return simd::Type::kInt64;
    case c10::kHalf:
      return simd::Type::kFloat16;
    case c10::kBFloat16:
      return simd::Type::kBFloat16;
    case c10::kFloat:
      return simd::Type::kFloat32;
    case c10::kDouble:
      return simd::Type::kFloat64;
    default:
      return std::nullopt;
  }
}

inline bool has_loops(c10::ScalarType dtype) { return simd_type(dtype).has_value(); }

inline bool has_float_loops(c10::ScalarType dtype) {
  return has_loops(dtype) && c10::isFloatingType(dtype);
}

// Throws for a dtype that has no loops.
simd::Type checked_simd_type(c10::ScalarType dtype);

}  // namespace npu_sim::kernels
