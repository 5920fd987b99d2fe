// The compiler's vector types at this target's width.
//
// Every file in this folder is compiled once per instruction set, inside its own namespace. They
// call no function template of the standard library: the linker keeps one copy of those, and it
// could be the AVX-512 one.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "simd/simd.h"

// With a sanitizer's checks in each copy, so much inlining takes minutes to compile.
#ifdef NPU_SIM_SANITIZED
#define NPU_SIM_INLINED
#else
#define NPU_SIM_INLINED __attribute__((always_inline))
#endif
#define NPU_SIM_INLINE NPU_SIM_INLINED inline

namespace npu_sim::simd::NPU_SIM_TARGET {

#ifdef __AVX512BW__
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class Lane, int kLanes>
struct VectorType {
  using type [[gnu::vector_size(sizeof(Lane) * kLanes)]] = Lane;
};

template <class Lane, int kLanes>
using Vector = typename VectorType<Lane, kLanes>::type;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <class V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(LaneOf<V>);

template <class V>
using UnsignedOf = Vector<std::make_unsigned_t<LaneOf<V>>, kLanesOf<V>>;

template <class Lane>
inline constexpr int kFullLanes = kVectorBytes / sizeof(Lane);

template <class V>
NPU_SIM_INLINE V load(const void* from) {
  V vector;
  std::memcpy(&vector, from, sizeof(V));
  return vector;
}

// The compiler would repeat the load in each instruction that uses it, as if loads were free.
template <class V>
NPU_SIM_INLINE V load_once(const void* from) {
  V vector = load<V>(from);
#ifdef __AVX2__
  if constexpr (sizeof(V) >= 16) {
    asm("" : "+v"(vector));
  }
#endif
  return vector;
}

template <class V>
NPU_SIM_INLINE void store(void* to, V vector) {
  std::memcpy(to, &vector, sizeof(V));
}

template <class To, class From>
NPU_SIM_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

// How far ahead of a loop its input is asked for.
inline constexpr int64_t kPrefetchBytes = 4096;

// A non-temporal store skips the cache, and so saves reading the line first. It needs a whole,
// aligned vector, and publish_stores() before another thread reads the result.
template <class V>
NPU_SIM_INLINE void store(void* to, V vector, [[maybe_unused]] bool skips_cache) {
#ifdef __x86_64__
  if constexpr (sizeof(V) == kVectorBytes) {
    if (skips_cache) {
#ifdef __AVX512BW__
      _mm512_stream_si512(static_cast<__m512i*>(to), as<__m512i>(vector));
#elif defined(__AVX2__)
      _mm256_stream_si256(static_cast<__m256i*>(to), as<__m256i>(vector));
#else
      _mm_stream_si128(static_cast<__m128i*>(to), as<__m128i>(vector));
#endif
      return;
    }
  }
#endif
  store(to, vector);
}

inline void publish_stores([[maybe_unused]] bool skipped_cache) {
#ifdef __x86_64__
  if (skipped_cache) {
    _mm_sfence();
  }
#endif
}

// Elements from `data` to the next address that is a multiple of a V: from 1 to a whole V.
template <class V, class Element>
NPU_SIM_INLINE int64_t to_next_vector(const Element* data) {
  return (sizeof(V) - reinterpret_cast<uintptr_t>(data) % sizeof(V)) / sizeof(Element);
}

template <class V>
NPU_SIM_INLINE V splat(LaneOf<V> value) {
  return V{} + value;
}

template <class T>
NPU_SIM_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
NPU_SIM_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// Of two float vectors, the lanes of a that are strictly more extreme, and otherwise those of b.
// On x86 that is one instruction, which the compiler does not find.
template <Extreme kExtreme, class V>
NPU_SIM_INLINE V first_if_beyond(V a, V b) {
#ifdef __AVX2__
  if constexpr (sizeof(V) >= 16) {
    V result;
    if constexpr (kExtreme == Extreme::kMax && sizeof(LaneOf<V>) == 4) {
      asm("vmaxps %2, %1, %0" : "=v"(result) : "v"(a), "vm"(b));
    } else if constexpr (kExtreme == Extreme::kMax) {
      asm("vmaxpd %2, %1, %0" : "=v"(result) : "v"(a), "vm"(b));
    } else if constexpr (sizeof(LaneOf<V>) == 4) {
      asm("vminps %2, %1, %0" : "=v"(result) : "v"(a), "vm"(b));
    } else {
      asm("vminpd %2, %1, %0" : "=v"(result) : "v"(a), "vm"(b));
    }
    return result;
  }
#endif
  return kExtreme == Extreme::kMax ? larger(a, b) : smaller(a, b);
}

// The lowest value has no opposite, and stays as it is.
template <class V>
NPU_SIM_INLINE V absolute(V vector) {
  const auto bits = as<UnsignedOf<V>>(vector);
  return as<V>(smaller(bits, -bits));
}

template <class V>
NPU_SIM_INLINE V lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return V{kLane...};
  }(std::make_integer_sequence<int, kLanesOf<V>>{});
}

// Lane i of the result is lane `picks[i] % (2 * lanes)` of a followed by b.
template <class V>
NPU_SIM_INLINE V pick_lanes(V a, V b, V picks) {
#ifdef __clang__
  V result;
  for (int i = 0; i < kLanesOf<V>; ++i) {
    result[i] = ((picks[i] & kLanesOf<V>) == 0 ? a : b)[picks[i] & (kLanesOf<V> - 1)];
  }
  return result;
#else
  return __builtin_shuffle(a, b, picks);
#endif
}

template <class V, int kLive = kLanesOf<V>>
NPU_SIM_INLINE LaneOf<V> largest_lane(V vector) {
  if constexpr (kLive == 1) {
    return vector[0];
  } else if constexpr (sizeof(V) > 16) {
    return []<int... kLane>(V whole, std::integer_sequence<int, kLane...>) {
      using Half = Vector<LaneOf<V>, sizeof...(kLane)>;
      return largest_lane(larger(Half{whole[kLane]...}, Half{whole[kLane + sizeof...(kLane)]...}));
    }(vector, std::make_integer_sequence<int, kLanesOf<V> / 2>{});
  } else {
    const V partners = lane_numbers<V>() ^ (kLive / 2);
    return largest_lane<V, kLive / 2>(larger(vector, pick_lanes(vector, vector, partners)));
  }
}

// Whether a comparison holds in any lane.
template <class V>
NPU_SIM_INLINE bool any_lane(V holds) {
  if constexpr (sizeof(V) < 16) {
    return holds[0] != 0;
  } else {
    using Words = Vector<uint32_t, sizeof(V) / 4>;
    return largest_lane(as<Words>(holds)) != 0;
  }
}

// Calls body.operator()<V>() with the widest vector of which `count` elements fill at least one.
// Loops then finish with a vector that overlaps the one before it, and need no scalar tail.
template <class Lane, int kLanes = kFullLanes<Lane>, class Body>
NPU_SIM_INLINE auto with_fitting_vector(int64_t count, const Body& body) {
  if constexpr (kLanes * sizeof(Lane) < 16) {
    return body.template operator()<Vector<Lane, 1>>();
  } else {
    if (count >= kLanes) {
      return body.template operator()<Vector<Lane, kLanes>>();
    }
    return with_fitting_vector<Lane, kLanes / 2>(count, body);
  }
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
