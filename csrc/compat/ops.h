#pragma once

#include <string_view>

#include "compat/version.h"

namespace npu_sim::compat {

// Whether this torch is too old to have an op that we have a kernel for.
inline bool lacks_op([[maybe_unused]] std::string_view name) {
  return NPU_SIM_TORCH_BEFORE(2, 8) && name.ends_with("mm.dtype");
}

// Whether the CPU's flash attention takes fewer key heads than query heads.
inline constexpr bool kCpuFlashTakesGroups = !NPU_SIM_TORCH_BEFORE(2, 9);

}  // namespace npu_sim::compat
