// npu_fast_gelu: x * sigmoid(1.702 x).
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

constexpr double kSlope = 1.702;

op::Results fast_gelu(const op::Args& args) {
  const Tensor x = op::widened(args.floats("input"));
  return {args.like("input", x.mul(kSlope).sigmoid_().mul(x))};
}

op::Results fast_gelu_backward(const op::Args& args) {
  const Tensor x = op::widened(args.floats("input"));
  const Tensor grad = op::widened(args.shaped("grad", x.sizes()));
  const Tensor gate = x.mul(kSlope).sigmoid_();
  const Tensor gate_slope = x.mul(-kSlope).sigmoid_().mul_(gate).mul_(kSlope);
  return {args.like("input", gate.addcmul(x, gate_slope).mul_(grad))};
}

op::Results gelu_shape(const op::Args& args) { return {args.empty_like("input")}; }

const op::Kernels kFastGeluKernels{
    {"npu::fast_gelu", fast_gelu, gelu_shape},
    {"npu::npu_fast_gelu", fast_gelu, gelu_shape},
    {"npu::npu_fast_gelu_backward", fast_gelu_backward, gelu_shape},
};

}  // namespace
}  // namespace npu_sim::npu
