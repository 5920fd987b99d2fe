// These CPU kernels take a stride of 0 for 1, and so read past an expanded tensor's memory.
#include "op/registry.h"

namespace npu_sim::aten {
namespace {

op::Results on_dense_inputs(const op::Args& args) {
  for (size_t i = 0; i < args.values.size(); ++i) {
    if (args.op.arguments[i].holds_tensors() && !args.op.arguments[i].written) {
      args.values[i] = op::map_tensors(args.values[i], [](const at::Tensor& tensor) {
        return std::ranges::count(tensor.strides(), 0) == 0 ? tensor : tensor.contiguous();
      });
    }
  }
  return args.run_on_cpu();
}

const op::Kernels kExpandedInputsKernels{
    {"median.dim", on_dense_inputs},
    {"nanmedian.dim", on_dense_inputs},
    {"native_group_norm", on_dense_inputs},
    {"native_group_norm_backward", on_dense_inputs},
};

}  // namespace
}  // namespace npu_sim::aten
