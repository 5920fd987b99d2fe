// Layer and batch norm keep their statistics in fp32. So do the CPU's kernels, but only when they
// are given an fp32 weight. The records cast a weight that is there, and this supplies one that is
// not.
#include "op/registry.h"

namespace npu_sim::aten {
namespace {

template <bool kPerChannel>
op::Results with_weight(const op::Args& args) {
  const at::Tensor& input = args.tensor("input");
  if (c10::isReducedFloatingType(input.scalar_type()) && !args.tensor("weight").defined() &&
      (!kPerChannel || input.dim() > 1)) {
    args.values[args.op.position_of("weight")] = input.new_ones(
        kPerChannel ? at::DimVector{input.size(1)} : args["normalized_shape"].toDimVector(),
        at::kFloat);
  }
  return args.run_on_cpu();
}

const op::Kernels kNormsKernels{{"native_layer_norm", with_weight<false>},
                                {"native_layer_norm_backward", with_weight<false>},
                                {"native_batch_norm", with_weight<true>},
                                {"native_batch_norm_backward", with_weight<true>}};

}  // namespace
}  // namespace npu_sim::aten
