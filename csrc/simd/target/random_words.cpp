// Every random op seeds an engine with 2.5 KB of these, which one at a time outlasts a tiny op.
#include "simd/split_mix.h"
#include "simd/target/entry_points.h"
#include "simd/target/vector.h"

namespace npu_sim::simd::NPU_SIM_TARGET {

void random_words(uint64_t key, void* out, int64_t count) {
  constexpr uint64_t kStep = 2 * 0x9E3779B97F4A7C15;
  for (int64_t i = 0; i < count; ++i, key += kStep) {
    store(static_cast<char*>(out) + i * sizeof(key), split_mix(key));
  }
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
