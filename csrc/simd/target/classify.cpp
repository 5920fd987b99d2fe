// isnan, isinf, isfinite, isposinf and isneginf: each is a range of bit patterns.
#include "simd/target/entry_points.h"
#include "simd/target/order.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

template <class Bits>
void test_range(bool* __restrict out, const Bits* __restrict in, int64_t count, Bits mask,
                Bits first, Bits last) {
  const Bits span = last - first;
  for (int64_t i = 0; i < count; ++i) {
    out[i] = static_cast<Bits>((in[i] & mask) - first) <= span;
  }
}

}  // namespace

void classify(Type type, FloatClass wanted, bool* out, const void* in, int64_t count) {
  with_float_order(type, [&]<class O>(O order) {
    using Bits = std::make_unsigned_t<typename O::Lane>;
    constexpr Bits kAll = ~Bits{0};
    const auto infinity = static_cast<Bits>(order.infinity);
    const Bits negative_infinity = infinity | static_cast<Bits>(O::kSign);
    const auto test = [&](Bits mask, Bits first, Bits last) {
      test_range(out, static_cast<const Bits*>(in), count, mask, first, last);
    };
    switch (wanted) {
      case FloatClass::kNan:
        return test(O::kMagnitude, infinity + 1, O::kMagnitude);
      case FloatClass::kInf:
        return test(O::kMagnitude, infinity, infinity);
      case FloatClass::kFinite:
        return test(O::kMagnitude, 0, infinity - 1);
      case FloatClass::kPosInf:
        return test(kAll, infinity, infinity);
      case FloatClass::kNegInf:
        return test(kAll, negative_infinity, negative_infinity);
    }
  });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
