// How the rules report to a trace. With no observer installed, reporting costs a branch.
#pragma once

#include <c10/core/ScalarType.h>

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "kernels/reduce.h"

namespace npu_sim::policy {

struct Event {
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

class Observer {
 public:
  virtual ~Observer() = default;
  virtual void on_event(const Event& event) = 0;
  virtual void on_op() = 0;
  virtual void on_peak(double magnitude, c10::ScalarType dtype) = 0;
};

// The observer must never be destroyed: an op on another thread may still be calling it.
inline std::atomic<Observer*> active_observer = nullptr;

inline void report(const Event& event) {
  if (Observer* observer = active_observer.load()) {
    observer->on_event(event);
  }
}

}  // namespace npu_sim::policy
