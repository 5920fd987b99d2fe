// The steps of nn.SyncBatchNorm, for which the CPU has no kernels.
#include <ATen/ops/var_mean.h>

#include "op/registry.h"

namespace npu_sim::aten {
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
Tensor per_channel(const Tensor& vector, const Tensor& input, double absent = 0) {
  at::DimVector shape(input.dim(), 1);
  shape[1] = -1;
  return vector.defined() ? vector.reshape(shape) : input.new_full({}, absent);
}

op::Results stats(const op::Args& args) {
  const Tensor input = args.wide("input");
  const auto [variance, mean] = at::var_mean(input, all_but_channels(input), /*unbiased=*/false);
  return {mean, variance.add_(args.real("eps")).rsqrt_()};
}

op::Results gather_stats(const op::Args& args) {
  const Tensor means = args.wide("mean");
  const double momentum = args.real("momentum");
  const double eps = args.real("eps");
  const Tensor counts = args.tensor("counts").to(means.scalar_type()).unsqueeze(1);
  const Tensor total = counts.sum();
  const Tensor mean = means.mul(counts).sum(0).div_(total);
  const Tensor variances = args.wide("invstd").pow(-2).sub_(eps);
  const Tensor squares = variances.add_(means.sub(mean).square_()).mul_(counts).sum(0);
  const auto update = [&](const Tensor& running, const Tensor& current) {
    if (running.defined()) {
      running.copy_(running.to(current.scalar_type()).lerp(current, momentum));
    }
  };
  update(args.tensor("running_mean"), mean);
  update(args.tensor("running_var"), squares.div(total.sub(1)));
  return {args.like("mean", mean), args.like("mean", squares.div(total).add_(eps).rsqrt_())};
}

op::Results normalise(const op::Args& args) {
  const Tensor input = args.wide("input");
  const Tensor gain =
      per_channel(args.wide("invstd"), input).mul(per_channel(args.wide("weight"), input, 1));
  const Tensor output = input.sub(per_channel(args.wide("mean"), input))
                            .mul_(gain)
                            .add_(per_channel(args.wide("bias"), input));
  return {args.like("input", output)};
}

op::Results backward_reduce(const op::Args& args) {
  const Tensor grad = args.wide("grad_out");
  const Tensor input = args.wide("input");
  const Tensor& weight = args.tensor("weight");
  const Tensor sum_dy = grad.sum(all_but_channels(input));
  const Tensor sum_dy_xmu =
      input.sub(per_channel(args.wide("mean"), input)).mul_(grad).sum(all_but_channels(input));
  const auto if_wanted = [&](const char* flag, const Tensor& value) {
    const auto dtype = (weight.defined() ? weight : value).scalar_type();
    return args.flag(flag) ? value.to(dtype, /*non_blocking=*/false, /*copy=*/true) : Tensor();
  };
  return {sum_dy, sum_dy_xmu, if_wanted("weight_g", sum_dy_xmu.mul(args.wide("invstd"))),
          if_wanted("bias_g", sum_dy)};
}

op::Results backward_input(const op::Args& args) {
  const Tensor input = args.wide("input");
  const Tensor invstd = per_channel(args.wide("invstd"), input);
  const Tensor total = args.tensor("count").sum();
  const Tensor slope = per_channel(args.wide("sum_dy_xmu"), input).mul(invstd.square()).div_(total);
  const Tensor grad = args.wide("grad_out")
                          .sub(per_channel(args.wide("sum_dy"), input).div(total))
                          .addcmul_(input.sub(per_channel(args.wide("mean"), input)), slope, -1)
                          .mul_(invstd.mul(per_channel(args.wide("weight"), input, 1)));
  return {args.like("input", grad)};
}

const op::Kernels kSyncBatchNormKernels{
    {"batch_norm_stats", stats},
    {"batch_norm_gather_stats_with_counts", gather_stats},
    {"batch_norm_elemt", normalise},
    {"batch_norm_backward_reduce", backward_reduce},
    {"batch_norm_backward_elemt", backward_input},
};

}  // namespace
}  // namespace npu_sim::aten
