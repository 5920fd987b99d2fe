// The running state of a reduction, one vector wide. Row and column loops share these.
#pragma once

#include "simd/target/order.h"

namespace npu_sim::simd::NPU_SIM_TARGET {

// A fold starts from one vector, merges with the folds of later ones, and yields up to two outputs
// per lane.
template <class O, class V>
struct ValueFold {
  V best;

  NPU_SIM_INLINE static ValueFold start(O order, V bits, V /*position*/ = V()) {
    return {order.key(bits)};
  }
  NPU_SIM_INLINE void merge(const ValueFold& other) { best = larger(best, other.best); }
  [[nodiscard]] NPU_SIM_INLINE V first(O order) const { return order.from_key(best); }
  [[nodiscard]] NPU_SIM_INLINE auto across_lanes() const {
    return ValueFold<O, Vector<LaneOf<V>, 1>>{{largest_lane(best)}};
  }
};

// Takes the upward order.
template <class O, class V>
struct BothFold {
  ValueFold<O, V> low;
  ValueFold<O, V> high;

  NPU_SIM_INLINE static BothFold start(O order, V bits, V /*position*/ = V()) {
    return {ValueFold<O, V>::start(order.toward(Extreme::kMin), bits),
            ValueFold<O, V>::start(order, bits)};
  }
  NPU_SIM_INLINE void merge(const BothFold& other) {
    low.merge(other.low);
    high.merge(other.high);
  }
  [[nodiscard]] NPU_SIM_INLINE V first(O order) const {
    return low.first(order.toward(Extreme::kMin));
  }
  [[nodiscard]] NPU_SIM_INLINE V second(O order) const { return high.first(order); }
  [[nodiscard]] NPU_SIM_INLINE auto across_lanes() const {
    return BothFold<O, Vector<LaneOf<V>, 1>>{low.across_lanes(), high.across_lanes()};
  }
};

template <class O, class V>
struct IndexedFold {
  V best;
  decltype(O{}.rank(V{})) rank;
  V index;

  NPU_SIM_INLINE static IndexedFold start(O order, V bits, V position) {
    return {bits, order.rank(bits), position};
  }
  NPU_SIM_INLINE void merge(const IndexedFold& later) {
    const auto wins = O::beats(later.rank, rank);
    best = wins ? later.best : best;
    rank = wins ? later.rank : rank;
    index = wins ? later.index : index;
  }
  [[nodiscard]] NPU_SIM_INLINE V first(O /*order*/) const { return best; }
  [[nodiscard]] NPU_SIM_INLINE V second(O /*order*/) const { return index; }
};

template <Fold kFold, class O, class V>
using FoldFor =
    std::conditional_t<kFold == Fold::kValue, ValueFold<O, V>,
                       std::conditional_t<kFold == Fold::kBoth, BothFold<O, V>, IndexedFold<O, V>>>;

// Calls body.operator()<fold, V>(order) for a job whose vectors run along `length` elements.
template <class Body>
NPU_SIM_INLINE void with_fold(const Reduction& job, int64_t length, const Body& body) {
  with_order(job.type, [&]<class O>(O upward) {
    with_fitting_vector<typename O::Lane>(length, [&]<class V>() {
      switch (job.fold) {
        case Fold::kValue:
          return body.template operator()<Fold::kValue, V>(upward.toward(job.extreme));
        case Fold::kIndexed:
          return body.template operator()<Fold::kIndexed, V>(upward.toward(job.extreme));
        case Fold::kBoth:
          return body.template operator()<Fold::kBoth, V>(upward);
      }
    });
  });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
