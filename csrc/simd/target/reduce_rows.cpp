// Reduces with vectors that run along the reduced axis.
#include "simd/target/entry_points.h"
#include "simd/target/folds.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

// Returns the fold of the whole row, in one lane.
template <class F, class V, class O>
NPU_SIM_INLINE auto fold_row(O order, const typename O::Lane* row, int64_t length) {
  constexpr int64_t kLanes = kLanesOf<V>;
  const auto at = [&](int64_t offset) { return load<V>(row + offset); };
  F fold = F::start(order, at(length - kLanes));
  int64_t done = 0;
  for (; done + 4 * kLanes < length; done += 4 * kLanes) {
    F group = F::start(order, at(done));
    for (int64_t k = 1; k < 4; ++k) {
      group.add(order, at(done + k * kLanes));
    }
    fold.merge(group);
  }
  for (; done + kLanes < length; done += kLanes) {
    fold.add(order, at(done));
  }
  return fold.across_lanes();
}

// The position of the first element that ties with `extreme`, which the row holds.
template <class V, class O>
NPU_SIM_INLINE int64_t locate(O order, const typename O::Lane* row, int64_t length,
                              typename O::Lane extreme) {
  using Lane = typename O::Lane;
  constexpr int64_t kLanes = kLanesOf<V>;
  constexpr int64_t kWindow = sizeof(Lane) == 1 ? 64 : 256;  // Positions must fit a lane.
  const auto target = order.rank(splat<V>(extreme));
  for (int64_t start = 0;; start += kWindow) {
    start = smaller(start, length - kLanes);
    const int64_t last = smaller(kWindow, length - start) - kLanes;
    // Counts down from the window's end, so that the first tie is the largest and none is zero.
    const V countdown = static_cast<Lane>(kWindow) - lane_numbers<V>();
    const auto ties = [&](int64_t at) {
      return O::beats(target, order.rank(load<V>(row + start + at)))
                 ? V{}
                 : countdown - static_cast<Lane>(at);
    };
    V found = ties(last);
    for (int64_t at = 0; at < last; at += kLanes) {
      found = larger(found, ties(at));
    }
    if (const Lane first = largest_lane(found); first != 0) {
      return start + kWindow - first;
    }
  }
}

// Finds the winning block by value alone, then searches only that block.
template <class V, class O>
NPU_SIM_INLINE int64_t index_in_row(O order, const typename O::Lane* row, int64_t length) {
  constexpr int64_t kBlock = 2048 / sizeof(typename O::Lane);
  const int64_t size = smaller(kBlock, length);
  const auto block_extreme = [&](int64_t start) __attribute__((always_inline)) {
    return fold_row<ValueFold<O, V>, V>(order, row + start, size).first(order);
  };
  auto best = block_extreme(0);
  int64_t best_start = 0;
  for (int64_t next = kBlock; next < length; next += kBlock) {
    const int64_t start = smaller(next, length - kBlock);
    const auto extreme = block_extreme(start);
    if (O::beats(order.rank(extreme), order.rank(best))[0] != 0) {
      best = extreme;
      best_start = start;
    }
  }
  return best_start + locate<V>(order, row + best_start, size, best[0]);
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
        copy(sizeof(Lane), packed, 1, row, job.reduced.in_stride, length);
        row = packed;
      }
      const int64_t out = outer * job.outer.out_stride + inner * job.inner.out_stride;
      if constexpr (kFold == Fold::kIndexed) {
        const int64_t index = index_in_row<V>(order, row, length);
        static_cast<Lane*>(job.first_output)[out] = row[index];
        static_cast<int64_t*>(job.second_output)[out] = index;
      } else {
        const auto fold = fold_row<FoldFor<kFold, O, V>, V>(order, row, length);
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
