#include "chip/settings.h"

#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <stdexcept>

#include "chip/text.h"

namespace npu_sim::chip {
namespace {

// Parses a leading number and drops it from `text`.
template <class Number, class... Format>
std::optional<Number> take_number(std::string_view& text, Format... format) {
  Number value{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value, format...);
  if (error != std::errc{}) {
    return std::nullopt;
  }
  text = {end, text.end()};
  return value;
}

// Memory is sold in binary units, so G, GB and GiB all mean 2^30.
std::optional<double> unit_bytes(std::string_view typed) {
  const std::string unit = lower(trim(typed));
  if (unit.empty() || unit == "b") {
    return 1;
  }
  const size_t power = std::string_view("kmgt").find(unit[0]);
  const std::string tail = unit.substr(1);
  if (power == std::string_view::npos ||
      !(tail.empty() || tail == "b" || tail == "i" || tail == "ib")) {
    return std::nullopt;
  }
  return std::pow(1024.0, power + 1);
}

// One of our own settings. An empty value counts as unset, as CI templates produce them.
template <class Parse>
auto read(const Environment& environment, const char* name, Parse parse) {
  const char* value = environment(name);
  return value == nullptr || trim(value).empty() ? std::nullopt : std::optional(parse(value, name));
}

std::optional<std::string> read_raw(const Environment& environment, const char* name) {
  const char* value = environment(name);
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

// The runtime cuts the list at the first thing it cannot use, and sees no card in an unsorted one.
int count_visible(std::string_view list, int installed) {
  int count = 0;
  int previous = -1;
  while (!list.starts_with('-')) {
    const auto id = take_number<int>(list);
    if (!id || *id >= installed) {
      break;
    }
    if (*id <= previous) {
      return 0;
    }
    previous = *id;
    ++count;
    if (!list.starts_with(',')) {
      break;
    }
    list.remove_prefix(1);
  }
  return count;
}

// torch_npu uses strtol, so "true" is 0.
bool read_as_torch_npu(const char* name, const std::optional<std::string>& value, bool unset,
                       std::vector<std::string>& warnings) {
  if (!value) {
    return unset;
  }
  const bool on = std::strtol(value->c_str(), nullptr, 10) != 0;
  if (trim(*value) != "0" && trim(*value) != "1") {
    warnings.push_back(describe(name, *value) + " is neither 0 nor 1; torch_npu reads it as " +
                       (on ? "1." : "0."));
  }
  return on;
}

}  // namespace

int parse_card_count(std::string_view typed, std::string_view setting) {
  std::string_view text = trim(typed);
  const auto count = take_number<int>(text);
  if (!count || !text.empty() || *count < 1 || *count > kMaxCards) {
    throw std::invalid_argument(describe(setting, typed) + " must be a whole number from 1 to " +
                                std::to_string(kMaxCards) + ".");
  }
  return *count;
}

uint64_t parse_memory(std::string_view typed, std::string_view setting) {
  constexpr double kLeast = 1024;
  constexpr double kMost = 1024.0 * 1024 * kGiB;
  std::string_view text = trim(typed);
  const auto amount = take_number<double>(text, std::chars_format::fixed);
  const double bytes = amount.value_or(0) * unit_bytes(text).value_or(0);
  if (std::isnan(bytes) || bytes < kLeast || bytes > kMost) {
    throw std::invalid_argument(describe(setting, typed) +
                                " must be a size from 1KiB to 1024TiB, such as 512MiB, 2GiB or "
                                "1.5G. A number without a unit is bytes.");
  }
  return static_cast<uint64_t>(bytes);
}

bool parse_switch(std::string_view typed, std::string_view setting) {
  const std::string word = lower(trim(typed));
  for (const auto& [off, on] :
       {std::array{"0", "1"}, {"false", "true"}, {"no", "yes"}, {"off", "on"}}) {
    if (word == off || word == on) {
      return word == on;
    }
  }
  throw std::invalid_argument(describe(setting, typed) +
                              " must be 0 or 1 (or false/true, no/yes, off/on).");
}

int read_visible_cards(const Environment& environment) {
  const auto installed = read(environment, "NPU_SIM_DEVICES", parse_card_count);
  const char* list = environment("ASCEND_RT_VISIBLE_DEVICES");
  // A program that names its cards was written for a machine that has them.
  return list == nullptr ? installed.value_or(1)
                         : count_visible(list, installed.value_or(kMaxCards));
}

Settings read_settings(const Environment& environment) {
  return {
      .chip = read(environment, "NPU_SIM_SOC", find_chip).value_or(find_chip("Ascend950", "")),
      .visible_cards = read_visible_cards(environment),
      .memory = read(environment, "NPU_SIM_MEMORY", parse_memory),
      .strict = read(environment, "NPU_SIM_STRICT", parse_switch).value_or(true),
      .inf_nan_enable = read_raw(environment, "INF_NAN_MODE_ENABLE"),
      .inf_nan_force_disable = read_raw(environment, "INF_NAN_MODE_FORCE_DISABLE"),
  };
}

Mode choose_mode(const Chip& chip, const Settings& settings) {
  Mode mode{.saturate = chip.family->modes == Modes::kSaturationOnly, .warnings = {}};
  if (chip.family->modes != Modes::kEither) {
    return mode;
  }
  mode.saturate = read_as_torch_npu("INF_NAN_MODE_FORCE_DISABLE", settings.inf_nan_force_disable,
                                    false, mode.warnings);
  if (!read_as_torch_npu("INF_NAN_MODE_ENABLE", settings.inf_nan_enable, true, mode.warnings) &&
      !mode.saturate) {
    std::string message =
        "INF_NAN_MODE_ENABLE shouldn't be set to 0 on the current device. If you want to disable "
        "inf-nan mode, please export INF_NAN_MODE_FORCE_DISABLE=1";
    for (const std::string& warning : mode.warnings) {
      message += "\n" + warning;
    }
    throw std::invalid_argument(message);
  }
  return mode;
}

}  // namespace npu_sim::chip
