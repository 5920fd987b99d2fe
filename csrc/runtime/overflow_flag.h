// Each card's sticky overflow flag.
#pragma once

#include <atomic>
#include <cstdint>

namespace npu_sim::runtime {

namespace detail {
inline std::atomic<uint64_t> overflow_flags = 0;  // One bit per card.
}

inline bool overflow_flag(int card) { return (detail::overflow_flags >> card & 1) != 0; }

inline void set_overflow_flag(int card) { detail::overflow_flags |= uint64_t{1} << card; }

// Returns whether it was set.
inline bool clear_overflow_flag(int card) {
  return (detail::overflow_flags.fetch_and(~(uint64_t{1} << card)) >> card & 1) != 0;
}

inline uint64_t exchange_overflow_flags(uint64_t all_cards) {
  return detail::overflow_flags.exchange(all_cards);
}

}  // namespace npu_sim::runtime
