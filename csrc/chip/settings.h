// Reads the environment's settings. Bad values throw std::invalid_argument.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chip/chip.h"

namespace npu_sim::chip {

inline constexpr int kMaxCards = 64;

// Returns a variable's value, or null if it is unset.
using Environment = std::function<const char*(const char*)>;

struct Settings {
  Chip chip;
  int visible_cards;
  std::optional<uint64_t> memory;
  bool strict;
  // Kept as text, because only some chips read them.
  std::optional<std::string> inf_nan_enable;
  std::optional<std::string> inf_nan_force_disable;
};

struct Mode {
  bool saturate;
  std::vector<std::string> warnings;
};

int parse_card_count(std::string_view typed, std::string_view setting);
uint64_t parse_memory(std::string_view typed, std::string_view setting);
bool parse_switch(std::string_view typed, std::string_view setting);

int read_visible_cards(const Environment& environment);
Settings read_settings(const Environment& environment);

// The mode that torch_npu would choose for `chip` under the two INF_NAN variables.
Mode choose_mode(const Chip& chip, const Settings& settings);

}  // namespace npu_sim::chip
