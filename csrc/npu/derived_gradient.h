// A backward op that nobody has to write: PyTorch's autograd follows the forward kernel on the
// host. It takes `grad` and the forward's arguments, and returns an item for each that is a tensor.
#pragma once

#include "op/spec.h"

namespace npu_sim::npu {

void define_derived(const c10::OperatorHandle& forward, const op::Kernel& kernel);
std::string derived_name(const c10::FunctionSchema& schema);

}  // namespace npu_sim::npu
