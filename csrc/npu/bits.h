// Flags stored eight to a byte, the first in the lowest bit.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

namespace npu_sim::npu {

inline constexpr int64_t kBits = 8;

inline c10::SymInt bytes_for(const c10::SymInt& flags) { return (flags + kBits - 1) / kBits; }

// `padding` fills the last byte.
inline at::Tensor packed_bits(const at::Tensor& flags, bool padding) {
  const int64_t bytes = bytes_for(flags.numel()).expect_int();
  return at::constant_pad_nd(flags.to(at::kByte), {0, bytes * kBits - flags.numel()}, padding)
      .reshape({bytes, kBits})
      .bitwise_left_shift(at::arange(kBits, at::kByte))
      .sum(1, /*keepdim=*/false, at::kByte);
}

inline at::Tensor unpacked_bits(const at::Tensor& bytes) {
  return bytes.unsqueeze(1)
      .bitwise_right_shift(at::arange(kBits, at::kByte))
      .bitwise_and_(1)
      .flatten();
}

}  // namespace npu_sim::npu
