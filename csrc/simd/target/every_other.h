// Stands in for a pointer, so that a loop over contiguous elements also serves a step of two.
#pragma once

#include "simd/target/vector.h"

namespace npu_sim::simd::NPU_SIM_TARGET {

template <class Lane>
struct EveryOther {
  const Lane* first;

  NPU_SIM_INLINE EveryOther operator+(int64_t count) const { return {first + 2 * count}; }
  NPU_SIM_INLINE const Lane& operator[](int64_t index) const { return first[2 * index]; }
};

// Reads nothing past the last element that it returns.
template <class V>
NPU_SIM_INLINE V load(EveryOther<LaneOf<V>> from) {
  constexpr int kLanes = kLanesOf<V>;
  if constexpr (kLanes == 1) {
    return load<V>(from.first);
  } else {
    const V picks = lane_numbers<V>() * 2 + lane_numbers<V>() / (kLanes / 2);
    constexpr int64_t kAhead = 2048 / sizeof(LaneOf<V>);
    __builtin_prefetch(from.first + kAhead);
    __builtin_prefetch(from.first + kAhead + kLanes);
    return pick_lanes(load<V>(from.first), load<V>(from.first + kLanes - 1), picks);
  }
}

template <class V>
NPU_SIM_INLINE V load_once(EveryOther<LaneOf<V>> from) {
  return load<V>(from);
}

// No start would align both of its loads.
template <class V>
NPU_SIM_INLINE int64_t to_next_vector(EveryOther<LaneOf<V>> /*from*/) {
  return kLanesOf<V>;
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
