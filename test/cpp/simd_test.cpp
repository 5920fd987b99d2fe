// Each instruction set's loops against scalar formulas. Buffers have their exact size, so that
// AddressSanitizer sees any stray access in a vector tail.
#include "simd/simd.h"

#include <ATen/Version.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>
#include <vector>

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

  std::vector<T> draw(int64_t count) {
    const std::array<float, 4> specials{NAN, INFINITY, -INFINITY, -0.0F};
    const uint32_t rarity = 1 + (random_() % (4 * count));
    std::vector<T> values(count);
    for (T& value : values) {
      const int number = static_cast<int>(random_() % 200) - 100;
      value = kFloat && random_() % rarity == 0 ? static_cast<T>(specials[random_() % 4])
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

TYPED_TEST(Loops, ClampAtEveryLength) {
  for (const Kernels* loops : host_targets()) {
    for (int64_t count = 1; count < 200; ++count) {
      const bool repeated = count % 3 == 0;
      const auto x = this->draw(count);
      const auto low = this->draw(repeated ? 1 : count);
      const auto high = this->draw(repeated ? 1 : count);
      auto out = x;
      loops->select(TypeParam::kType, Selection::kClamp,
                    {.rows = 1,
                     .columns = count,
                     .out = out.data(),
                     .exceeds_cache = count % 2 == 0,
                     .inputs = {{out.data(), 0, false},
                                {low.data(), 0, repeated},
                                {high.data(), 0, repeated}}},
                    /*saturate=*/false);
      for (int64_t i = 0; i < count; ++i) {
        const double floor = low[repeated ? 0 : i];
        const double ceiling = high[repeated ? 0 : i];
        const double raised = beats(Extreme::kMax, floor, x[i]) ? floor : static_cast<double>(x[i]);
        ASSERT_TRUE(same(out[i], beats(Extreme::kMin, ceiling, raised) ? ceiling : raised))
            << count;
      }
    }
  }
}

TYPED_TEST(Loops, BothReductionsAgreeWithAScan) {
  for (const Kernels* loops : host_targets()) {
    for (const auto reduce : {loops->reduce_rows, loops->reduce_columns}) {
      for (int64_t length = 1; length < 127; length += 1 + length / 8) {
        for (const int64_t lines : {1, 3, 17, 70}) {
          const auto in = this->draw(length * lines);
          const bool along_rows = (length + lines) % 2 == 0;
          const Extreme extreme = length % 3 == 0 ? Extreme::kMin : Extreme::kMax;
          const Axis reduced{length, along_rows ? 1 : lines, 0};
          const Axis kept{lines, along_rows ? length : 1, 1};
          auto values = this->draw(lines);
          std::vector<int64_t> indices(lines);
          reduce({TypeParam::kType,
                  Fold::kIndexed,
                  extreme,
                  in.data(),
                  values.data(),
                  indices.data(),
                  reduced,
                  kept,
                  {1, 0, 0}});
          for (int64_t line = 0; line < lines; ++line) {
            const auto at = [&](int64_t i) -> double {
              return in[line * kept.in_stride + i * reduced.in_stride];
            };
            int64_t best = 0;
            for (int64_t i = 1; i < length; ++i) {
              best = beats(extreme, at(i), at(best)) ? i : best;
            }
            ASSERT_EQ(indices[line], best) << length << " x " << lines;
            ASSERT_TRUE(same(values[line], at(best)));
          }
        }
      }
    }
  }
}

TYPED_TEST(Loops, CopiesFollowAnyStrides) {
  for (const Kernels* loops : host_targets()) {
    for (const int64_t rows : {1, 5, 19, 70}) {
      for (const int64_t columns : {1, 3, 18, 130}) {
        for (const Strides from :
             {Strides{1, rows}, {columns, 1}, {columns + 2, 1}, {3 * columns, 3}, {1, 0}, {0, 1}}) {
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

TYPED_TEST(FloatLoops, ClassifyScanAndSaturate) {
  const double largest = std::numeric_limits<typename TypeParam::Value>::max();
  for (const Kernels* loops : host_targets()) {
    for (int64_t count = 1; count < 5000; count += 1 + count / 16) {
      const auto in = this->draw(count);
      std::vector<char> finite(count);
      loops->classify(
          TypeParam::kType, FloatClass::kFinite,
          {.rows = 1, .columns = count, .out = finite.data(), .inputs = {{in.data(), 0, false}}});
      auto saturated = in;
      loops->saturate(TypeParam::kType, saturated.data(), count);
      double peak = 0;
      for (int64_t i = 0; i < count; ++i) {
        const double value = in[i];
        ASSERT_EQ(finite[i] != 0, std::isfinite(value));
        ASSERT_EQ(saturated[i], std::isnan(value) ? 0 : std::clamp(value, -largest, largest));
        peak = std::isnan(value) ? INFINITY : std::max(peak, std::abs(value));
      }
      ASSERT_EQ(loops->peak_magnitude(TypeParam::kType, in.data(), count), peak);
    }
  }
}

}  // namespace
}  // namespace npu_sim::simd
