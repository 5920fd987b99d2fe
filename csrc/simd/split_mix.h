#pragma once

#include <cstdint>

namespace npu_sim::simd {

// The output function of SplitMix64. Always inlined, so that no instruction set lends it to
// another.
[[gnu::always_inline]] inline uint64_t split_mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

}  // namespace npu_sim::simd
