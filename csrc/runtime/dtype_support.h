// Sets of dtypes, and the ones that a chip family lacks or saturates.
#pragma once

#include <c10/core/ScalarType.h>

#include "chip/chip.h"

namespace npu_sim::runtime {

using DtypeSet = uint64_t;

template <class... Dtypes>
constexpr DtypeSet dtype_set(Dtypes... dtypes) {
  return ((DtypeSet{1} << static_cast<int>(dtypes)) | ...);
}

constexpr bool contains(DtypeSet set, c10::ScalarType dtype) {
  return (set & dtype_set(dtype)) != 0;
}

inline constexpr DtypeSet kFloat8 =
    dtype_set(c10::kFloat8_e5m2, c10::kFloat8_e4m3fn, c10::kFloat8_e5m2fnuz, c10::kFloat8_e4m3fnuz,
              c10::kFloat8_e8m0fnu);

inline constexpr DtypeSet kQuantized =
    dtype_set(c10::kQInt8, c10::kQUInt8, c10::kQInt32, c10::kQUInt4x2, c10::kQUInt2x4);

constexpr DtypeSet lacked_dtypes(const chip::Family& family) {
  return (family.bf16 ? 0 : dtype_set(c10::kBFloat16)) | (family.fp8 ? 0 : kFloat8);
}

// In saturation mode.
constexpr DtypeSet saturated_dtypes(const chip::Family& family) {
  return dtype_set(c10::kHalf, c10::kBFloat16) |
         (family.saturates_fp32 ? dtype_set(c10::kFloat) : 0);
}

}  // namespace npu_sim::runtime
