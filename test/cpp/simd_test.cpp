// Each instruction set's loops against scalar formulas. Buffers have their exact size, so that
// AddressSanitizer sees any stray access in a vector tail.
#include "simd/simd.h"

#include <ATen/Version.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "simd/split_mix.h"

namespace npu_sim::simd {
namespace {

template <class T, Type kElementType>
struct Element {
  using Value = T;
  static constexpr Type kType = kElementType;
};

std::vector<const Kernels*> host_targets() {
  std::vector<const Kernels*> targets{&kernels_for("DEFAULT"),
                                      &kernels_for(at::get_cpu_capability())};
  if (at::get_cpu_capability() == "AVX512") {
    targets.push_back(&kernels_for("AVX2"));
  }
  return targets;
}

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

bool beats(Extreme extreme, double challenger, double holder) {
  return !std::isnan(holder) &&
         (std::isnan(challenger) ||
          (extreme == Extreme::kMax ? challenger > holder : challenger < holder));
}

template <class E>
class Loops : public testing::Test {
 protected:
  using T = E::Value;
  static constexpr bool kFloat = !std::is_integral_v<T>;

  static double saturated(double value) {
    const auto largest = static_cast<double>(std::numeric_limits<T>::max());
    return std::isnan(value) ? 0 : std::clamp(value, -largest, largest);
  }

  std::vector<T> draw(int64_t count) {
    const std::array<float, 5> specials{NAN, -NAN, INFINITY, -INFINITY, -0.0F};
    const uint32_t rarity = 1 + (random_() % (4 * count));
    std::vector<T> values(count);
    for (T& value : values) {
      const int number = static_cast<int>(random_() % 200) - 100;
      value = kFloat && random_() % rarity == 0 ? static_cast<T>(specials[random_() % 5])
                                                : static_cast<T>(number);
    }
    return values;
  }

 private:
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed)
};

using Elements = testing::Types<Element<uint8_t, Type::kUInt8>, Element<int8_t, Type::kInt8>,
                                Element<int16_t, Type::kInt16>, Element<int32_t, Type::kInt32>,
                                Element<int64_t, Type::kInt64>, Element<c10::Half, Type::kFloat16>,
                                Element<c10::BFloat16, Type::kBFloat16>,
                                Element<float, Type::kFloat32>, Element<double, Type::kFloat64>>;
TYPED_TEST_SUITE(Loops, Elements);

TYPED_TEST(Loops, ClampAtEveryLengthAndStep) {
  const int64_t steps = longest_step(sizeof(typename TypeParam::Value)) + 1;
  for (const Kernels* loops : host_targets()) {
    for (int64_t count = 1; count < 600; ++count) {
      const int64_t low_step = count % steps;
      const int64_t high_step = count % 5 < 2 ? count % 5 : low_step;
      const auto x = this->draw(count);
      const auto low = this->draw((count - 1) * low_step + 1);
      const auto high = this->draw((count - 1) * high_step + 1);
      const bool saturate = this->kFloat && count % 7 < 3;
      const bool skips_cache = count % 11 < 5;
      auto out = x;
      loops->select(
          TypeParam::kType, Selection::kClamp,
          {.rows = 1,
           .columns = count,
           .out = out.data(),
           .skips_cache = skips_cache,
           .inputs = {{out.data(), 0, 1}, {low.data(), 0, low_step}, {high.data(), 0, high_step}}},
          saturate);
      loops->publish_stores(skips_cache);
      for (int64_t i = 0; i < count; ++i) {
        const double floor = low[i * low_step];
        const double ceiling = high[i * high_step];
        const double raised = beats(Extreme::kMax, floor, x[i]) ? floor : static_cast<double>(x[i]);
        const double clamped = beats(Extreme::kMin, ceiling, raised) ? ceiling : raised;
        ASSERT_TRUE(same(out[i], saturate ? this->saturated(clamped) : clamped)) << count;
      }
    }
  }
}

// Reduces `lines` lines of `length` elements in every way, and compares with a scan of each.
template <class T>
void check_reductions(void (*reduce)(const Reduction&), Type type, const std::vector<T>& in,
                      Axis reduced, Axis kept) {
  const auto run = [&](Fold fold, Extreme extreme, void* first, void* second) {
    reduce({type, fold, extreme, in.data(), first, second, reduced, kept, {1, 0, 0}, false});
  };
  std::vector<T> lows(kept.size);
  std::vector<T> highs(kept.size);
  run(Fold::kBoth, Extreme::kMax, lows.data(), highs.data());
  for (const Extreme extreme : {Extreme::kMin, Extreme::kMax}) {
    std::vector<T> values(kept.size);
    std::vector<T> indexed(kept.size);
    std::vector<int64_t> indices(kept.size);
    run(Fold::kValue, extreme, values.data(), nullptr);
    run(Fold::kIndexed, extreme, indexed.data(), indices.data());
    for (int64_t line = 0; line < kept.size; ++line) {
      const auto at = [&](int64_t i) -> double {
        return in[line * kept.in_stride + i * reduced.in_stride];
      };
      int64_t best = 0;
      for (int64_t i = 1; i < reduced.size; ++i) {
        best = beats(extreme, at(i), at(best)) ? i : best;
      }
      ASSERT_EQ(indices[line], best) << reduced.size << " x " << kept.size;
      ASSERT_TRUE(same(indexed[line], at(best)) && same(values[line], at(best)) &&
                  same((extreme == Extreme::kMin ? lows : highs)[line], at(best)))
          << reduced.size << " x " << kept.size;
    }
  }
}

TYPED_TEST(Loops, RowsAndColumnsAgreeWithAScan) {
  for (const Kernels* loops : host_targets()) {
    for (const auto reduce : {loops->reduce_rows, loops->reduce_columns}) {
      for (int64_t length = 1; length < 127; length += 1 + length / 8) {
        for (const int64_t lines : {1, 3, 17, 70}) {
          const bool along_rows = (length + lines) % 2 == 0;
          check_reductions(reduce, TypeParam::kType, this->draw(length * lines),
                           {length, along_rows ? 1 : lines, 0},
                           {lines, along_rows ? length : 1, 1});
        }
      }
    }
  }
}

TYPED_TEST(Loops, LongRowsAgreeWithAScan) {
  for (const Kernels* loops : host_targets()) {
    for (int64_t length = 127; length < 40'000; length += 1 + length / 3) {
      auto in = this->draw(length * 3);
      in[2 * length - 1] = 101;  // Past every number drawn.
      check_reductions(loops->reduce_rows, TypeParam::kType, in, {length, 1, 0}, {3, length, 1});
    }
  }
}

TYPED_TEST(Loops, RowsOfEveryOtherElementAgreeWithAScan) {
  const int64_t longest = longest_step(sizeof(typename TypeParam::Value)) == 2 ? 40'000 : 4000;
  for (const Kernels* loops : host_targets()) {
    for (int64_t length = 1; length < longest; length += 1 + length / 6) {
      check_reductions(loops->reduce_rows, TypeParam::kType, this->draw(6 * length - 1),
                       {length, 2, 0}, {3, 2 * length, 1});
    }
  }
}

TYPED_TEST(Loops, CopiesFollowAnyStrides) {
  for (const Kernels* loops : host_targets()) {
    for (const int64_t rows : {1, 5, 19, 70}) {
      for (const int64_t columns : {1, 3, 9, 18, 31, 130}) {
        for (const Strides from : {Strides{1, rows},
                                   {columns, 1},
                                   {columns + 2, 1},
                                   {2 * columns, 2},
                                   {3 * columns, 3},
                                   {1, 1},
                                   {1, 0},
                                   {0, 1}}) {
          const auto in = this->draw((rows - 1) * from.row + (columns - 1) * from.column + 1);
          auto out = this->draw(rows * columns);
          loops->copy(sizeof(in[0]), out.data(), {columns, 1}, in.data(), from, rows, columns);
          for (int64_t i = 0; i < rows * columns; ++i) {
            ASSERT_TRUE(same(out[i], in[i / columns * from.row + i % columns * from.column]));
          }
        }
      }
    }
  }
}

template <class E>
using FloatLoops = Loops<E>;
using Floats =
    testing::Types<Element<c10::Half, Type::kFloat16>, Element<c10::BFloat16, Type::kBFloat16>,
                   Element<float, Type::kFloat32>, Element<double, Type::kFloat64>>;
TYPED_TEST_SUITE(FloatLoops, Floats);

template <class Weight>
void check_dot_products(const Kernels& loops, Type type) {
  constexpr int64_t kRows = 7;
  constexpr int64_t kColumns = 2 * kDotColumnUnit;
  constexpr int64_t kLength = 3 * kDotLengthUnit;
  std::vector<float> activations(kRows * kLength);
  std::vector<Weight> weights(kColumns * kLength);
  std::ranges::generate(activations, [n = 0]() mutable { return ++n % 13 - 6; });
  std::ranges::generate(weights, [n = 0]() mutable { return static_cast<float>(++n % 11) / 4; });
  std::vector<float> out(kRows * kColumns);
  loops.dot_products({type, activations.data(), weights.data(), kLength, out.data(), kColumns,
                      kRows, kColumns, kLength});
  for (int64_t i = 0; i < kRows * kColumns; ++i) {
    const float* row = &activations[i / kColumns * kLength];
    ASSERT_EQ(out[i],
              std::inner_product(row, row + kLength, &weights[i % kColumns * kLength], 0.0F));
  }
}

TEST(DotProducts, AreExactOnSmallNumbers) {
  if (host_targets()[1]->dot_products == nullptr) {
    GTEST_SKIP() << "Only AVX2 and AVX-512 have this loop";
  }
  for (const Kernels* loops : host_targets()) {
    if (loops->dot_products != nullptr) {
      check_dot_products<c10::Half>(*loops, Type::kFloat16);
      check_dot_products<c10::BFloat16>(*loops, Type::kBFloat16);
    }
  }
}

TYPED_TEST(FloatLoops, ClassifyAtTheLongestStep) {
  const int64_t step = longest_step(sizeof(typename TypeParam::Value));
  for (const Kernels* loops : host_targets()) {
    for (int64_t count = 1; count < 200; ++count) {
      const auto in = this->draw((count - 1) * step + 1);
      std::vector<char> nan(count);
      loops->classify(
          TypeParam::kType, FloatClass::kNan,
          {.rows = 1, .columns = count, .out = nan.data(), .inputs = {{in.data(), 0, step}}});
      for (int64_t i = 0; i < count; ++i) {
        ASSERT_EQ(nan[i] != 0, std::isnan(static_cast<double>(in[i * step])));
      }
    }
  }
}

TEST(RandomWords, AreEveryOtherOutputOfSplitMix64) {
  constexpr uint64_t kGamma = 0x9E3779B97F4A7C15;
  for (const Kernels* loops : host_targets()) {
    std::vector<uint64_t> words(37);
    loops->random_words(kGamma, words.data(), 37);
    // The first and third outputs of Vigna's splitmix64.c from a state of zero.
    EXPECT_EQ(words[0], 0xE220A8397B1DCDAF);
    EXPECT_EQ(words[1], 0x06C45D188009454FU);
    EXPECT_EQ(words[36], split_mix(73 * kGamma));
  }
}

TYPED_TEST(FloatLoops, ClassifyScanAndSaturate) {
  for (const Kernels* loops : host_targets()) {
    for (int64_t count = 1; count < 5000; count += 1 + count / 16) {
      const auto in = this->draw(count);
      std::vector<char> finite(count);
      loops->classify(
          TypeParam::kType, FloatClass::kFinite,
          {.rows = 1, .columns = count, .out = finite.data(), .inputs = {{in.data(), 0, 1}}});
      auto saturated = in;
      loops->saturate(TypeParam::kType, saturated.data(), count);
      double peak = 0;
      for (int64_t i = 0; i < count; ++i) {
        const double value = in[i];
        ASSERT_EQ(finite[i] != 0, std::isfinite(value));
        ASSERT_EQ(saturated[i], this->saturated(value));
        peak = std::isnan(value) ? INFINITY : std::max(peak, std::abs(value));
      }
      ASSERT_EQ(loops->peak_magnitude(TypeParam::kType, in.data(), count), peak);
    }
  }
}

}  // namespace
}  // namespace npu_sim::simd
