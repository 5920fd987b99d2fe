// What a chip refuses to run. docs/ops.md lists the rules.
#pragma once

#include <bit>

#include "op/args.h"
#include "runtime/rules.h"

namespace npu_sim::rules {

inline constexpr int64_t kMaxDims = 8;

// The dtypes, ranks and devices of a call's arguments.
class Inspection {
 public:
  Inspection(const op::Spec& op, op::Values values);

  // Of the tensors that hold values, on any device.
  [[nodiscard]] bool has_one_dtype() const { return std::has_single_bit(values_ | others_); }

  // If there are tensors, and all are on one card.
  [[nodiscard]] std::optional<c10::DeviceIndex> only_card() const {
    return std::has_single_bit(cards_) && !has_host_tensors_
               ? std::optional<c10::DeviceIndex>(std::countr_zero(cards_))
               : std::nullopt;
  }

  // Refuses the call if the chip would. Returns whether a listener let it run all the same.
  bool enforce(const op::Spec& op, op::Values values, const runtime::Rules& rules) const {
    const chip::Family& family = *rules.chip.family;
    const op::Spec::OnFamily& facts = op.on[index_of(family)];
    return rules.strict && !op.no_kernel &&
           (dims_ > kMaxDims || !facts.limits.empty() ||
            ((all_ & runtime::lacked_dtypes(family)) | (values_ & facts.refused_values) |
             (selectors_ & facts.refused_selectors)) != 0) &&
           examine(op, values, family);
  }

 private:
  [[nodiscard]] bool examine(const op::Spec& op, op::Values values,
                             const chip::Family& family) const;
  [[nodiscard]] std::string complaint(const op::Spec& op, op::Values values,
                                      const chip::Family& family) const;

  runtime::DtypeSet all_ = 0;     // On the device.
  runtime::DtypeSet values_ = 0;  // Less selectors and out=.
  runtime::DtypeSet selectors_ = 0;
  runtime::DtypeSet others_ = 0;  // out= and host tensors.
  const c10::TensorImpl* first_ = nullptr;
  int64_t dims_ = 0;
  uint64_t cards_ = 0;
  bool has_host_tensors_ = false;
};

// Whether the calling thread's next op is one that a card would run too, and no step of ours.
bool reaches_the_chip();

// Whether refusals apply to the calling thread's next op.
bool refusals_apply();

// If they do, throws `reason` with the chip and the remedy added, unless a listener lets the op
// run.
void refuse(const std::string& op, const c10::TensorImpl* tensor, const std::string& reason);

// `detail`, as the error of the op's aclnn call.
std::string aclnn_error(const op::Spec& op, const std::string& detail);

// A limit that takes code to test. The `check` of this name in the op's record says where it holds.
void check(const op::Args& args, std::string_view name, bool holds, const char* message);

// Lifts refusals from the backward of autograd nodes made since `first_sequence_nr`.
void exempt_backward(const at::Tensor& result, uint64_t first_sequence_nr);

}  // namespace npu_sim::rules
