// The two halves of torch_npu's SyncBatchNorm: each rank's sums, and the statistics of all ranks.
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

c10::SymInt channels(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  args.require(input.dim() > 1, "The dim input tensor [self] must more than 1.");
  return input.sym_size(1);
}

op::Results reduce(const op::Args& args) {
  channels(args);
  const Tensor rows = args.tensor("input").to(at::kFloat).transpose(0, 1).flatten(1);
  return {rows.sum(1), rows.square().sum(1)};
}

op::Results per_channel(const op::Args& args, at::ScalarType dtype) {
  const Tensor& input = args.tensor("input");
  return {input.new_empty_symint({channels(args)}, dtype),
          input.new_empty_symint({channels(args)}, dtype)};
}

// Despite their names, `mean` and `invstd` hold each rank's sums and sums of squares.
op::Results gather_stats_update(const op::Args& args) {
  const int64_t size = channels(args).expect_int();
  const Tensor& counts = args.tensor("counts");
  const Tensor& sums = args.floats("mean");
  args.require(sums.dim() == 2 && sums.size(1) == size && counts.numel() == sums.size(0),
               "expected mean [ranks, ", size, "] and a count for each rank, but got ",
               sums.sizes(), " and ", counts.sizes());
  const Tensor count = counts.to(at::kInt).sum().to(at::kFloat);
  const Tensor mean = op::widened(sums).sum(0).div_(count);
  const Tensor variance =
      op::widened(args.shaped("invstd", sums.sizes())).sum(0).div_(count).sub_(mean.square());
  if (args.tensor("running_mean").defined()) {
    const Tensor& running_mean = args.shaped("running_mean", {size});
    const Tensor& running_var = args.shaped("running_var", {size});
    const double momentum = args.real("momentum");
    const auto update = [&](const Tensor& running, const Tensor& value) {
      running.copy_(op::widened(running).mul(1 - momentum).add_(value, momentum));
    };
    update(running_mean, mean);
    update(running_var, variance.mul(count.div(count.sub(1))));
  }
  return {args.like("mean", mean), args.like("mean", variance.add(args.real("eps")).rsqrt_())};
}

const op::Kernels kSyncBatchNormKernels{
    {"npu::batch_norm_reduce", reduce,
     [](const op::Args& args) { return per_channel(args, at::kFloat); }},
    {"npu::batch_norm_gather_stats_update", gather_stats_update,
     [](const op::Args& args) { return per_channel(args, args.tensor("mean").scalar_type()); }},
};

}  // namespace
}  // namespace npu_sim::npu
