// minimum, maximum, fmin, fmax and clamp: each result is one of the operands, bit for bit.
#include "simd/target/entry_points.h"
#include "simd/target/order.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

template <class O, class V>
NPU_SIM_INLINE V more_extreme(O order, V a, V b) {
  return O::beats(order.rank(b), order.rank(a)) ? b : a;
}

// Selecting twice gives the same result, so the overlapping last vector is safe in place.
template <class V, bool kFixedBounds, class O, class Choose>
NPU_SIM_INLINE bool select_run(O order, void* to, const Operand* operands, int64_t count,
                               bool watch, const Choose& choose) {
  using Lane = typename O::Lane;
  constexpr int64_t kLanes = kLanesOf<V>;
  V repeated[3];
  const Lane* from[3];
  int64_t moves[3];  // All ones for a run and zero for a repeated value: masks the offset.
  for (int k = 0; k < 3; ++k) {
    repeated[k] = splat<V>(*static_cast<const Lane*>(operands[k].data));
    from[k] = static_cast<const Lane*>(operands[k].repeated ? &repeated[k] : operands[k].data);
    moves[k] = operands[k].repeated ? 0 : -1;
  }
  const V fixed[3] = {repeated[0], repeated[1], repeated[2]};
  V peak{};
  const auto step = [&](int64_t at) __attribute__((always_inline)) {
    const auto operand = [&](int k) {
      return kFixedBounds && k > 0 ? fixed[k] : load<V>(from[k] + (at & moves[k]));
    };
    const V result = choose(operand(0), operand(1), operand(2));
    store(static_cast<Lane*>(to) + at, result);
    peak = larger(peak, result & O::kMagnitude);
  };
  for (int64_t at = 0; at < count - kLanes; at += kLanes) {
    step(at);
  }
  step(count - kLanes);
  return watch && (!O::kFloat || largest_lane(peak) < order.infinity);
}

template <class O, class Choose>
bool select_with(O order, void* out, const Operand* operands, int64_t count, bool watch,
                 Choose choose) {
  using Full = Vector<typename O::Lane, kFullLanes<typename O::Lane>>;
  if (operands[1].repeated && operands[2].repeated && count >= kLanesOf<Full>) {
    return select_run<Full, true>(order, out, operands, count, watch, choose);
  }
  return with_fitting_vector<typename O::Lane>(count, [&]<class V>() {
    return select_run<V, false>(order, out, operands, count, watch, choose);
  });
}

}  // namespace

bool select(Type type, Selection selection, void* out, const Operand* operands, int64_t count,
            bool watch) {
  using enum Selection;
  const Operand three[3] = {operands[0], operands[1], operands[selection == kClamp ? 2 : 1]};
  return with_order(type, [&]<class O>(O upward) {
    const auto run = [&](auto choose) {
      return select_with(upward, out, three, count, watch, choose);
    };
    if (selection == kClamp) {
      return run([=](auto value, auto low, auto high) {
        const O up{O::kFloat ? typename O::Lane{0} : upward.flip, upward.infinity};
        return more_extreme(up.toward(Extreme::kMin), more_extreme(up, value, low), high);
      });
    }
    const O order =
        upward.toward(selection == kMaximum || selection == kFmax ? Extreme::kMax : Extreme::kMin);
    if constexpr (O::kFloat) {
      if (selection == kFmin || selection == kFmax) {
        return run([=](auto a, auto b, auto) {
          return order.is_nan(b) ? a : order.is_nan(a) ? b : more_extreme(order, a, b);
        });
      }
    }
    return run([=](auto a, auto b, auto) { return more_extreme(order, a, b); });
  });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
