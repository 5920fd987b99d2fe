#include "runtime/rules.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <vector>

#include "chip/settings.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/overflow_flag.h"

namespace npu_sim::runtime {
namespace {

struct State {
  chip::Settings settings;
  std::list<Rules> known;  // Never shrinks: an op on another thread may still be reading one.
  const Rules* base = nullptr;
  std::vector<std::pair<const ChipOverride*, const Rules*>> overrides;

  const Rules* intern(const chip::Chip& chip, bool saturate, bool strict) {
    const auto found = std::ranges::find_if(known, [&](const Rules& rules) {
      return rules.chip.name == chip.name && rules.saturate == saturate && rules.strict == strict;
    });
    return found != known.end()
               ? &*found
               : &known.emplace_back(Rules{chip, saturate, strict,
                                           settings.memory.value_or(chip.memory_or_assumed())});
  }

  void publish() const {
    detail::active_rules = overrides.empty() ? base : overrides.back().second;
  }
};

State* state = nullptr;  // Set once, before the first rules are published.

// A bad setting is a RuntimeError wherever it surfaces, as in torch_npu.
template <class Read>
auto from_environment(const Read& read) {
  try {
    return read();
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK(false, error.what());
  }
}

void warn_once_each(const std::vector<std::string>& warnings) {
  static std::atomic<bool> warned = false;
  if (!warnings.empty() && !warned.exchange(true)) {
    for (const std::string& warning : warnings) {
      TORCH_WARN(warning);
    }
  }
}

}  // namespace

std::atomic<const Rules*> detail::active_rules = nullptr;

const Rules& detail::initialize() {
  const auto settings = from_environment([] { return chip::read_settings(std::getenv); });
  const auto mode = from_environment([&] { return chip::choose_mode(settings.chip, settings); });
  {
    const std::scoped_lock lock(fork_safe_mutex<State>());
    if (state == nullptr) {
      state = new State{.settings = settings};
      state->base = state->intern(settings.chip, mode.saturate, settings.strict);
      state->publish();
    }
  }
  warn_once_each(mode.warnings);
  return *active_rules;
}

int card_count() {
  return is_initialized() ? state->settings.visible_cards
                          : from_environment([] { return chip::read_visible_cards(std::getenv); });
}

ChipOverride::ChipOverride(std::string_view name, std::optional<bool> saturate,
                           std::optional<bool> strict) {
  const chip::Chip chip = chip::find_chip(name, "use_chip name");
  const bool outer_strict = rules().strict;
  if (!saturate) {
    const auto mode = from_environment([&] { return chip::choose_mode(chip, state->settings); });
    warn_once_each(mode.warnings);
    saturate = mode.saturate;
  }
  const auto lacking = *saturate ? chip::Modes::kInfNanOnly : chip::Modes::kSaturationOnly;
  TORCH_CHECK_VALUE(chip.family->modes != lacking, chip.name, " has no ",
                    *saturate ? "saturation" : "INF_NAN",
                    " mode, so saturate=", *saturate ? "True" : "False",
                    " is not possible. A2 and A3 have both modes.");

  const std::scoped_lock lock(fork_safe_mutex<State>());
  state->overrides.emplace_back(this,
                                state->intern(chip, *saturate, strict.value_or(outer_strict)));
  outer_overflow_flags_ = exchange_overflow_flags(0);
  state->publish();
}

ChipOverride::~ChipOverride() {
  const std::scoped_lock lock(fork_safe_mutex<State>());
  std::erase_if(state->overrides, [this](const auto& entry) { return entry.first == this; });
  exchange_overflow_flags(outer_overflow_flags_);
  state->publish();
}

}  // namespace npu_sim::runtime
