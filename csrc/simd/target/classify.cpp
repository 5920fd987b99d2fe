// isnan, isinf, isfinite, isposinf and isneginf: each is a range of bit patterns.
#include "simd/target/entry_points.h"
#include "simd/target/every_other.h"
#include "simd/target/order.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

// Answers `kChunk` elements at a time, or fewer if the rows are shorter.
template <int kChunk, class Row, class Bits>
void test_range(const Block& block, Bits mask, Bits first, Bits last) {
  if constexpr (kChunk > 1) {
    if (block.columns < kChunk) {
      return test_range<kChunk <= 4 ? 1 : kChunk / 2, Row>(block, mask, first, last);
    }
  }
  using Answers = Vector<int8_t, kChunk>;
  const Bits span = last - first;
  const auto test = [=]<class T>(T bits) { return static_cast<T>((bits & mask) - first) <= span; };
  const Operand& input = block.inputs[0];
  const int64_t last_chunk = block.columns - kChunk;
  for (int64_t row = 0; row < block.rows; ++row) {
    const Row in{static_cast<const Bits*>(input.data) + row * input.row_stride};
    bool* out = static_cast<bool*>(block.out) + row * block.out_row_stride;
    if (input.step == 0) {
      std::memset(out, test(in[0]), block.columns);
      continue;
    }
    const auto answers = [&](int64_t at) NPU_SIM_INLINED {
      if constexpr (kChunk > 1 && kChunk * sizeof(Bits) <= kVectorBytes) {
        return __builtin_convertvector(test(load<Vector<Bits, kChunk>>(in + at)), Answers) & 1;
      } else {
        // The compiler narrows several vectors into one only in a loop that it has not unrolled.
        bool each[kChunk];
#pragma GCC unroll 1
        for (int i = 0; i < kChunk; ++i) {
          each[i] = test(in[at + i]);
        }
        return load<Answers>(each);
      }
    };
    const bool skips_cache = block.skips_cache && to_next_vector<Answers>(out) == kChunk;
    for (int64_t at = 0; at < last_chunk; at += kChunk) {
      store(out + at, answers(at), skips_cache);
    }
    store(out + last_chunk, answers(last_chunk));
  }
}

}  // namespace

void classify(Type type, FloatClass wanted, const Block& block) {
  with_float_order(type, [&]<class O>(O order) {
    using Bits = std::make_unsigned_t<typename O::Lane>;
    constexpr Bits kAll = ~Bits{0};
    const auto infinity = static_cast<Bits>(order.infinity);
    const Bits negative_infinity = infinity | static_cast<Bits>(O::kSign);
    const auto test = [&](Bits mask, Bits first, Bits last) {
      if constexpr (longest_step(sizeof(Bits)) == 2) {
        if (block.inputs[0].step == 2) {
          return test_range<kFullLanes<Bits>, EveryOther<Bits>>(block, mask, first, last);
        }
      }
      return test_range<kVectorBytes, const Bits*>(block, mask, first, last);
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
