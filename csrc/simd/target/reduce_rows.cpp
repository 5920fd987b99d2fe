// Reduces with vectors that run along the reduced axis. Merging the lanes of a vector is slow, so
// rows go in batches whose lanes are merged together.
#include "simd/target/entry_points.h"
#include "simd/target/every_other.h"
#include "simd/target/folds.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

// An index is searched for in one window of a row. Positions in it must fit a lane.
template <class V>
constexpr int64_t kWindow = sizeof(LaneOf<V>) == 1 ? 64 : 16 * kLanesOf<V>;

// After each span, a NaN ends the row: nothing can beat it.
constexpr int64_t kSpanWindows = 32;

// The rows of a batch that are searched should still be in the first-level cache.
constexpr int64_t kSearchedBatchBytes = 24 << 10;

template <class V>
struct LargestFold {
  V largest;

  NPU_SIM_INLINE void merge(const LargestFold& other) { largest = larger(largest, other.largest); }
  NPU_SIM_INLINE static LargestFold pick(const LargestFold& a, const LargestFold& b, V picks) {
    return {pick_lanes(a.largest, b.largest, picks)};
  }
};

// Merges all lanes of folds[i] into lane i, for up to as many folds as there are lanes. Each step
// halves two folds with one pair of shuffles, so in a full batch a fold costs one step.
template <class V, int kStep = kLanesOf<V> / 2, class F>
NPU_SIM_INLINE F across_lanes(F* folds, int64_t count) {
  if constexpr (kStep == 0) {
    return folds[0];
  } else {
    const V picks = lane_numbers<V>() + (lane_numbers<V>() & kStep) * (kLanesOf<V> / kStep);
    const auto halves = smaller<int64_t>(count, kStep);
#pragma GCC unroll 1
    for (int64_t i = 0; i < halves; ++i) {
      const F& partner = folds[i + kStep < count ? i + kStep : i];
      F merged = F::pick(folds[i], partner, picks);
      merged.merge(F::pick(folds[i], partner, picks ^ kStep));
      folds[i] = merged;
    }
    return across_lanes<V, kStep / 2>(folds, halves);
  }
}

// Folds at least a vector of elements, lane by lane.
template <class V, class O, class Row>
NPU_SIM_INLINE auto fold_stretch(O order, Row data, int64_t length) {
  constexpr int64_t kLanes = kLanesOf<V>;
  const auto pair = [&](int64_t first, int64_t second) NPU_SIM_INLINED {
    auto both = RangeFold<O, V>::start(order, load_once<V>(data + first));
    both.merge(RangeFold<O, V>::start(order, load_once<V>(data + second)));
    return both;
  };
  const int64_t last = length - kLanes;
  auto fold = pair(0, last);
  int64_t next = kLanes;
  if (last > 5 * kLanes) {
    // Loads that straddle cache lines halve the speed of the second-level cache.
    for (next = to_next_vector<V>(data); next + 3 * kLanes < last; next += 4 * kLanes) {
      for (size_t line = 0; std::is_pointer_v<Row> && line < 4 * sizeof(V); line += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(&data[next]) + kPrefetchBytes + line);
      }
      auto four = pair(next, next + kLanes);
      four.merge(pair(next + 2 * kLanes, next + 3 * kLanes));
      fold.merge(four);
    }
  }
#pragma GCC unroll 1
  for (; next < last; next += 2 * kLanes) {
    fold.merge(pair(next, smaller(next + kLanes, last)));
  }
  return fold;
}

template <class V, class O, class Row>
NPU_SIM_INLINE auto fold_long_row(O order, Row row, int64_t length) {
  constexpr int64_t kSpan = kSpanWindows * 16 * kLanesOf<V>;
  auto fold = RangeFold<O, V>::start(order, load<V>(row));
  bool decided = false;
  for (int64_t next = 0; !decided; next += kSpan) {
    const int64_t start = smaller(next, length - kLanesOf<V>);
    fold.merge(fold_stretch<V>(order, row + start, smaller(kSpan, length - start)));
    decided = next + kSpan >= length ||
              (O::kFloat && any_lane(order.is_nan(fold.extreme(order, Extreme::kMax))));
  }
  return fold;
}

// Rows that vectors load from, and where the results of the first one go.
template <class Lane, class Row>
struct Batch {
  const Lane* rows;
  int64_t stride;
  int64_t count;
  int64_t out;

  [[nodiscard]] NPU_SIM_INLINE Row row(int64_t i) const { return Row{rows + i * stride}; }
};

template <class V, class O, class Row>
NPU_SIM_INLINE void find_values(O order, const Reduction& job, Batch<LaneOf<V>, Row> batch) {
  const int64_t length = job.reduced.size;
  RangeFold<O, V> folds[kLanesOf<V>];
  const auto fold_each = [&](auto fold_row) NPU_SIM_INLINED {
#pragma GCC unroll 1
    for (int64_t i = 0; i < batch.count; ++i) {
      folds[i] = fold_row(order, batch.row(i), length);
    }
  };
  if (length > 32 * kLanesOf<V>) {
    fold_each(fold_long_row<V, O, Row>);
  } else {
    fold_each(fold_stretch<V, O, Row>);
  }
  const auto fold = across_lanes<V>(folds, batch.count);
  const auto write = [&](void* output, Extreme which) NPU_SIM_INLINED {
    auto* out = static_cast<LaneOf<V>*>(output) + batch.out;
    const V results = as_output(order, job, fold.extreme(order, which));
    if (batch.count == kLanesOf<V> && job.inner.out_stride == 1) {
      return store(out, results);
    }
#pragma GCC unroll 1
    for (int64_t i = 0; i < batch.count; ++i) {
      out[i * job.inner.out_stride] = results[i];
    }
  };
  write(job.first_output, first_extreme(job));
  if (job.fold == Fold::kBoth) {
    write(job.second_output, Extreme::kMax);
  }
}

// Finds indices in two steps: the winning window by value alone, then the position in it.
template <class V, class O, class Row>
class IndexSearch {
  using Lane = LaneOf<V>;
  static constexpr int64_t kLanes = kLanesOf<V>;

  struct Window {
    int64_t start;
    int64_t length;
  };

 public:
  NPU_SIM_INLINE IndexSearch(O upward, const Reduction& job)
      : upward_(upward), order_(upward.toward(job.extreme)), job_(job) {}

  NPU_SIM_INLINE void run(Batch<Lane, Row> batch) const {
    const int64_t length = job_.reduced.size;
    LargestFold<V> folds[kLanes];
    Window windows[kLanes];
#pragma GCC unroll 1
    for (int64_t i = 0; i < batch.count; ++i) {
      windows[i] = {0, length};
      folds[i] = {length <= kWindow<V> ? ranks_in(batch.row(i), windows[i])
                                       : narrow(batch.row(i), windows[i])};
    }
    const V best = across_lanes<V>(folds, batch.count).largest;
    const V wanted = order_.from_rank(best);
#pragma GCC unroll 1
    for (int64_t i = 0; i < batch.count; ++i) {
      const Lane rank = best[i];
      const Lane only_bits = wanted[i];
      if (O::kFloat && (rank == order_.zero_rank() || rank == order_.nan_rank())) {
        folds[i] = {
            mark(batch.row(i), windows[i], [&](V bits) { return order_.rank(bits) == rank; })};
      } else {
        folds[i] = {mark(batch.row(i), windows[i], [&](V bits) { return bits == only_bits; })};
      }
    }
    const V marks = across_lanes<V>(folds, batch.count).largest;
#pragma GCC unroll 1
    for (int64_t i = 0; i < batch.count; ++i) {
      const int64_t index = windows[i].start + windows[i].length - marks[i];
      const int64_t out = batch.out + i * job_.inner.out_stride;
      static_cast<Lane*>(job_.first_output)[out] =
          as_output(order_, job_, Vector<Lane, 1>{batch.row(i)[index]})[0];
      static_cast<int64_t*>(job_.second_output)[out] = index;
    }
  }

 private:
  [[nodiscard]] NPU_SIM_INLINE V ranks_in(Row row, Window window) const {
    const auto fold = fold_stretch<V>(upward_, row + window.start, window.length);
    return order_.rank(fold.extreme(upward_, job_.extreme));
  }

  // Narrows a whole row to the first window that holds its extreme, and returns the rank of that.
  NPU_SIM_INLINE V narrow(Row row, Window& window) const {
    // Windows lie on whole vectors of memory, so the first and the last are cut short.
    const int64_t length = window.length;
    const auto window_at = [&](int64_t position) {
      const int64_t start = smaller(larger<int64_t>(position, 0), length - kLanes);
      return Window{start, larger(smaller(position + kWindow<V>, length) - start, kLanes)};
    };
    int64_t next = to_next_vector<V>(row) - kLanes;
    int64_t winner = next;
    Lane best = O::kSign;
    while (next < length && !(O::kFloat && best == order_.nan_rank())) {
      const int64_t span = next;
      V ranks = splat<V>(best);
      V marks{};
      for (Lane mark = kSpanWindows; mark > 0 && next < length; --mark, next += kWindow<V>) {
        const V challengers = ranks_in(row, window_at(next));
        marks = challengers > ranks ? splat<V>(mark) : marks;
        ranks = larger(ranks, challengers);
      }
      if (const Lane top = largest_lane(ranks); top > best) {
        best = top;
        winner = span + (kSpanWindows - largest_lane(ranks == top ? marks : V{})) * kWindow<V>;
      }
    }
    window = window_at(winner);
    return splat<V>(best);
  }

  // For each lane, how far from the window's end its first tie is. Zero if it has none.
  template <class Ties>
  NPU_SIM_INLINE static V mark(Row row, Window window, const Ties& ties) {
    const Row data = row + window.start;
    V distances = static_cast<Lane>(kLanes) - lane_numbers<V>();
    V marks{};
#pragma GCC unroll 1
    for (int64_t at = window.length - kLanes; at > 0; at -= kLanes, distances += kLanes) {
      marks = ties(load<V>(data + at)) ? distances : marks;
    }
    return ties(load<V>(data)) ? static_cast<Lane>(window.length) - lane_numbers<V>() : marks;
  }

  O upward_;
  O order_;
  const Reduction& job_;
};

template <bool kIndexed, class V, class Row, class O>
[[gnu::noinline]] void reduce_each_row(O order, const Reduction job) {
  using Lane = typename O::Lane;
  alignas(kVectorBytes) Lane packed[kMaxPackedRowBytes / sizeof(Lane)];
  const int64_t length = job.reduced.size;
  const int64_t step = job.reduced.in_stride;
  const bool packs = std::is_pointer_v<Row> && step != 1;
  const int64_t room = (packs ? kMaxPackedRowBytes : kSearchedBatchBytes / step) / sizeof(Lane);
  int64_t size = kLanesOf<V>;
  while ((packs || kIndexed) && size > 1 && size * length > room) {
    size /= 2;
  }
  for_each_piece(job, size, [&](int64_t outer, int64_t inner) NPU_SIM_INLINED {
    Batch<Lane, Row> batch{.rows = static_cast<const Lane*>(job.input) +
                                   outer * job.outer.in_stride + inner * job.inner.in_stride,
                           .stride = job.inner.in_stride,
                           .count = smaller(size, job.inner.size - inner),
                           .out = outer * job.outer.out_stride + inner * job.inner.out_stride};
    if (packs) {
      copy(sizeof(Lane), packed, {length, 1}, batch.rows, {batch.stride, step}, batch.count,
           length);
      batch.rows = packed;
      batch.stride = length;
    }
    if constexpr (kIndexed) {
      IndexSearch<V, O, Row>(order, job).run(batch);
    } else {
      find_values<V>(order, job, batch);
    }
  });
}

}  // namespace

void reduce_rows(const Reduction& job) {
  with_lanes(job, job.reduced.size, [&]<bool kIndexed, class V>(auto order) {
    using Lane = LaneOf<V>;
    if constexpr (longest_step(sizeof(Lane)) == 2 && sizeof(V) == kVectorBytes) {
      if (job.reduced.in_stride == 2) {
        return reduce_each_row<kIndexed, V, EveryOther<Lane>>(order, job);
      }
    }
    return reduce_each_row<kIndexed, V, const Lane*>(order, job);
  });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
