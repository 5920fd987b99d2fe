// A backward op that nobody has to write: PyTorch's autograd follows the forward kernel on the
// host. It takes the results' gradients and the forward's arguments, and returns an item for each
// argument that is a tensor.
#pragma once

#include "op/spec.h"

namespace npu_sim::npu {

// Says which results of an op have gradients, where that is not just the first.
struct DifferentiableResults {
  DifferentiableResults(std::string_view op, std::vector<size_t> positions);
  static const std::vector<size_t>& of(const c10::FunctionSchema& schema);
};

void define_derived(const c10::OperatorHandle& forward, const op::Kernel& kernel);
std::string derived_name(const c10::FunctionSchema& schema);

}  // namespace npu_sim::npu
