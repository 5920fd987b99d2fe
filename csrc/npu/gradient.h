#pragma once

#include "op/spec.h"

namespace npu_sim::npu {

// Makes the first result of one of torch_npu's ops differentiable, as its record says: by the
// vendor's `backward` op, not at all, or by default through the steps of `kernel`.
void define_gradient(const c10::OperatorHandle& op, const op::Kernel& kernel);

}  // namespace npu_sim::npu
