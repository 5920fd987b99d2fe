#include "simd/simd.h"

namespace npu_sim::simd {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

const Kernels& kernels_for([[maybe_unused]] std::string_view capability) {
#ifdef __x86_64__
#ifndef NPU_SIM_NO_AVX512
  if (capability == "AVX512") {
    return avx512::kKernels;
  }
#endif
  if (capability == "AVX2") {
    return avx2::kKernels;
  }
#endif
  return baseline::kKernels;
}

}  // namespace npu_sim::simd
