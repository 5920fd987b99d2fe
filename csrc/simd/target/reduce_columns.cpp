// Reduces with vectors that run along the inner kept axis, a strip of columns at a time.
#include "simd/target/entry_points.h"
#include "simd/target/folds.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

constexpr int64_t kStripBytes = 16384;
constexpr int64_t kPackedStripBytes = 1024;
constexpr int64_t kRowsPerPass = 8;  // Rows folded per load and store of the running state.

template <Fold kFold, class V, class O>
class Strip {
  using Lane = typename O::Lane;
  using F = FoldFor<kFold, O, V>;
  static constexpr int64_t kLanes = kLanesOf<V>;
  static constexpr int64_t kColumns = kStripBytes / sizeof(Lane);
  static constexpr int64_t kPackedColumns = kPackedStripBytes / sizeof(Lane);

 public:
  static int64_t widest(const Reduction& job) {
    return job.inner.in_stride == 1 ? kColumns : kPackedColumns;
  }

  NPU_SIM_INLINE void fold(O order, const Reduction& job, const Lane* columns, int64_t width) {
    for (int64_t first_row = 0; first_row < job.reduced.size; first_row += kRowsPerPass) {
      const int64_t count = smaller(kRowsPerPass, job.reduced.size - first_row);
      const Lane* rows = columns + first_row * job.reduced.in_stride;
      int64_t row_stride = job.reduced.in_stride;
      if (job.inner.in_stride != 1) {
        copy(sizeof(Lane), packed_, {kPackedColumns, 1}, rows, {row_stride, job.inner.in_stride},
             count, width);
        rows = packed_[0];
        row_stride = kPackedColumns;
      }
      if (count == kRowsPerPass) {
        fold_pass(order, rows, row_stride, first_row, kRowsPerPass, width);  // Unrolls.
      } else {
        fold_pass(order, rows, row_stride, first_row, count, width);
      }
      // Nothing later can beat a NaN. Looking only at powers of two keeps the cost out of sight.
      if (O::kFloat && first_row != 0 && (first_row & (first_row - 1)) == 0 &&
          all_nan(order, width)) {
        return;
      }
    }
  }

  NPU_SIM_INLINE void write(O order, const Reduction& job, int64_t offset, int64_t width) {
    const int64_t stride = job.inner.out_stride;
    const auto write_lanes = [&](void* output, auto lanes_of) {
      Lane* out = static_cast<Lane*>(output) + offset;
      spread(stride == 1 ? out : results_, width, lanes_of);
      if (stride != 1) {
        copy(sizeof(Lane), out, {0, stride}, results_, {0, 1}, 1, width);
      }
    };
    write_lanes(job.first_output, [&](const F& fold) { return fold.first(order); });
    if constexpr (kFold != Fold::kValue) {
      const auto second = [&](const F& fold) { return fold.second(order); };
      if constexpr (kFold == Fold::kBoth) {
        write_lanes(job.second_output, second);
      } else {
        spread(results_, width, second);
        int64_t* __restrict indices = static_cast<int64_t*>(job.second_output) + offset;
        for (int64_t column = 0; column < width; ++column) {
          indices[column * stride] = results_[column];  // NOLINT(bugprone-signed-char-misuse)
        }
      }
    }
  }

 private:
  NPU_SIM_INLINE void fold_pass(O order, const Lane* rows, int64_t row_stride, int64_t first_row,
                                int64_t count, int64_t width) {
    // A long row is a stream of its own. After a short one, the next pass is what comes soon.
    const int64_t ahead =
        width * sizeof(Lane) > 2048 ? 512 / sizeof(Lane) : kRowsPerPass * row_stride;
    for (int64_t slot = 0; slot * kLanes < width; ++slot) {
      const Lane* column = rows + smaller(slot * kLanes, width - kLanes);
      const auto fold_of = [&](int64_t row) __attribute__((always_inline)) {
        __builtin_prefetch(column + row * row_stride + ahead);
        return F::start(order, load<V>(column + row * row_stride),
                        splat<V>(static_cast<Lane>(first_row + row)));
      };
      // Each pass starts afresh, so that it need not wait for the one before.
      F fold = fold_of(0);
      for (int64_t row = 1; row < count; ++row) {
        fold.merge(fold_of(row));
      }
      if (first_row == 0) {
        folds_[slot] = fold;
      } else {
        folds_[slot].merge(fold);
      }
    }
  }

  [[nodiscard]] NPU_SIM_INLINE bool all_nan(O order, int64_t width) const {
    for (int64_t slot = 0; slot * kLanes < width; ++slot) {
      if (largest_lane<V>(~order.is_nan(folds_[slot].first(order)) & 1) != 0) {
        return false;
      }
    }
    return true;
  }

  template <class LanesOf>
  NPU_SIM_INLINE void spread(Lane* out, int64_t width, const LanesOf& lanes_of) const {
    for (int64_t slot = 0; slot * kLanes < width; ++slot) {
      store(out + smaller(slot * kLanes, width - kLanes), lanes_of(folds_[slot]));
    }
  }

  F folds_[kColumns / kLanes];
  alignas(kVectorBytes) Lane packed_[kRowsPerPass][kPackedColumns];
  alignas(kVectorBytes) Lane results_[kColumns];
};

template <Fold kFold, class V, class O>
[[gnu::noinline]] void reduce_each_strip(O order, const Reduction job) {
  Strip<kFold, V, O> strip;
  const int64_t widest = strip.widest(job);
  for (int64_t next = 0; next < job.inner.size; next += widest) {
    const int64_t start = smaller(next, job.inner.size - kLanesOf<V>);
    const int64_t width = smaller(widest, job.inner.size - start);
    for (int64_t outer = 0; outer < job.outer.size; ++outer) {
      const auto* columns = static_cast<const typename O::Lane*>(job.input) +
                            outer * job.outer.in_stride + start * job.inner.in_stride;
      strip.fold(order, job, columns, width);
      strip.write(order, job, outer * job.outer.out_stride + start * job.inner.out_stride, width);
    }
  }
}

}  // namespace

void reduce_columns(const Reduction& job) {
  with_fold(job, job.inner.size,
            [&]<Fold kFold, class V>(auto order) { reduce_each_strip<kFold, V>(order, job); });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
