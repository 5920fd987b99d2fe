#pragma once

#include <utility>

namespace npu_sim::rules {

// While this lives, the thread's ops are steps inside one chip kernel: the rules apply to that
// kernel as a whole and not to them. The steps come through the dispatcher, so no argument can say
// so.
class Steps {
 public:
  Steps() : outer_(std::exchange(active_, true)) {}
  ~Steps() { active_ = outer_; }
  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;

  static bool active() { return active_; }

 private:
  static inline thread_local bool active_ = false;
  bool outer_;
};

}  // namespace npu_sim::rules
