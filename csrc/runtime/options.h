// torch_npu's switches. They hold for the whole process, whichever chip is in force.
#pragma once

#include <atomic>
#include <optional>

#include "chip/chip.h"

namespace npu_sim::runtime {

// With the vendor's numbers.
enum class CubeMath : uint8_t { kKeepDtype, kAllowDownPrecision, kFp16, kHf32, kFp32Add };

// An empty optional leaves the choice to the chip.
struct Options {
  Options();

  std::atomic<std::optional<bool>> jit_compile;
  std::atomic<std::optional<bool>> fp32_to_fp16;
  std::atomic<std::optional<uint8_t>> cube_math_type;
  std::atomic<bool> conv_hf32 = true;
  std::atomic<bool> matmul_hf32 = false;
  std::atomic<bool> compatible;
  const bool forbids_cpu_fallback;
};

// The first call reads the environment.
Options& options();

bool uses_jit(const chip::Family& family);

// Whether GELU and pooling indices are those that the chips before the 950 have by default.
bool uses_legacy_kernels(const chip::Family& family);

CubeMath cube_math(const chip::Family& family, bool convolution);

}  // namespace npu_sim::runtime
