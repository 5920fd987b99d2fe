// How a trace, or any other check, follows the device's work. With no listener that costs a branch.
#pragma once

#include <c10/core/ScalarType.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/reduce.h"

namespace npu_sim::launch {
class Launch;
}

namespace npu_sim::op {

struct Finding {
  enum class Kind : uint8_t {
    kOverflow,   // Inf or NaN made from finite inputs.
    kSaturated,  // An operand's Inf or NaN became a finite value.
    kRefused,
    kDowncast,
    kOutOfMemory,
    kNonFiniteGradients,  // The loss scaler's check failed.
    kScaleUpdated,        // `count` is 1 if the scaler backed off.
  };

  Kind kind;
  std::string op;
  std::optional<c10::ScalarType> dtype;
  std::vector<int64_t> shape;
  int64_t count = 0;
  std::optional<kernels::Range> input_range;
  bool saturated = false;
  std::string message;
};

// Any thread may call these.
class Listener {
 public:
  virtual ~Listener() = default;
  virtual void on_launch(const launch::Launch& /*launch*/) {}
  virtual void on_finish(const launch::Launch& /*launch*/) {}
  virtual void on_peak(double /*magnitude*/, c10::ScalarType /*dtype*/) {}

  // For a refusal, returns whether the op should run all the same.
  virtual bool on_finding(const Finding& /*finding*/) { return false; }

  // Another thread is to run what this one has just launched. It calls what this returns, and
  // holds the result of that meanwhile.
  virtual std::function<std::shared_ptr<void>()> on_hand_over() { return nullptr; }
};

namespace detail {
extern std::atomic<const std::vector<Listener*>*> listeners;
}

inline std::span<Listener* const> listeners() {
  const auto* all = detail::listeners.load(std::memory_order_acquire);
  return all == nullptr ? std::span<Listener* const>() : *all;
}

// An op on another thread may still call a listener after it is removed.
void add_listener(Listener* listener);
void remove_listener(Listener* listener);

// Returns whether any listener lets a refused op run.
bool report(const Finding& finding);

}  // namespace npu_sim::op
