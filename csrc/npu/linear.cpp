// npu_linear. The chip runs the kernels of mm and addmm for it, so their records apply.
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

const Tensor& matrix(const op::Args& args, const char* name) {
  const Tensor& found = args.tensor(name);
  args.require(!found.is_cpu(), name, " must be on the NPU, but is on the CPU");
  args.require(found.dim() == 2, name, " must have 2 dimensions, but has ", found.dim());
  return found;
}

op::Results linear(const op::Args& args) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor& input = matrix(args, "input");
  const Tensor weight = matrix(args, "weight").t();
  const Tensor& bias = args.tensor("bias");
  return {args.like("input", bias.defined() ? bias.addmm(input, weight) : input.mm(weight))};
}

op::Results linear_backward(const op::Args& args) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor& grad = matrix(args, "grad");
  const Tensor& input = matrix(args, "input");
  const Tensor& weight = matrix(args, "weight");
  args.require(input.sym_size(1) == weight.sym_size(1),
               "input and weight must share their last dimension, but got ", input.sym_sizes(),
               " and ", weight.sym_sizes());
  return {grad.mm(weight), grad.t().mm(input)};
}

const op::Kernels kLinearKernels{
    {"npu::npu_linear", linear},
    {"npu::npu_linear_backward", linear_backward},
};

}  // namespace
}  // namespace npu_sim::npu
