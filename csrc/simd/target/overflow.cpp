// Finds and replaces Inf and NaN, and unscales or rounds values while looking for them.
#include "simd/target/entry_points.h"
#include "simd/target/order.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

template <class O>
typename O::Lane peak_bits(const typename O::Lane* data, int64_t count) {
  return with_fitting_vector<typename O::Lane>(count, [&]<class V>() {
    constexpr int64_t kLanes = kLanesOf<V>;
    const auto magnitude = [&](int64_t at) { return load<V>(data + at) & O::kMagnitude; };
    V peak = magnitude(count - kLanes);
    int64_t at = 0;
    for (; at + 4 * kLanes <= count; at += 4 * kLanes) {
      peak = larger(peak, larger(larger(magnitude(at), magnitude(at + kLanes)),
                                 larger(magnitude(at + 2 * kLanes), magnitude(at + 3 * kLanes))));
    }
    for (; at + kLanes <= count; at += kLanes) {
      peak = larger(peak, magnitude(at));
    }
    return largest_lane(peak);
  });
}

// Conversions without branches, so that the loops around them vectorise.
struct Float16 {
  using Lane = int16_t;
  static constexpr int32_t kExponentShift = (127 - 15) << 23;

  NPU_SIM_INLINE static float widen(Lane bits) {
    const int32_t magnitude = bits & INT16_MAX;
    const int32_t rebias = magnitude < kFloat16Infinity ? kExponentShift : 2 * kExponentShift;
    const auto subnormal = as<int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return as<float>((magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias) |
                     (bits & INT32_MIN));
  }

  NPU_SIM_INLINE static Lane narrow(float value) {
    const int32_t magnitude = as<int32_t>(value) & INT32_MAX;
    // Adding 0.5 leaves exactly the subnormal's bits, rounded, at the bottom of the mantissa.
    const int32_t subnormal = as<int32_t>(as<float>(magnitude) + 0.5F) - as<int32_t>(0.5F);
    const int32_t normal = (magnitude - kExponentShift + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    int32_t bits =
        magnitude < as<int32_t>(0x1p-14F) ? subnormal : smaller<int32_t>(normal, kFloat16Infinity);
    bits = magnitude > kFloat32Infinity ? INT16_MAX : bits;
    return static_cast<Lane>(bits | ((as<int32_t>(value) >> 16) & INT16_MIN));
  }
};

struct BFloat16 {
  using Lane = int16_t;

  NPU_SIM_INLINE static float widen(Lane bits) { return as<float>(int32_t{bits} << 16); }

  NPU_SIM_INLINE static Lane narrow(float value) {
    const auto bits = as<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return static_cast<Lane>((bits & INT32_MAX) > kFloat32Infinity ? INT16_MAX : rounded);
  }
};

template <class LaneType, class Float>
struct NativeFloat {
  using Lane = LaneType;
  NPU_SIM_INLINE static Float widen(Lane bits) { return as<Float>(bits); }
  NPU_SIM_INLINE static Lane narrow(Float value) { return as<Lane>(value); }
};

template <class Body>
NPU_SIM_INLINE auto with_format(Type type, const Body& body) {
  return with_float_order(type, [&]<class O>(O order) {
    using Lane = typename O::Lane;
    if constexpr (sizeof(Lane) == 2) {
      return type == Type::kFloat16 ? body(order, Float16{}) : body(order, BFloat16{});
    } else {
      return body(order, NativeFloat<Lane, std::conditional_t<sizeof(Lane) == 4, float, double>>{});
    }
  });
}

}  // namespace

double peak_magnitude(Type type, const void* data, int64_t count) {
  return with_format(type, [&]<class O, class Format>(O order, Format) -> double {
    const auto* lanes = static_cast<const typename O::Lane*>(data);
    return Format::widen(smaller(peak_bits<O>(lanes, count), order.infinity));
  });
}

void saturate(Type type, void* data, int64_t count) {
  with_float_order(type, [&]<class O>(O order) {
    using Lane = typename O::Lane;
    constexpr int64_t kBlock = 4096 / sizeof(Lane);
    for (int64_t start = 0; start < count; start += kBlock) {
      Lane* block = static_cast<Lane*>(data) + start;
      const int64_t size = smaller(kBlock, count - start);
      if (peak_bits<O>(block, size) < order.infinity) {
        continue;
      }
      with_fitting_vector<Lane>(size, [&]<class V>() {
        for (int64_t next = 0; next < size; next += kLanesOf<V>) {
          Lane* lanes = block + smaller(next, size - kLanesOf<V>);
          store(lanes, order.saturated(load<V>(lanes)));
        }
      });
    }
  });
}

bool unscale(Type type, void* data, int64_t count, float factor) {
  return with_format(type, [=]<class O, class Format>(O order, Format) {
    using Lane = typename O::Lane;
    auto* lanes = static_cast<Lane*>(data);
    Lane peak = 0;
    for (int64_t i = 0; i < count; ++i) {
      peak = larger<Lane>(peak, lanes[i] & O::kMagnitude);
      lanes[i] = Format::narrow(Format::widen(lanes[i]) * factor);
    }
    return peak < order.infinity;
  });
}

bool round(float* out, const float* in, int64_t count, int bits) {
  const auto each = [=](const auto& rounded) {
    int32_t peak = 0;
    for (int64_t i = 0; i < count; ++i) {
      const float value = rounded(in[i]);
      peak = larger(peak, as<int32_t>(value) & INT32_MAX);
      out[i] = value;
    }
    return peak < kFloat32Infinity;
  };
  if (bits == kFloat16Range) {
    return each([](float value) { return Float16::widen(Float16::narrow(value)); });
  }
  // Ties go away from zero, as in the vendor's references.
  const uint32_t unit = 1U << (23 - bits);
  return each([=](float value) {
    const bool is_nan = (as<int32_t>(value) & INT32_MAX) > kFloat32Infinity;
    return is_nan ? value : as<float>((as<uint32_t>(value) + unit / 2) & -unit);
  });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
