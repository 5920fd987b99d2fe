// What becomes of Inf and NaN in results: they saturate, set the overflow flag, and are reported.
// Every tensor here is on the host.
#pragma once

#include "op/listener.h"
#include "rules/operands.h"
#include "runtime/rules.h"

namespace npu_sim::rules {

// In INF_NAN mode with no listener, this test is all that results cost.
inline bool results_are_checked(const runtime::Rules& rules) {
  return rules.saturate || !op::listeners().empty();
}

// False if this call only moves values, or writes nothing.
bool computes(const op::Args& args);

class ResultCheck {
 public:
  // Before the kernel runs.
  // What the host's CPU computes is only reported.
  ResultCheck(const op::Args& args, const runtime::Rules& rules, bool on_chip = true);

  void apply(const op::Results& results);

  // An op that only moves values casts those of another dtype first, and a cast computes. Returns
  // the arguments to run it on again, if one of those casts saturated.
  std::optional<c10::Stack> apply_to_casts(const op::Results& results);

  // The operand as the chip casts it, and whether that saturated.
  std::pair<at::Tensor, bool> cast(const at::Tensor& operand, at::ScalarType dtype);

 private:
  [[nodiscard]] bool saturates(const at::Tensor& values) const;
  void judge(const at::Tensor& values, const at::Tensor& written, const Excuse& non_finite,
             const Excuse& masked);
  void report_peak(const at::Tensor& values, double peak);

  const op::Spec& op_;
  runtime::DtypeSet saturated_;  // Empty in INF_NAN mode.
  c10::DeviceIndex card_;
  bool traced_ = !op::listeners().empty();
  Operands operands_;
};

}  // namespace npu_sim::rules
