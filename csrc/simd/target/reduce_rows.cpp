// Reduces with vectors that run along the reduced axis.
#include "simd/target/entry_points.h"
#include "simd/target/folds.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

constexpr int64_t kPrefetchBytes = 4096;

// Returns the fold of a stretch, in one lane.
template <class F, class V, class O>
NPU_SIM_INLINE auto fold_stretch(O order, const typename O::Lane* data, int64_t length) {
  constexpr int64_t kLanes = kLanesOf<V>;
  const auto at = [&](int64_t offset) {
    __builtin_prefetch(reinterpret_cast<const char*>(data + offset) + kPrefetchBytes);
    return load<V>(data + offset);
  };
  F fold = F::start(order, at(length - kLanes));
  int64_t done = 0;
  if (O::kFloat && length > 8 * kLanes) {
    // Floats need no keys here. Among the raw bits, the signed maximum and the two unsigned
    // extremes always include the largest value, the smallest, and a NaN if there is one.
    V signed_max = at(0);
    auto unsigned_max = as<UnsignedOf<V>>(signed_max);
    auto unsigned_min = unsigned_max;
    for (; done + 2 * kLanes < length; done += 2 * kLanes) {
      const V a = at(done);
      const V b = at(done + kLanes);
      signed_max = larger(signed_max, larger(a, b));
      unsigned_max = larger(unsigned_max, larger(as<UnsignedOf<V>>(a), as<UnsignedOf<V>>(b)));
      unsigned_min = smaller(unsigned_min, smaller(as<UnsignedOf<V>>(a), as<UnsignedOf<V>>(b)));
    }
    fold.merge(F::start(order, signed_max));
    fold.merge(F::start(order, as<V>(unsigned_max)));
    fold.merge(F::start(order, as<V>(unsigned_min)));
  }
  for (; !O::kFloat && done + 2 * kLanes < length; done += 2 * kLanes) {
    F pair = F::start(order, at(done));
    pair.merge(F::start(order, at(done + kLanes)));
    fold.merge(pair);
  }
  for (; done + kLanes < length; done += kLanes) {
    fold.merge(F::start(order, at(done)));
  }
  return fold.across_lanes();
}

// The position of the first element for which `ties` holds. There is one.
template <class V, class Ties>
NPU_SIM_INLINE int64_t locate(const LaneOf<V>* data, int64_t length, const Ties& ties) {
  using Lane = LaneOf<V>;
  constexpr int64_t kLanes = kLanesOf<V>;
  constexpr int64_t kWindow = sizeof(Lane) == 1 ? 64 : 16 * kLanes;  // Positions must fit a lane.
  for (int64_t start = 0;; start += kWindow) {
    start = smaller(start, length - kLanes);
    const int64_t last = smaller(kWindow, length - start) - kLanes;
    // Counts down from the window's end, so that the first tie is the largest and none is zero.
    const V countdown = static_cast<Lane>(kWindow) - lane_numbers<V>();
    V marks = countdown - static_cast<Lane>(last);
    V found{};
    for (int64_t at = last; at > 0; at -= kLanes, marks += kLanes) {
      found = ties(load<V>(data + start + at)) ? marks : found;
    }
    found = ties(load<V>(data + start)) ? countdown : found;
    if (const Lane first = largest_lane(found); first != 0) {
      return start + kWindow - first;
    }
  }
}

template <class F>
struct RowResult {
  F fold;
  int64_t block_start;  // Of the first block that holds the extreme.
  int64_t block_size;
};

// Goes block by block, and stops at a NaN, which nothing later can beat.
template <class F, class V, int64_t kBlockBytes, class O>
NPU_SIM_INLINE auto fold_row(O order, const typename O::Lane* row, int64_t length) {
  constexpr int64_t kBlock = kBlockBytes / sizeof(typename O::Lane);
  if (O::kFloat && length > 16 * kLanesOf<V> &&
      largest_lane(load<V>(row) & O::kMagnitude) > order.infinity) {
    length = kLanesOf<V>;
  }
  const int64_t size = smaller(kBlock, length);
  RowResult result{fold_stretch<F, V>(order, row, size), 0, size};
  for (int64_t next = kBlock; next < length; next += kBlock) {
    const auto best = result.fold.first(order);
    if (O::kFloat && order.is_nan(best)[0] != 0) {
      break;
    }
    const int64_t start = smaller(next, length - kLanesOf<V>);
    const auto fold = fold_stretch<F, V>(order, row + start, smaller(kBlock, length - start));
    if (O::beats(order.rank(fold.first(order)), order.rank(best))[0] != 0) {
      result.block_start = start;
      result.block_size = smaller(kBlock, length - start);
    }
    result.fold.merge(fold);
  }
  return result;
}

// Finds the winning block by value alone, then searches only that block.
template <class V, class O>
NPU_SIM_INLINE int64_t index_in_row(O order, const typename O::Lane* row, int64_t length) {
  const auto [fold, start, size] = fold_row<ValueFold<O, V>, V, 4096>(order, row, length);
  const V extreme = splat<V>(fold.first(order)[0]);
  const auto magnitude = extreme[0] & O::kMagnitude;
  if (O::kFloat && (magnitude == 0 || magnitude > order.infinity)) {
    const auto rank = order.rank(extreme);
    return start +
           locate<V>(row + start, size, [=](V bits) { return ~O::beats(rank, order.rank(bits)); });
  }
  return start + locate<V>(row + start, size, [=](V bits) { return bits == extreme; });
}

template <Fold kFold, class V, class O>
[[gnu::noinline]] void reduce_each_row(O order, const Reduction job) {
  using Lane = typename O::Lane;
  alignas(kVectorBytes) Lane packed[kMaxPackedRowBytes / sizeof(Lane)];
  const int64_t length = job.reduced.size;
  for (int64_t outer = 0; outer < job.outer.size; ++outer) {
    for (int64_t inner = 0; inner < job.inner.size; ++inner) {
      const Lane* row = static_cast<const Lane*>(job.input) + outer * job.outer.in_stride +
                        inner * job.inner.in_stride;
      if (job.reduced.in_stride != 1) {
        copy(sizeof(Lane), packed, {0, 1}, row, {0, job.reduced.in_stride}, 1, length);
        row = packed;
      }
      const int64_t out = outer * job.outer.out_stride + inner * job.inner.out_stride;
      if constexpr (kFold == Fold::kIndexed) {
        const int64_t index = index_in_row<V>(order, row, length);
        static_cast<Lane*>(job.first_output)[out] = row[index];
        static_cast<int64_t*>(job.second_output)[out] = index;
      } else {
        const auto fold = fold_row<FoldFor<kFold, O, V>, V, 32768>(order, row, length).fold;
        static_cast<Lane*>(job.first_output)[out] = fold.first(order)[0];
        if constexpr (kFold == Fold::kBoth) {
          static_cast<Lane*>(job.second_output)[out] = fold.second(order)[0];
        }
      }
    }
  }
}

}  // namespace

void reduce_rows(const Reduction& job) {
  with_fold(job, job.reduced.size,
            [&]<Fold kFold, class V>(auto order) { reduce_each_row<kFold, V>(order, job); });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
