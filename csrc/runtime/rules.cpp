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

std::atomic<bool> forked_after_use = false;

struct Override {
  const ChipOverride* owner;
  const Rules* rules;
  uint64_t outer_overflow_flags;
};

struct RulesState {
  chip::Settings settings;
  std::list<Rules> known;  // Never shrinks: an op on another thread may still be reading one.
  const Rules* base = nullptr;
  std::vector<Override> overrides;

  const Rules* intern(const chip::Chip& chip, bool saturate, bool strict) {
    const auto found = std::ranges::find_if(known, [&](const Rules& rules) {
      return rules.chip.name == chip.name && rules.saturate == saturate && rules.strict == strict;
    });
    return found != known.end()
               ? &*found
               : &known.emplace_back(
                     Rules{chip, saturate, strict, settings.memory.value_or(chip.capacity())});
  }

  void publish() const {
    if (!forked_after_use) {
      detail::active_rules = overrides.empty() ? base : overrides.back().rules;
    }
  }
};

RulesState* state = nullptr;  // Set once, before the first rules are published.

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
  TORCH_CHECK(!forked_after_use,
              "Cannot re-initialize NPU in forked subprocess. To use NPU with multiprocessing, you "
              "must use the 'spawn' start method");
  const auto settings = from_environment([] { return chip::read_settings(std::getenv); });
  const auto mode = from_environment([&] { return chip::choose_mode(settings.chip, settings); });
  {
    const std::scoped_lock lock(fork_safe_mutex<RulesState>());
    if (state == nullptr) {
      state = new RulesState{.settings = settings};
      state->base = state->intern(settings.chip, mode.saturate, settings.strict);
      state->publish();
    }
  }
  warn_once_each(mode.warnings);
  return *active_rules;
}

void mark_in_use() {
  rules();
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    forked_after_use = true;
    detail::active_rules = nullptr;
  });
}

bool in_bad_fork() { return forked_after_use; }

int card_count() {
  return is_initialized() || forked_after_use
             ? state->settings.visible_cards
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

  const std::scoped_lock lock(fork_safe_mutex<RulesState>());
  state->overrides.push_back({this, state->intern(chip, *saturate, strict.value_or(outer_strict)),
                              exchange_overflow_flags(0)});
  state->publish();
}

ChipOverride::~ChipOverride() {
  const std::scoped_lock lock(fork_safe_mutex<RulesState>());
  const auto own = std::ranges::find(state->overrides, this, &Override::owner);
  // Closed out of order, it leaves the outer flags for the block inside it to restore.
  if (const auto inner = own + 1; inner != state->overrides.end()) {
    inner->outer_overflow_flags = own->outer_overflow_flags;
  } else {
    exchange_overflow_flags(own->outer_overflow_flags);
  }
  state->overrides.erase(own);
  state->publish();
}

}  // namespace npu_sim::runtime
