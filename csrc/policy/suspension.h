#pragma once

#include <utility>

namespace npu_sim::policy {

// While this lives, the thread's ops are steps inside one chip kernel: the rules apply to that
// kernel as a whole and not to them.
class Suspension {
 public:
  Suspension() : outer_(std::exchange(active_, true)) {}
  ~Suspension() { active_ = outer_; }
  Suspension(const Suspension&) = delete;
  Suspension& operator=(const Suspension&) = delete;

  static bool active() { return active_; }

 private:
  static inline thread_local bool active_ = false;
  bool outer_;
};

}  // namespace npu_sim::policy
