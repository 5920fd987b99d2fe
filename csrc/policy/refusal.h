// What a chip refuses to run. docs/numerics.md lists the rules.
#pragma once

#include <ATen/core/Tensor.h>

#include <bit>

#include "policy/op_traits.h"
#include "runtime/dtype_support.h"
#include "runtime/rules.h"

namespace npu_sim::policy {

// Collects an op's arguments, then refuses the op if the chip would.
class Inspection {
 public:
  static constexpr int64_t kMaxDims = 8;

  void add_device_tensor(const at::Tensor& tensor, bool selector) {
    const runtime::DtypeSet dtype = runtime::dtype_set(tensor.scalar_type());
    all_ |= dtype;
    if (!selector) {
      values_ |= dtype;
      first_ = first_ == nullptr ? tensor.unsafeGetTensorImpl() : first_;
    }
    dims_ = std::max(dims_, tensor.dim());
  }

  void add_dtype_argument(c10::ScalarType dtype) {
    all_ |= runtime::dtype_set(dtype);
    values_ |= runtime::dtype_set(dtype);
  }

  // The per-op lists say nothing of mixing device tensors with host values.
  void add_host_scalar() { has_host_scalar_ = true; }

  [[nodiscard]] bool has_one_dtype() const {
    return std::has_single_bit(values_) && !has_host_scalar_;
  }

  // Throws, unless a trace is collecting refusals to carry on past them.
  void enforce(const OpTraits& op, const runtime::Rules& rules) const {
    if (rules.strict &&
        (dims_ > kMaxDims || (all_ & runtime::lacked_dtypes(*rules.chip.family)) != 0 ||
         (values_ & op.unlisted_dtypes(*rules.chip.family)) != 0)) {
      examine(op, rules);
    }
  }

 private:
  void examine(const OpTraits& op, const runtime::Rules& rules) const;

  runtime::DtypeSet all_ = 0;
  runtime::DtypeSet values_ = 0;
  const c10::TensorImpl* first_ = nullptr;
  int64_t dims_ = 0;
  bool has_host_scalar_ = false;
};

// Whether refusals apply to the calling thread's next op.
bool refusals_apply();

// Throws `reason` with the chip and the remedy added, or reports it to the trace.
void refuse(const std::string& op, const c10::TensorImpl* tensor, const std::string& reason);

// Lifts refusals from the backward of autograd nodes made since `first_sequence_nr`.
void exempt_backward(const at::Tensor& result, uint64_t first_sequence_nr);

}  // namespace npu_sim::policy
