// The precision that a chip computes in, where the CPU's kernel has less or none.
#pragma once

#include "op/args.h"

namespace npu_sim::rules {

// The matrix product of every kernel of ours. It is in fp32 for 16-bit operands.
inline at::Tensor product(const at::Tensor& left, const at::Tensor& right) {
  return op::widened(left).matmul(op::widened(right));
}

// Whether the tensors all have one of `dtypes`. A mix is left for the CPU kernel to report.
bool can_widen(const op::Args& args, runtime::DtypeSet dtypes);

// Runs the CPU kernel on 16-bit floats as fp32, or on others as fp64, and rounds once.
op::Results run_widened(const op::Args& args);

}  // namespace npu_sim::rules
