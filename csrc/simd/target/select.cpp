// minimum, maximum, fmin, fmax and clamp: each result is one of the operands, bit for bit.
#include "simd/target/entry_points.h"
#include "simd/target/every_other.h"
#include "simd/target/order.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

// What is known at compile time about the operands' steps.
enum class Steps : uint8_t { kAllOne, kAllZero, kOneThenZeros, kZerosAndOnes, kUnknown };

template <class Choose, class V>
constexpr int kInputsOf = std::is_invocable_v<Choose, V, V> ? 2 : 3;

// `order` is the upward one. NaN wins, and a tie keeps a.
template <Extreme kExtreme, class O, class V>
NPU_SIM_INLINE V more_extreme(O order, V a, V b) {
  using Lane = typename O::Lane;
  if constexpr (!O::kFloat) {
    const V x = order.as_signed(a);
    const V y = order.as_signed(b);
    return order.as_signed(kExtreme == Extreme::kMax ? larger(x, y) : smaller(x, y));
  } else if constexpr (sizeof(Lane) == 2) {
    return order.template ordinal<kExtreme>(b) > order.template ordinal<kExtreme>(a) ? b : a;
  } else {
    using Floats = Vector<std::conditional_t<sizeof(Lane) == 4, float, double>, kLanesOf<V>>;
    const auto y = as<Floats>(b);
    const auto ordered = first_if_beyond<kExtreme>(y, as<Floats>(a));
    return as<V>(y == y ? ordered : y);  // NOLINT(misc-redundant-expression)
  }
}

// Computes a block's results a vector at a time, one row after another.
template <class V, Steps kSteps, class O, class Choose>
class RowCursor {
  using Lane = typename O::Lane;
  static constexpr int kInputs = kInputsOf<Choose, V>;

 public:
  // Field by field: one wide load of the block would wait for the stores that have just built it.
  NPU_SIM_INLINE RowCursor(O order, const Block& block, bool saturate, Choose choose)
      : order_(order),
        saturate_(saturate),
        choose_(choose),
        out_(static_cast<Lane*>(block.out)),
        out_row_stride_(block.out_row_stride) {
    for (int k = 0; k < kInputs; ++k) {
      inputs_[k] = static_cast<const Lane*>(block.inputs[k].data);
      row_strides_[k] = block.inputs[k].row_stride;
      steps_[k] = block.inputs[k].step;
    }
  }

  [[nodiscard]] NPU_SIM_INLINE V result(int64_t at) const {
    V chosen;
    if constexpr (kInputs == 2) {
      chosen = choose_(operand(0, at), operand(1, at));
    } else {
      chosen = choose_(operand(0, at), operand(1, at), operand(2, at));
    }
    return O::kFloat && saturate_ ? order_.saturated(chosen) : chosen;
  }
  [[nodiscard]] NPU_SIM_INLINE Lane* out() const { return out_; }

  NPU_SIM_INLINE void start_row() {
    for (int k = 0; k < kInputs; ++k) {
      firsts_[k] = splat<V>(*inputs_[k]);
    }
  }
  NPU_SIM_INLINE void end_row() {
    out_ += out_row_stride_;
    for (int k = 0; k < kInputs; ++k) {
      inputs_[k] += row_strides_[k];
    }
  }

 private:
  [[nodiscard]] NPU_SIM_INLINE V operand(int k, int64_t at) const {
    if constexpr (kSteps == Steps::kZerosAndOnes) {
      // Choosing the address, and not the value, leaves no branch in the loop.
      const int64_t step = steps_[k];
      const Lane* start = step == 0 ? reinterpret_cast<const Lane*>(&firsts_[k]) : inputs_[k];
      return load_once<V>(start + (at & -step));
    }
    const bool known_one = kSteps == Steps::kAllOne || (kSteps == Steps::kOneThenZeros && k == 0);
    const int64_t step = kSteps == Steps::kUnknown ? steps_[k] : (known_one ? 1 : 0);
    if constexpr (longest_step(sizeof(Lane)) == 2) {
      if (step == 2) {
        return load<V>(EveryOther<Lane>{inputs_[k]} + at);
      }
    }
    return step == 0 ? firsts_[k] : load_once<V>(inputs_[k] + at);
  }

  O order_;
  bool saturate_;
  Choose choose_;
  Lane* out_;
  int64_t out_row_stride_;
  const Lane* inputs_[kInputs];
  int64_t row_strides_[kInputs];
  int64_t steps_[kInputs];
  V firsts_[kInputs];
};

// The two ends of a row overlap their neighbours, whose operands a store in place would destroy.
// So each vector is stored only once the next has been computed.
template <class V, class Cursor>
NPU_SIM_INLINE void select_long_row(const Cursor& row, int64_t last, bool skips_cache) {
  constexpr int64_t kLanes = kLanesOf<V>;
  V pending = row.result(0);
  int64_t pending_at = 0;
  const auto advance = [&](int64_t at, bool skipped_cache) NPU_SIM_INLINED {
    const V next = row.result(at);
    store(row.out() + pending_at, pending, skipped_cache);
    pending = next;
    pending_at = at;
  };
  const bool aligns = last >= 8 * kLanes;
  int64_t at = aligns ? to_next_vector<V>(row.out()) : kLanes;
  if (skips_cache && aligns) {
    // A cache line that is written both through and past the cache is very slow.
    advance(at, false);
    advance(at + kLanes, false);
    for (at += 2 * kLanes; at < last; at += kLanes) {
      advance(at, true);
    }
  }
  for (; at < last; at += kLanes) {
    advance(at, false);
  }
  advance(last, false);
  store(row.out() + last, pending);
}

template <class V, Steps kSteps, class O, class Choose>
[[gnu::noinline]] void select_rows(O order, const Block& block, bool saturate, Choose choose) {
  RowCursor<V, kSteps, O, Choose> row(order, block, saturate, choose);
  const auto for_each_row = [&](auto body) NPU_SIM_INLINED {
    for (int64_t left = block.rows; left > 0; --left, row.end_row()) {
      row.start_row();
      body();
    }
  };
  const int64_t last = block.columns - kLanesOf<V>;
  if (last == 0) {
    for_each_row([&]() NPU_SIM_INLINED { store(row.out(), row.result(0)); });
  } else if (last <= kLanesOf<V>) {
    for_each_row([&]() NPU_SIM_INLINED {
      const V tail = row.result(last);
      store(row.out(), row.result(0));
      store(row.out() + last, tail);
    });
  } else if constexpr (sizeof(V) == kVectorBytes || kLanesOf<V> == 1) {
    // A slice of a storage can put elements at any address, and non-temporal stores need alignment.
    const bool skips_cache = kLanesOf<V> > 1 && block.skips_cache &&
                             reinterpret_cast<uintptr_t>(block.out) % sizeof(LaneOf<V>) == 0;
    for_each_row([&]() NPU_SIM_INLINED { select_long_row<V>(row, last, skips_cache); });
  }
}

template <class O, class Choose>
NPU_SIM_INLINE void select_with(O order, const Block& block, bool saturate, Choose choose) {
  using Full = Vector<typename O::Lane, kFullLanes<typename O::Lane>>;
  const Operand& first = block.inputs[0];
  const Operand& second = block.inputs[1];
  const Operand& third = block.inputs[kInputsOf<Choose, Full> - 1];
  if (block.columns < kLanesOf<Full> || (first.step | second.step | third.step) > 1) {
    with_fitting_vector<typename O::Lane>(block.columns, [&]<class V>() {
      select_rows<V, Steps::kUnknown>(order, block, saturate, choose);
    });
  } else if ((first.step | second.step | third.step) == 0) {
    select_rows<Full, Steps::kAllZero>(order, block, saturate, choose);
  } else if (first.step == 0 || second.step != third.step) {
    select_rows<Full, Steps::kZerosAndOnes>(order, block, saturate, choose);
  } else if (second.step == 0) {
    select_rows<Full, Steps::kOneThenZeros>(order, block, saturate, choose);
  } else {
    select_rows<Full, Steps::kAllOne>(order, block, saturate, choose);
  }
}

}  // namespace

void select(Type type, Selection selection, const Block& block, bool saturate) {
  using enum Selection;
  with_order(type, [&]<class O>(O order) {
    const auto run = [&](auto choose) { select_with(order, block, saturate, choose); };
    const auto run_toward = [&]<Extreme kExtreme>([[maybe_unused]] bool skips_nan) {
      if constexpr (O::kFloat) {
        if (skips_nan) {
          return run([=](auto a, auto b) {
            const auto chosen = order.is_nan(a) ? b : more_extreme<kExtreme>(order, a, b);
            return order.is_nan(b) ? a : chosen;
          });
        }
      }
      return run([=](auto a, auto b) { return more_extreme<kExtreme>(order, a, b); });
    };
    if (selection == kClamp) {
      run([=](auto value, auto low, auto high) {
        return more_extreme<Extreme::kMin>(order, more_extreme<Extreme::kMax>(order, value, low),
                                           high);
      });
    } else if (selection == kMaximum || selection == kFmax) {
      run_toward.template operator()<Extreme::kMax>(selection == kFmax);
    } else {
      run_toward.template operator()<Extreme::kMin>(selection == kFmin);
    }
  });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
