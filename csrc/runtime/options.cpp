#include "runtime/options.h"

#include <c10/util/env.h>

#include <cstdlib>

namespace npu_sim::runtime {
namespace {

// As torch_npu reads these: a number, and 0 for anything else.
int64_t number_in(const char* variable) {
  return std::strtol(c10::utils::get_env(variable).value_or("").c_str(), nullptr, 10);
}

}  // namespace

Options::Options()
    : compatible(number_in("TORCH_NPU_USE_COMPATIBLE_IMPL") == 1),
      forbids_cpu_fallback(number_in("TORCH_NPU_FALLBACK_CPU_DISABLE") != 0) {}

Options& options() {
  static Options all;
  return all;
}

bool uses_jit(const chip::Family& family) {
  return !family.aclnn_only && options().jit_compile.load().value_or(family.jit_compile_default);
}

bool uses_legacy_kernels(const chip::Family& family) {
  return !family.aclnn_only && !options().compatible;
}

CubeMath cube_math(const chip::Family& family, bool convolution) {
  const Options& chosen = options();
  if (const auto type = chosen.cube_math_type.load(); type && !convolution) {
    return static_cast<CubeMath>(*type);
  }
  const bool hf32 = convolution ? chosen.conv_hf32 : chosen.matmul_hf32;
  if (chosen.fp32_to_fp16.load().value_or(family.hf32_bits == 0)) {
    return hf32 ? CubeMath::kAllowDownPrecision : CubeMath::kFp16;
  }
  return hf32 ? CubeMath::kHf32 : CubeMath::kKeepDtype;
}

}  // namespace npu_sim::runtime
