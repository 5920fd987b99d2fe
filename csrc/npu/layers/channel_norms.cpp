// The norms that work by channel or by slice: batch norm across ranks, group norm and renorm.
#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_group_norm_backward.h>
#include <c10/util/accumulate.h>

#include "npu/arguments.h"
#include "npu/layers/formulas.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

c10::SymInt channels(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  args.require(input.dim() > 1, "The dim input tensor [self] must more than 1.");
  return input.sym_size(1);
}

// The first half of torch_npu's SyncBatchNorm: this rank's sums.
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

// Its second half. Despite their names, `mean` and `invstd` hold each rank's sums and sums of
// squares.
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

// The input in fp32 as [samples, channels, the rest], and what goes with it.
struct GroupedInput {
  GroupedInput(const op::Args& args, const char* groups_name)
      : samples(args.floats("input").dim() > 0 ? args.tensor("input").size(0) : 0),
        width(channels(args).expect_int()),
        rest(c10::multiply_integers(args.tensor("input").sizes().slice(2))),
        groups(integer_in(args, groups_name, 1, width)),
        x(args.wide("input").reshape({samples, width, rest}).contiguous()),
        weight(parameter(args, "weight", 1)),
        bias(parameter(args, "bias", 0)) {
    args.require(width % groups == 0, groups_name, " must divide the ", width, " channels, but is ",
                 groups);
  }

  [[nodiscard]] Tensor parameter(const op::Args& args, const char* name, double unset) const {
    const Tensor given = wide_if_given(args, name, {width});
    return given.defined() ? given.contiguous() : x.new_full({width}, unset);
  }

  int64_t samples;
  int64_t width;
  int64_t rest;
  int64_t groups;
  Tensor x;
  Tensor weight;
  Tensor bias;
};

op::Results group_norm_shapes(const op::Args& args, const char* groups, at::ScalarType dtype) {
  const Tensor& input = args.tensor("input");
  const auto statistic = [&] {
    return input.new_empty_symint({input.sym_size(0), args.integer(groups)}, dtype);
  };
  return {args.empty_like("input"), statistic(), statistic()};
}

op::Results swished_group_norm(const op::Args& args, const char* groups, double slope,
                               at::ScalarType dtype) {
  constexpr double kDefaultEpsilon = 1e-5;
  const GroupedInput in(args, groups);
  const auto [y, mean, rstd] =
      at::native_group_norm(in.x, in.weight, in.bias, in.samples, in.width, in.rest, in.groups,
                            args["eps"].toOptional<double>().value_or(kDefaultEpsilon));
  return {args.like("input", swish(y, slope).view(args.tensor("input").sizes())),
          mean.detach().to(dtype), rstd.detach().to(dtype)};
}

at::ScalarType silu_statistics_dtype(const op::Args& args) {
  const at::ScalarType dtype = args.tensor("input").scalar_type();
  const Tensor& parameter = args.tensor(args.tensor("weight").defined() ? "weight" : "bias");
  return parameter.defined() && applies_here(args, "promoted_statistics")
             ? c10::promoteTypes(dtype, parameter.scalar_type())
             : dtype;
}

op::Results group_norm_silu(const op::Args& args) {
  return swished_group_norm(args, "group", 1, silu_statistics_dtype(args));
}

op::Results group_norm_silu_shapes(const op::Args& args) {
  return group_norm_shapes(args, "group", silu_statistics_dtype(args));
}

double swish_scale(const op::Args& args) {
  return args["swish_scale"].toOptional<double>().value_or(1);
}

op::Results group_norm_swish(const op::Args& args) {
  return swished_group_norm(args, "num_groups", swish_scale(args),
                            args.floats("weight").scalar_type());
}

op::Results group_norm_swish_shapes(const op::Args& args) {
  return group_norm_shapes(args, "num_groups", args.floats("weight").scalar_type());
}

op::Results group_norm_swish_grad(const op::Args& args) {
  const GroupedInput in(args, "num_groups");
  const Tensor mean = op::widened(args.shaped("mean", {in.samples, in.groups})).contiguous();
  const Tensor rstd = op::widened(args.shaped("rstd", mean.sizes())).contiguous();
  const Tensor y = in.x.view({in.samples, in.groups, in.width / in.groups * in.rest})
                       .sub(mean.unsqueeze(2))
                       .mul_(rstd.unsqueeze(2))
                       .view_as(in.x)
                       .mul_(in.weight.unsqueeze(1))
                       .add_(in.bias.unsqueeze(1));
  const at::IntArrayRef shape = args.tensor("input").sizes();
  const Tensor grad =
      swish_slope(y, swish_scale(args)).mul_(args.shaped("grad", shape).reshape(y.sizes()));
  const auto [x_grad, weight_grad, bias_grad] =
      at::native_group_norm_backward(grad, in.x, mean, rstd, in.weight, in.samples, in.width,
                                     in.rest, in.groups, {true, true, true});
  return {args.like("input", x_grad.view(shape)), args.like("weight", weight_grad),
          args.like("bias", bias_grad)};
}

Tensor slope_of_norm(const Tensor& x, const Tensor& norm, double p, at::IntArrayRef dims) {
  if (std::isinf(p)) {
    const Tensor is_largest = x.abs().eq(norm);
    return x.sgn().mul_(is_largest).div_(is_largest.sum(dims, /*keepdim=*/true));
  }
  return x.abs().div_(norm).pow_(p - 1).masked_fill_(x.eq(0), 0).mul_(x.sgn());
}

op::Results renorm_backward(const op::Args& args) {
  constexpr double kEpsilon = 1e-7;
  const Tensor x = op::widened(args.floats("input"));
  const Tensor grad = op::widened(args.shaped("grad", x.sizes()));
  const double p = args["p"].toScalar().toDouble();
  const double most = args["maxnorm"].toScalar().toDouble();
  args.require(p > 0, "p must be positive, but got ", p);
  const int64_t kept = at::maybe_wrap_dim(args.integer("dim"), x.dim(), /*wrap_scalar=*/false);
  at::DimVector dims;
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (dim != kept) {
      dims.push_back(dim);
    }
  }
  const Tensor norm = x.norm(p, dims, /*keepdim=*/true);
  const Tensor inverse = norm.add(kEpsilon).reciprocal_();
  const Tensor through_norm =
      slope_of_norm(x, norm, p, dims).mul_(x.mul(grad).sum(dims, /*keepdim=*/true)).mul_(inverse);
  return {
      args.like("grad", grad.sub(through_norm).mul_(inverse.mul(most)).where(norm.gt(most), grad))};
}

const op::Kernels kChannelNormsKernels{
    {"npu::batch_norm_reduce", reduce,
     [](const op::Args& args) { return per_channel(args, at::kFloat); }},
    {"npu::batch_norm_gather_stats_update", gather_stats_update,
     [](const op::Args& args) { return per_channel(args, args.tensor("mean").scalar_type()); }},
    {"npu::npu_group_norm_silu", group_norm_silu, group_norm_silu_shapes},
    {"npu::npu_group_norm_swish", group_norm_swish, group_norm_swish_shapes},
    {"npu::npu_group_norm_swish_grad", group_norm_swish_grad,
     [](const op::Args& args) {
       return op::Results{args.empty_like("input"), args.empty_like("weight"),
                          args.empty_like("bias")};
     }},
    {"npu::npu_renorm_backward", renorm_backward, like_first},
};

}  // namespace
}  // namespace npu_sim::npu
