// Orders every element type as a signed integer of its width, so that one loop serves all types
// and both directions. A minimum is the maximum of the elements with some bits flipped.
#pragma once

#include <limits>

#include "simd/target/vector.h"

namespace npu_sim::simd::NPU_SIM_TARGET {

template <class LaneType, bool kIsFloat>
struct Order {
  using Lane = LaneType;
  static constexpr bool kFloat = kIsFloat;
  static constexpr Lane kSign = std::numeric_limits<Lane>::min();
  static constexpr Lane kMagnitude = std::numeric_limits<Lane>::max();

  Lane flip;      // XOR with this, and the wanted extreme is the maximum.
  Lane infinity;  // Floats only: the bits of +Inf.

  [[nodiscard]] NPU_SIM_INLINE Order toward(Extreme extreme) const {
    constexpr Lane kReverse = kFloat ? kSign : Lane{-1};
    return {static_cast<Lane>(extreme == Extreme::kMax ? flip : flip ^ kReverse), infinity};
  }

  template <class V>
  [[nodiscard]] NPU_SIM_INLINE auto is_nan(V bits) const {
    return (bits & kMagnitude) > infinity;
  }

  // One less than the bits of an infinity is the largest finite value of that sign.
  template <class V>
  [[nodiscard]] NPU_SIM_INLINE V saturated(V bits) const {
    const V clipped = (bits & kMagnitude) == infinity ? as<V>(as<UnsignedOf<V>>(bits) - 1) : bits;
    return is_nan(bits) ? V{} : clipped;
  }

  // A reversible key whose integer maximum is the extreme. The subtraction wraps negative NaNs
  // round to the top, where the positive ones already are.
  template <class V>
  [[nodiscard]] NPU_SIM_INLINE V key(V bits) const {
    if constexpr (kFloat) {
      return as<V>(as<UnsignedOf<V>>(mirror_negatives(bits ^ flip)) - nan_count());
    } else {
      return bits ^ flip;
    }
  }

  template <class V>
  [[nodiscard]] NPU_SIM_INLINE V from_key(V key) const {
    if constexpr (kFloat) {
      return mirror_negatives(as<V>(as<UnsignedOf<V>>(key) + nan_count())) ^ flip;
    } else {
      return key ^ flip;
    }
  }

  // Unlike keys, ranks tie where IEEE values do: both zeros are equal, and so are all NaNs.
  template <class V>
  [[nodiscard]] NPU_SIM_INLINE auto rank(V bits) const {
    if constexpr (!kFloat) {
      return bits ^ flip;
    } else if constexpr (sizeof(Lane) == 2) {
      const V magnitude = bits & kMagnitude;
      const V value = (bits ^ flip) < 0 ? -magnitude : magnitude;
      return magnitude > infinity ? splat<V>(kMagnitude) : value;
    } else {
      return as<Vector<std::conditional_t<sizeof(Lane) == 4, float, double>, kLanesOf<V>>>(bits ^
                                                                                           flip);
    }
  }

  // Whether one rank is strictly more extreme than another. NaN beats every number.
  template <class R>
  [[nodiscard]] NPU_SIM_INLINE static auto beats(R challenger, R holder) {
    if constexpr (std::is_floating_point_v<LaneOf<R>>) {
      return ~(challenger <= holder) & (holder == holder);  // NOLINT(misc-redundant-expression)
    } else {
      return challenger > holder;
    }
  }

 private:
  [[nodiscard]] NPU_SIM_INLINE auto nan_count() const {
    return static_cast<std::make_unsigned_t<Lane>>(kMagnitude - infinity);
  }

  template <class V>
  NPU_SIM_INLINE static V mirror_negatives(V bits) {
    return bits ^ ((bits >> (8 * sizeof(Lane) - 1)) & kMagnitude);
  }
};

inline constexpr int16_t kFloat16Infinity = 0x7C00;
inline constexpr int16_t kBFloat16Infinity = 0x7F80;
inline constexpr int32_t kFloat32Infinity = 0x7F800000;
inline constexpr int64_t kFloat64Infinity = 0x7FF0000000000000;

// Calls body(order) for a float type, with the order whose extreme is the maximum.
template <class Body>
NPU_SIM_INLINE auto with_float_order(Type type, const Body& body) {
  if (type == Type::kFloat32) {
    return body(Order<int32_t, true>{0, kFloat32Infinity});
  }
  if (type == Type::kFloat64) {
    return body(Order<int64_t, true>{0, kFloat64Infinity});
  }
  return body(
      Order<int16_t, true>{0, type == Type::kFloat16 ? kFloat16Infinity : kBFloat16Infinity});
}

template <class Body>
NPU_SIM_INLINE auto with_order(Type type, const Body& body) {
  switch (type) {
    case Type::kUInt8:
    case Type::kInt8:
      return body(Order<int8_t, false>{type == Type::kUInt8 ? int8_t{INT8_MIN} : int8_t{0}, 0});
    case Type::kInt16:
      return body(Order<int16_t, false>{});
    case Type::kInt32:
      return body(Order<int32_t, false>{});
    case Type::kInt64:
      return body(Order<int64_t, false>{});
    default:
      return with_float_order(type, body);
  }
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
