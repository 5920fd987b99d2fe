// The chip casts a fill value that comes as a tensor. The CPU reads it as a number, and refuses one
// that is out of range.
#include "op/registry.h"

namespace npu_sim::aten {
namespace {

op::Results fill(const op::Args& args) {
  if (args.tensor("self").is_floating_point() && !args.tensor("value").is_complex()) {
    args.values[args.op.position_of("value")] = args.like("self", args.tensor("value"));
  }
  return args.run_on_cpu();
}

const op::Kernels kFillWithTensorKernels{{"masked_fill.Tensor", fill},
                                         {"index_fill.int_Tensor", fill}};

}  // namespace
}  // namespace npu_sim::aten
