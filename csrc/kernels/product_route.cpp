#include "kernels/product_route.h"

#include <sys/auxv.h>

#include "kernels/dot_products.h"

namespace npu_sim::kernels {

bool host_multiplies(c10::ScalarType dtype) {
#ifdef __x86_64__
  static const bool multiplies_bf16 = __builtin_cpu_supports("avx512bf16");
#elif defined(HWCAP2_BF16)
  static const bool multiplies_bf16 = (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
  constexpr bool multiplies_bf16 = false;
#endif
  return dtype != at::kHalf && (dtype != at::kBFloat16 || multiplies_bf16);
}

// The CPU's 16-bit dot products read the weights just once. That wins for a few rows against
// weights that are contiguous along the sum, as in decoding.
bool is_too_small_to_widen(const at::Tensor& left, const at::Tensor& right) {
  constexpr int64_t kFewRows = 4;
  constexpr int64_t kTinyProduct = 2048;
  return left.dim() < 2 || right.dim() < 2 || left.numel() * right.size(-1) <= kTinyProduct ||
         (left.size(-2) <= kFewRows && left.stride(-1) == 1 && right.stride(-2) == 1);
}

// Ours reads the weights once too, and shares each among the rows.
bool dot_products_pay(const at::Tensor& left, const at::Tensor& right) {
  constexpr int64_t kLeastWeights = 1 << 14;
  constexpr int64_t kMostRowsToBeatNative = 8;
  constexpr int64_t kMostRowsToBeatWidening = 64;
  return right.numel() >= kLeastWeights && fit_dot_products(left, right) &&
         left.size(0) <= (host_multiplies(left.scalar_type()) ? kMostRowsToBeatNative
                                                              : kMostRowsToBeatWidening);
}

}  // namespace npu_sim::kernels
