// The chip and mode in force. They are process-wide, so that every thread sees the same chip.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string_view>

#include "chip/chip.h"

namespace npu_sim::runtime {

struct Rules {
  chip::Chip chip;
  bool saturate;
  bool strict;
  uint64_t capacity;  // Bytes per card.
};

namespace detail {
extern std::atomic<const Rules*> active_rules;
const Rules& initialize();
}  // namespace detail

// The first call reads the settings. The result stays valid for the life of the process.
inline const Rules& rules() {
  const Rules* active = detail::active_rules.load(std::memory_order_acquire);
  return active != nullptr ? *active : detail::initialize();
}

inline bool is_initialized() { return detail::active_rules.load() != nullptr; }

// Notes that the process has used a card, after which a forked child cannot.
void mark_in_use();
bool in_bad_fork();

// Does not initialise the device: until then it reads the environment on every call.
int card_count();

// Another chip for as long as this object lives. The newest live override wins.
class ChipOverride {
 public:
  ChipOverride(std::string_view name, std::optional<bool> saturate, std::optional<bool> strict);
  ~ChipOverride();
  ChipOverride(const ChipOverride&) = delete;
  ChipOverride& operator=(const ChipOverride&) = delete;
};

}  // namespace npu_sim::runtime
