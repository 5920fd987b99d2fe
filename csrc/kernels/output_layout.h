// Predicts the outputs that ATen would make. Building a TensorIterator is half the time of a tiny
// op.
#pragma once

#include <optional>

#include "kernels/loop_nest.h"

namespace npu_sim::kernels {

// A dense host tensor with the shape and the order of dims of `tensor`.
at::TensorBase empty_like(const at::TensorBase& tensor, c10::ScalarType dtype);

// The output that TensorIterator would make for these inputs, where that is obvious.
std::optional<at::TensorBase> obvious_output(Inputs inputs, c10::ScalarType dtype);

// Whether TensorIterator would write to `output` as it is, with nothing to resize or complain of.
bool is_obviously_writable(const at::TensorBase& output, Inputs inputs);

}  // namespace npu_sim::kernels
