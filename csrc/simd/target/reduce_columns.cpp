// Reduces with vectors that run along the inner kept axis, a strip of columns at a time.
#include "simd/target/entry_points.h"
#include "simd/target/folds.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

constexpr int64_t kStripBytes = 16384;
constexpr int64_t kPackedStripBytes = 1024;
constexpr int64_t kRowsPerPass = 8;  // Rows folded per load and store of the running state.

template <bool kIndexed, class V, class O>
class Strip {
  using Lane = typename O::Lane;
  using F = std::conditional_t<kIndexed, IndexedFold<O, V>, RangeFold<O, V>>;
  static constexpr int64_t kLanes = kLanesOf<V>;
  static constexpr int64_t kColumns = kStripBytes / sizeof(Lane);
  static constexpr int64_t kPackedColumns = kPackedStripBytes / sizeof(Lane);

  // Contiguous memory for a strip's results.
  struct Targets {
    Lane* first;
    Lane* second;
  };

 public:
  static int64_t widest(const Reduction& job) {
    return job.inner.in_stride == 1 ? kColumns : kPackedColumns;
  }

  NPU_SIM_INLINE void reduce(O order, const Reduction& job, const Lane* columns, int64_t offset,
                             int64_t width) {
    const int64_t stride = job.inner.out_stride;
    const auto output = [&](void* start) { return static_cast<Lane*>(start) + offset; };
    const bool both = job.fold == Fold::kBoth;
    fold(order, job, columns, width,
         {.first = stride == 1 ? output(job.first_output) : results_[0],
          .second = stride == 1 && both ? output(job.second_output) : results_[1]});
    const auto scatter = [&]<class Out>(Out* __restrict out, const Lane* results) {
      for (int64_t column = 0; column < width; ++column) {
        out[column * stride] = results[column];  // NOLINT(bugprone-signed-char-misuse)
      }
    };
    if (stride != 1) {
      scatter(output(job.first_output), results_[0]);
    }
    if constexpr (kIndexed) {
      scatter(static_cast<int64_t*>(job.second_output) + offset, results_[1]);
    } else if (both && stride != 1) {
      scatter(output(job.second_output), results_[1]);
    }
  }

 private:
  NPU_SIM_INLINE void fold(O order, const Reduction& job, const Lane* columns, int64_t width,
                           Targets targets) {
    const auto write = [&](int64_t slot, const F& fold) NPU_SIM_INLINED {
      const int64_t column = smaller(slot * kLanes, width - kLanes);
      store(targets.first + column, as_output(order, job, fold.extreme(order, first_extreme(job))));
      if constexpr (kIndexed) {
        store(targets.second + column, fold.index);
      } else if (job.fold == Fold::kBoth) {
        store(targets.second + column, as_output(order, job, fold.extreme(order, Extreme::kMax)));
      }
    };
    // With only a value to find, skipping a few rows saves less than it upsets the prefetcher.
    const bool stops_at_nans =
        O::kFloat && (job.fold != Fold::kValue || job.reduced.size > 8 * kRowsPerPass);
    for (int64_t next = 0; next < job.reduced.size; next += kRowsPerPass) {
      // Transposing is quickest on a full pass, and folding a row twice changes nothing.
      const bool overlaps = job.reduced.in_stride == 1 && next > 0 && job.reduced.size - next > 2;
      const int64_t first_row = overlaps ? smaller(next, job.reduced.size - kRowsPerPass) : next;
      const int64_t count = smaller(kRowsPerPass, job.reduced.size - first_row);
      const Lane* rows = columns + first_row * job.reduced.in_stride;
      int64_t row_stride = job.reduced.in_stride;
      if (job.inner.in_stride != 1) {
        copy(sizeof(Lane), packed_, {kPackedColumns, 1}, rows, {row_stride, job.inner.in_stride},
             count, width);
        rows = packed_[0];
        row_stride = kPackedColumns;
      }
      if (first_row + count == job.reduced.size) {
        return fold_pass(order, rows, row_stride, first_row, count, width, write);
      }
      fold_pass(order, rows, row_stride, first_row, kRowsPerPass, width,
                [&](int64_t slot, const F& fold) { folds_[slot] = fold; });
      // Nothing later can beat a NaN. Looking only at powers of two keeps the cost out of sight.
      if (stops_at_nans && (first_row & (first_row - 1)) == 0 && all_nan(order, width)) {
        break;
      }
    }
    for (int64_t slot = 0; slot * kLanes < width; ++slot) {
      write(slot, folds_[slot]);
    }
  }

  template <class Keep>
  NPU_SIM_INLINE void fold_pass(O order, const Lane* rows, int64_t row_stride, int64_t first_row,
                                int64_t count, int64_t width, const Keep& keep) {
    // A long row is a stream of its own. After a short one, later passes are what comes soon.
    const int64_t ahead =
        width * sizeof(Lane) > 2048
            ? 512 / sizeof(Lane)
            : larger<int64_t>(kRowsPerPass * row_stride, kPrefetchBytes / sizeof(Lane));
    for (int64_t slot = 0; slot * kLanes < width; ++slot) {
      const Lane* column = rows + smaller(slot * kLanes, width - kLanes);
      const auto fold_of = [&](int64_t row) NPU_SIM_INLINED {
        __builtin_prefetch(column + row * row_stride + ahead);
        return F::start(order, load_once<V>(column + row * row_stride),
                        splat<V>(static_cast<Lane>(first_row + row)));
      };
      // Each pass starts afresh, so that it need not wait for the one before.
      F fold = fold_of(0);
      for (int64_t row = 1; row < count; ++row) {
        fold.merge(fold_of(row));
      }
      if (first_row != 0) {
        F earlier = folds_[slot];
        earlier.merge(fold);
        fold = earlier;
      }
      keep(slot, fold);
    }
  }

  [[nodiscard]] NPU_SIM_INLINE bool all_nan(O order, int64_t width) const {
    for (int64_t slot = 0; slot * kLanes < width; ++slot) {
      if (any_lane<V>(~order.is_nan(folds_[slot].extreme(order, Extreme::kMax)))) {
        return false;
      }
    }
    return true;
  }

  F folds_[kColumns / kLanes];
  alignas(kVectorBytes) Lane packed_[kRowsPerPass][kPackedColumns];
  alignas(kVectorBytes) Lane results_[2][kColumns];
};

template <bool kIndexed, class V, class O>
[[gnu::noinline]] void reduce_each_strip(O order, const Reduction job) {
  Strip<kIndexed, V, O> strip;
  const int64_t widest = strip.widest(job);
  for_each_piece(job, widest, [&](int64_t outer, int64_t next) NPU_SIM_INLINED {
    const int64_t start = smaller(next, job.inner.size - kLanesOf<V>);
    const auto* columns = static_cast<const typename O::Lane*>(job.input) +
                          outer * job.outer.in_stride + start * job.inner.in_stride;
    strip.reduce(order, job, columns, outer * job.outer.out_stride + start * job.inner.out_stride,
                 smaller(widest, job.inner.size - start));
  });
}

}  // namespace

void reduce_columns(const Reduction& job) {
  with_lanes(job, job.inner.size, [&]<bool kIndexed, class V>(auto order) {
    reduce_each_strip<kIndexed, V>(kIndexed ? order.toward(job.extreme) : order, job);
  });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
