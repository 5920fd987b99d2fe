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

  // Turns integers of the upward order into signed ones, and back. Only bytes may be unsigned, so
  // for the rest this compiles to nothing.
  template <class V>
  [[nodiscard]] NPU_SIM_INLINE V as_signed(V bits) const {
    return bits ^ (sizeof(Lane) == 1 ? flip : Lane{0});
  }

  template <class V>
  [[nodiscard]] NPU_SIM_INLINE auto is_nan(V bits) const {
    return (bits & kMagnitude) > infinity;
  }

  // One less than the bits of an infinity is the largest finite value of that sign.
  template <class V>
  [[nodiscard]] NPU_SIM_INLINE V saturated(V bits) const {
    const V magnitude = bits & kMagnitude;
    const V clipped = smaller(magnitude, splat<V>(infinity - 1)) | (bits & kSign);
    return magnitude > infinity ? V{} : clipped;
  }

  // Of two floats, the one with the larger ordinal is further toward the extreme, or NaN. Zeros
  // tie. The offset puts the far infinity at the bottom, and so wraps the NaNs past it to the top.
  template <Extreme kExtreme, class V>
  [[nodiscard]] NPU_SIM_INLINE V ordinal(V bits) const {
    const auto value = as<UnsignedOf<V>>(twos_complement(bits));
    return as<V>(kExtreme == Extreme::kMax ? offset() + value : offset() - value);
  }

  // An ordinal for any type, in the direction of `flip`, under which all NaNs tie too.
  template <class V>
  [[nodiscard]] NPU_SIM_INLINE V rank(V bits) const {
    if constexpr (kFloat) {
      return smaller(ordinal<Extreme::kMax>(bits ^ flip), splat<V>(nan_rank()));
    } else {
      return bits ^ flip;
    }
  }

  // The bits of a rank; for zero and NaN, one of the patterns that have it.
  template <class V>
  [[nodiscard]] NPU_SIM_INLINE V from_rank(V rank) const {
    if constexpr (kFloat) {
      return twos_complement(as<V>(as<UnsignedOf<V>>(rank) - offset())) ^ flip;
    } else {
      return rank ^ flip;
    }
  }

  [[nodiscard]] NPU_SIM_INLINE Lane zero_rank() const { return static_cast<Lane>(offset()); }
  [[nodiscard]] NPU_SIM_INLINE Lane nan_rank() const {
    return static_cast<Lane>(offset() + infinity + 1);
  }

 private:
  [[nodiscard]] NPU_SIM_INLINE auto offset() const {
    return static_cast<std::make_unsigned_t<Lane>>(infinity | kSign);
  }

  // From sign and magnitude, and back.
  template <class V>
  NPU_SIM_INLINE static V twos_complement(V bits) {
    return absolute(bits) ^ (bits & kSign);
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
