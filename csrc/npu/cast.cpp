#include "op/registry.h"

namespace npu_sim::npu {
namespace {

op::Results dtype_cast(const op::Args& args) {
  const at::Tensor& input = args.tensor("input");
  args.require(input.is_privateuseone(), "expected an NPU tensor, but got one on ", input.device());
  return {input.to(input.device(), args.dtype("dtype").value_or(at::kFloat)).contiguous()};
}

const op::Kernels kCastKernels{{"npu::npu_dtype_cast", dtype_cast}};

}  // namespace
}  // namespace npu_sim::npu
