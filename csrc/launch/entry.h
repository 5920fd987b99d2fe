// The dispatcher's kernels that lead into a Launch.
#pragma once

#include "op/spec.h"

namespace npu_sim::launch {

// A dispatcher kernel that needs its op's Spec. That is built at the first call, since most of the
// thousand ops are never called.
class Entry : public c10::OperatorKernel {
 public:
  Entry(c10::OperatorHandle op, op::Kernel kernel)
      : op_(std::move(op)), kernel_(std::move(kernel)) {}

 protected:
  const op::Spec& spec() {
    const op::Spec* known = spec_.load(std::memory_order_acquire);
    return known != nullptr ? *known : build_spec();
  }

 private:
  const op::Spec& build_spec();

  c10::OperatorHandle op_;
  op::Kernel kernel_;
  std::atomic<const op::Spec*> spec_ = nullptr;
};

// Launches `kernel`.
c10::KernelFunction make_entry(const c10::OperatorHandle& op, op::Kernel kernel);

// Calls `kernel` on the tensors as they come, with no launch of its own.
c10::KernelFunction make_plain_entry(const c10::OperatorHandle& op, op::Kernel kernel);

// Calls `kernel` above autograd, so its steps bring the gradient, while the rules see only the
// whole op.
c10::KernelFunction make_whole_entry(const c10::OperatorHandle& op, op::Kernel kernel);

// Replaces the op's arguments on the stack with what `kernel` returns for them.
void call_plainly(const op::Spec& op, const op::Kernel& kernel, c10::Stack& stack);

// Whether it is a fake, batched or other wrapper tensor, whose memory is not its own to scan.
bool is_wrapper(const at::Tensor& tensor);

}  // namespace npu_sim::launch
