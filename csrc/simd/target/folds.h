// The running state of a reduction, one vector wide. Row and column loops share these.
//
// A fold starts from one vector and merges with the folds of later ones.
#pragma once

#include "simd/target/order.h"

namespace npu_sim::simd::NPU_SIM_TARGET {

// Both extremes of integers. `order` is the upward one.
template <class O, class V>
struct RangeFold {
  V high;
  V low;

  NPU_SIM_INLINE static RangeFold start(O order, V bits, V /*position*/ = V()) {
    return {order.as_signed(bits), order.as_signed(bits)};
  }
  NPU_SIM_INLINE void merge(const RangeFold& other) {
    high = larger(high, other.high);
    low = smaller(low, other.low);
  }
  [[nodiscard]] NPU_SIM_INLINE V extreme(O order, Extreme which) const {
    return order.as_signed(which == Extreme::kMax ? high : low);
  }
  NPU_SIM_INLINE static RangeFold pick(const RangeFold& a, const RangeFold& b, V picks) {
    return {pick_lanes(a.high, b.high, picks), pick_lanes(a.low, b.low, picks)};
  }
};

// Floats need no ordering here. Among the raw bits, the signed maximum and the two unsigned
// extremes always include the largest value, the smallest, and a NaN if there is one.
template <class O, class V>
  requires O::kFloat
struct RangeFold<O, V> {
  using Bits = UnsignedOf<V>;
  V signed_max;
  Bits unsigned_max;
  Bits unsigned_min;

  NPU_SIM_INLINE static RangeFold start(O /*order*/, V bits, V /*position*/ = V()) {
    return {bits, as<Bits>(bits), as<Bits>(bits)};
  }
  NPU_SIM_INLINE void merge(const RangeFold& other) {
    signed_max = larger(signed_max, other.signed_max);
    unsigned_max = larger(unsigned_max, other.unsigned_max);
    unsigned_min = smaller(unsigned_min, other.unsigned_min);
  }
  [[nodiscard]] NPU_SIM_INLINE V extreme(O order, Extreme which) const {
    const V most_negative = as<V>(unsigned_max);
    const V nearest_zero = as<V>(unsigned_min);
    if (which == Extreme::kMax) {
      const V largest = signed_max < 0 ? nearest_zero : signed_max;
      return order.is_nan(most_negative) ? most_negative : largest;
    }
    const V smallest = most_negative < 0 ? most_negative : nearest_zero;
    return signed_max > order.infinity ? signed_max : smallest;
  }
  NPU_SIM_INLINE static RangeFold pick(const RangeFold& a, const RangeFold& b, V picks) {
    return {pick_lanes(a.signed_max, b.signed_max, picks),
            pick_lanes(a.unsigned_max, b.unsigned_max, as<Bits>(picks)),
            pick_lanes(a.unsigned_min, b.unsigned_min, as<Bits>(picks))};
  }
};

// One extreme and the position of its first occurrence. `order` points toward the extreme.
template <class O, class V>
struct IndexedFold {
  V best;
  V rank;
  V index;

  NPU_SIM_INLINE static IndexedFold start(O order, V bits, V position) {
    return {bits, order.rank(bits), position};
  }
  NPU_SIM_INLINE void merge(const IndexedFold& later) {
    const auto wins = later.rank > rank;
    best = wins ? later.best : best;
    index = wins ? later.index : index;
    rank = larger(rank, later.rank);
  }
  [[nodiscard]] NPU_SIM_INLINE V extreme(O /*order*/, Extreme /*which*/) const { return best; }
};

// What goes to a job's first output. Its second holds the maximum, or the indices.
NPU_SIM_INLINE Extreme first_extreme(const Reduction& job) {
  return job.fold == Fold::kBoth ? Extreme::kMin : job.extreme;
}

template <class O, class V>
NPU_SIM_INLINE V as_output(O order, const Reduction& job, V values) {
  return O::kFloat && job.saturates ? order.saturated(values) : values;
}

// Calls body(outer, inner) for each place on the outer axis and every `step` on the inner, in the
// order of memory.
template <class Body>
NPU_SIM_INLINE void for_each_piece(const Reduction& job, int64_t step, const Body& body) {
  const bool outer_is_faster = job.outer.in_stride < job.inner.in_stride;
  for (int64_t outer = 0, inner = 0; outer < job.outer.size && inner < job.inner.size;) {
    body(outer, inner);
    if (outer_is_faster ? outer + 1 < job.outer.size : inner + step >= job.inner.size) {
      ++outer;
      inner = outer_is_faster ? inner : 0;
    } else {
      inner += step;
      outer = outer_is_faster ? 0 : outer;
    }
  }
}

// Calls body.operator()<indexed, V>(upward order) for a job whose vectors run along `length`.
template <class Body>
NPU_SIM_INLINE void with_lanes(const Reduction& job, int64_t length, const Body& body) {
  with_order(job.type, [&]<class O>(O order) {
    with_fitting_vector<typename O::Lane>(length, [&]<class V>() {
      if (job.fold == Fold::kIndexed) {
        body.template operator()<true, V>(order);
      } else {
        body.template operator()<false, V>(order);
      }
    });
  });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
