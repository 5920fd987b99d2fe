// The precision that a chip computes in, where the CPU's kernel has less or none.
#pragma once

#include "op/args.h"

namespace npu_sim::rules {

// The matrix product of every kernel of ours. It is in fp32 for 16-bit operands.
inline at::Tensor product(const at::Tensor& left, const at::Tensor& right) {
  return op::widened(left).matmul(op::widened(right));
}

// Whether the values all have one of `dtypes`. A mix is left for the CPU kernel to report, unless
// the op's record says that the chip promotes it.
bool needs_widening(const op::Args& args, runtime::DtypeSet dtypes);

// Runs `kernel` on floats in at least fp32, or on integers in 64 bits, and rounds once.
op::Results run_widened(const op::Args& args, runtime::DtypeSet dtypes, op::KernelRef kernel);

// `kernel`, after the `casts`, `widens` and `promotes` of the record.
op::Kernel with_conversions(const chip::OpRecord& record, op::Kernel kernel);

}  // namespace npu_sim::rules
