// The one rule for results: saturate them, set the overflow flag, and tell the trace.
// Every tensor here is a host alias, and every call happens inside a host::Scope.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <functional>
#include <optional>

#include "kernels/reduce.h"
#include "policy/events.h"
#include "policy/op_traits.h"
#include "policy/suspension.h"
#include "runtime/rules.h"

namespace npu_sim::policy {

// Stands in for the rule while a native min/max kernel runs on operands of one dtype. Its results
// are operands' values and cannot overflow, so it saturates as it writes and nothing is scanned.
class Delegation {
 public:
  explicit Delegation(const runtime::Rules& rules);
  ~Delegation();
  Delegation(const Delegation&) = delete;
  Delegation& operator=(const Delegation&) = delete;

  // Whether the running kernel must saturate results of this dtype.
  static bool saturates(c10::ScalarType dtype);
};

// One op call's operands, noted before it runs, and the judgement of its results after.
class ResultRule {
 public:
  // In INF_NAN mode with no trace, this test is all that the rule costs.
  static bool needed(const runtime::Rules& rules) {
    return (rules.saturate || active_observer.load(std::memory_order_relaxed) != nullptr) &&
           !Suspension::active();
  }

  ResultRule(const OpTraits& op, const runtime::Rules& rules, c10::DeviceIndex card);

  // `overwritten` operands are examined now, since the op is about to destroy the evidence.
  void add_operand(const at::Tensor& tensor, bool overwritten);
  void add_operand(const c10::Scalar& scalar);

  // `written` returns a mask of the elements that an op which updates only some has written. It is
  // called only if the result holds Inf or NaN.
  void apply(const at::Tensor& result, const std::function<at::Tensor()>& written = nullptr);

 private:
  struct Operand {
    at::Tensor values;  // Undefined for a number, and for overwritten values that were ordinary.
    std::optional<kernels::Range> range;
    bool is_number = false;
    bool per_element = false;  // Its elements line up with the result's.
  };

  static const kernels::Range& range_of(Operand& operand);
  void judge(const at::Tensor& result, const at::Tensor& written);
  at::Tensor where_operands_finite();
  at::Tensor where_operands_mask();
  void report_peak(const at::Tensor& result, double peak);
  void report_elements(Event::Kind kind, const at::Tensor& result, const at::Tensor& elements);

  const OpTraits& op_;
  const runtime::Rules& rules_;
  c10::DeviceIndex card_;
  Observer* observer_;
  c10::SmallVector<Operand, 4> operands_;
};

}  // namespace npu_sim::policy
