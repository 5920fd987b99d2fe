// The steps of nn.SyncBatchNorm, for which the CPU has no kernels.
#include <ATen/ops/var_mean.h>

#include "bridge/registration.h"
#include "ops/widening.h"

namespace npu_sim::ops {
namespace {

using at::Tensor;

at::DimVector all_but_channels(const Tensor& input) {
  at::DimVector dims{0};
  for (int64_t dim = 2; dim < input.dim(); ++dim) {
    dims.push_back(dim);
  }
  return dims;
}

// A per-channel argument, shaped to broadcast over `input`. None stands for `absent`.
Tensor per_channel(const c10::IValue& value, const Tensor& input, double absent = 0) {
  at::DimVector shape(input.dim(), 1);
  shape[1] = -1;
  const Tensor vector = widened_argument(value);
  return vector.defined() ? vector.reshape(shape) : input.new_full({}, absent);
}

// (input, eps) -> (mean, invstd)
void stats(const c10::OperatorHandle& /*op*/, c10::Stack& stack) {
  const Tensor input = widened_argument(stack[0]);
  const auto [variance, mean] = at::var_mean(input, all_but_channels(input), /*unbiased=*/false);
  stack = {mean, variance.add_(stack[1].toDouble()).rsqrt_()};
}

// (input, mean, invstd, running_mean, running_var, momentum, eps, counts) -> (mean, invstd)
void gather_stats(const c10::OperatorHandle& /*op*/, c10::Stack& stack) {
  const Tensor means = widened_argument(stack[1]);
  const double momentum = stack[5].toDouble();
  const double eps = stack[6].toDouble();
  const Tensor counts = stack[7].toTensor().to(means.scalar_type()).unsqueeze(1);
  const Tensor total = counts.sum();
  const Tensor mean = means.mul(counts).sum(0).div_(total);
  const Tensor variances = widened_argument(stack[2]).pow(-2).sub_(eps);
  const Tensor squares = variances.add_(means.sub(mean).square_()).mul_(counts).sum(0);
  const auto update = [&](const Tensor& running, const Tensor& current) {
    if (running.defined()) {
      running.copy_(running.to(current.scalar_type()).lerp(current, momentum));
    }
  };
  update(tensor_or_undefined(stack[3]), mean);
  update(tensor_or_undefined(stack[4]), squares.div(total.sub(1)));
  stack = {mean, squares.div(total).add_(eps).rsqrt_()};
}

// (input, weight, bias, mean, invstd, eps) -> output
void normalise(const c10::OperatorHandle& /*op*/, c10::Stack& stack) {
  const Tensor input = widened_argument(stack[0]);
  const Tensor gain = per_channel(stack[4], input).mul(per_channel(stack[1], input, 1));
  const Tensor output =
      input.sub(per_channel(stack[3], input)).mul_(gain).add_(per_channel(stack[2], input));
  stack = {output.to(stack[0].toTensor().scalar_type())};
}

// (grad, input, mean, invstd, weight, ...) -> (sum_dy, sum_dy_xmu, grad_weight, grad_bias)
void backward_reduce(const c10::OperatorHandle& /*op*/, c10::Stack& stack) {
  const Tensor grad = widened_argument(stack[0]);
  const Tensor input = widened_argument(stack[1]);
  const Tensor weight = tensor_or_undefined(stack[4]);
  const Tensor sum_dy = grad.sum(all_but_channels(input));
  const Tensor sum_dy_xmu =
      input.sub(per_channel(stack[2], input)).mul_(grad).sum(all_but_channels(input));
  const auto if_wanted = [&](size_t flag, const Tensor& value) {
    const auto dtype = (weight.defined() ? weight : value).scalar_type();
    return stack[flag].toBool() ? value.to(dtype, /*non_blocking=*/false, /*copy=*/true) : Tensor();
  };
  stack = {sum_dy, sum_dy_xmu, if_wanted(6, sum_dy_xmu.mul(widened_argument(stack[3]))),
           if_wanted(7, sum_dy)};
}

// (grad, input, mean, invstd, weight, sum_dy, sum_dy_xmu, counts) -> grad_input
void backward_input(const c10::OperatorHandle& /*op*/, c10::Stack& stack) {
  const Tensor input = widened_argument(stack[1]);
  const Tensor invstd = per_channel(stack[3], input);
  const Tensor total = stack[7].toTensor().sum();
  const Tensor slope = per_channel(stack[6], input).mul(invstd.square()).div_(total);
  const Tensor grad = widened_argument(stack[0])
                          .sub(per_channel(stack[5], input).div(total))
                          .addcmul_(input.sub(per_channel(stack[2], input)), slope, -1)
                          .mul_(invstd.mul(per_channel(stack[4], input, 1)));
  stack = {grad.to(stack[1].toTensor().scalar_type())};
}

const bool kRegistered = [] {
  using bridge::register_host_kernel;
  register_host_kernel({"batch_norm_stats"}, stats);
  register_host_kernel({"batch_norm_gather_stats_with_counts"}, gather_stats);
  register_host_kernel({"batch_norm_elemt"}, normalise);
  register_host_kernel({"batch_norm_backward_reduce"}, backward_reduce);
  register_host_kernel({"batch_norm_backward_elemt"}, backward_input);
  return true;
}();

}  // namespace
}  // namespace npu_sim::ops
