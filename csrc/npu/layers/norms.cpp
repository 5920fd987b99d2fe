// The norms over the last axes: RMS norm and layer norm, alone or after a residual sum.
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linalg_vector_norm.h>

#include "npu/arguments.h"
#include "npu/derived_gradient.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

// The trailing dims that gamma covers.
at::DimVector normalised_dims(const Tensor& gamma) {
  at::DimVector dims;
  for (int64_t dim = -gamma.dim(); dim < 0; ++dim) {
    dims.push_back(dim);
  }
  return dims;
}

const Tensor& gamma_for(const op::Args& args, const Tensor& x) {
  const Tensor& gamma = args.floats("gamma");
  args.require(gamma.dim() >= 1 && gamma.dim() <= x.dim() &&
                   x.sizes().slice(x.dim() - gamma.dim()) == gamma.sizes(),
               "gamma's shape ", gamma.sizes(), " must be the end of the input's ", x.sizes());
  return gamma;
}

const Tensor& checked_gamma(const op::Args& args, const Tensor& x) {
  const Tensor& gamma = gamma_for(args, x);
  args.require(gamma.dtype() == x.dtype() || gamma.scalar_type() == at::kFloat,
               "gamma must be float32 or of the input's dtype ", x.dtype(), ", but got ",
               gamma.dtype());
  return gamma;
}

std::vector<c10::SymInt> statistic_shape(const Tensor& x, const Tensor& gamma) {
  auto shape = x.sym_sizes().vec();
  std::fill(shape.end() - std::min(gamma.dim(), x.dim()), shape.end(), 1);
  return shape;
}

Tensor empty_statistic(const op::Args& args, const char* name) {
  const Tensor& x = args.tensor(name);
  return x.new_empty_symint(statistic_shape(x, args.tensor("gamma")), at::kFloat);
}

Tensor empty_gamma_grad(const op::Args& args) {
  return args.tensor("gamma").new_empty_symint(args.tensor("gamma").sym_sizes(), at::kFloat);
}

// A mean or rstd that the forward op returned.
Tensor saved_statistic(const op::Args& args, const char* name, const Tensor& x) {
  const auto shape = C10_AS_INTARRAYREF_SLOW_ALLOC(statistic_shape(x, args.tensor("gamma")));
  args.require(args.floats(name).numel() == c10::multiply_integers(shape), name,
               " must have the shape ", at::IntArrayRef(shape), ", but has ",
               args.tensor(name).sizes());
  return args.wide(name).reshape(shape);
}

// In fp32.
struct Normalised {
  Tensor y;
  Tensor rstd;
  Tensor mean;
};

Normalised by_rms(const op::Args& args, const Tensor& x, const Tensor& gamma) {
  const Tensor rstd = at::linalg_vector_norm(x, 2, normalised_dims(gamma), /*keepdim=*/true)
                          .square()
                          .div_(gamma.numel())
                          .add_(args.real("epsilon"))
                          .rsqrt_();
  return {.y = x.mul(rstd).mul_(gamma), .rstd = rstd.detach()};
}

Normalised by_deviation(const op::Args& args, const Tensor& x) {
  const Tensor gamma = op::widened(gamma_for(args, x));
  const Tensor mean = x.mean(normalised_dims(gamma), /*keepdim=*/true);
  const Normalised centred = by_rms(args, x.sub(mean), gamma);
  return {.y = centred.y.add_(args.shaped("beta", gamma.sizes())),
          .rstd = centred.rstd,
          .mean = mean.detach()};
}

struct Gradients {
  Tensor x;
  Tensor gamma;
};

Gradients through_rms(const op::Args& args, const Tensor& x, const Tensor& grad) {
  const Tensor gamma = args.wide("gamma");
  const Tensor rstd = saved_statistic(args, "rstd", x);
  const Tensor unit = x.mul(rstd);
  const Tensor grad_unit = grad.mul(gamma);
  const Tensor along_unit = grad_unit.mul(unit).mean(normalised_dims(gamma), /*keepdim=*/true);
  return {.x = grad_unit.addcmul_(unit, along_unit, -1).mul_(rstd),
          .gamma = unit.mul_(grad).sum_to_size(gamma.sizes())};
}

Gradients through_deviation(const op::Args& args, const Tensor& x, const Tensor& grad) {
  const at::DimVector dims = normalised_dims(gamma_for(args, x));
  Gradients grads = through_rms(args, x.sub(saved_statistic(args, "mean", x)), grad);
  grads.x.sub_(grads.x.mean(dims, /*keepdim=*/true));
  return grads;
}

Tensor beta_grad(const op::Args& args, const Tensor& grad) {
  return grad.sum_to_size(args.tensor("gamma").sizes()).clone();
}

template <int kGammaOffset>
op::Results rms_norm(const op::Args& args) {
  const Tensor& x = args.floats("input");
  const Tensor gamma = op::widened(checked_gamma(args, x));
  const Normalised norm =
      by_rms(args, op::widened(x), kGammaOffset == 0 ? gamma : gamma.add(kGammaOffset));
  return {args.like("input", norm.y), norm.rstd};
}

op::Results rms_norm_shapes(const op::Args& args) {
  return {args.empty_like("input"), empty_statistic(args, "input")};
}

op::Results rms_norm_backward(const op::Args& args) {
  const Tensor& input = args.floats("input");
  checked_gamma(args, input);
  const Gradients grads =
      through_rms(args, op::widened(input), op::widened(args.shaped("dy", input.sizes())));
  return {args.like("input", grads.x), grads.gamma};
}

op::Results rms_norm_backward_shapes(const op::Args& args) {
  return {args.empty_like("input"), empty_gamma_grad(args)};
}

// x1 + x2 in fp32.
Tensor sum_of_inputs(const op::Args& args) {
  const Tensor& x1 = args.floats("x1");
  const Tensor& x2 = args.floats("x2");
  args.require(x2.sizes() == x1.sizes(), "x1 and x2 must have one shape, but got ", x1.sizes(),
               " and ", x2.sizes());
  return op::widened(x1).add(op::widened(x2));
}

op::Results add_rms_norm(const op::Args& args) {
  const Tensor sum = sum_of_inputs(args);
  const Tensor& x1 = args.tensor("x1");
  args.require(args.tensor("x2").dtype() == x1.dtype() && gamma_for(args, x1).dtype() == x1.dtype(),
               "x1, x2 and gamma must have one dtype");
  const Normalised norm = by_rms(args, sum, args.wide("gamma"));
  return {args.like("x1", norm.y), norm.rstd, args.like("x1", sum)};
}

op::Results add_rms_norm_shapes(const op::Args& args) {
  return {args.empty_like("x1"), empty_statistic(args, "x1"), args.empty_like("x1")};
}

// The other forms rearrange the results of that op, or of its shape function.
using Function = op::Declaration::Function;

template <Function kAddRmsNorm>
op::Results with_fp32_copy(const op::Args& args) {
  op::Results results = kAddRmsNorm(args);
  const Tensor y = results[0].toTensor();
  const Tensor wide = y.new_empty_symint(y.sym_sizes(), at::kFloat);
  results.insert(results.begin(), y.is_meta() ? wide : wide.copy_(y));
  return results;
}

template <Function kAddRmsNorm>
op::Results with_rstd_first(const op::Args& args) {
  op::Results results = kAddRmsNorm(args);
  std::swap(results[0], results[1]);
  return results;
}

op::Results add_rms_norm_in_place(const op::Args& args) {
  const op::Results results = add_rms_norm(args);
  args.tensor("x1").copy_(results[0].toTensor());
  args.tensor("x2").copy_(results[2].toTensor());
  return {results[1]};
}

// Inputs of two dtypes give fp32.
at::ScalarType dtype_of_sum(const op::Args& args) {
  const Tensor& x1 = args.tensor("x1");
  return x1.dtype() == args.tensor("x2").dtype() ? x1.scalar_type() : at::kFloat;
}

op::Results add_layer_norm_shapes(const op::Args& args) {
  const Tensor& x1 = args.tensor("x1");
  const auto whole = [&] { return x1.new_empty_symint(x1.sym_sizes(), dtype_of_sum(args)); };
  return {whole(), empty_statistic(args, "x1"), empty_statistic(args, "x1"),
          args.flag("additional_output") ? whole() : x1.new_empty({0})};
}

op::Results add_layer_norm(const op::Args& args) {
  const Tensor sum = sum_of_inputs(args);
  const Normalised norm = by_deviation(args, sum);
  return {norm.y.to(dtype_of_sum(args)), norm.mean, norm.rstd,
          args.flag("additional_output") ? sum.to(dtype_of_sum(args))
                                         : args.tensor("x1").new_empty({0})};
}

op::Results add_layer_norm_backward(const op::Args& args) {
  const Tensor sum = sum_of_inputs(args);
  const auto or_zeros = [&](const char* name) {
    const Tensor given = wide_if_given(args, name, sum.sizes());
    return given.defined() ? given : sum.new_zeros(sum.sizes());
  };
  const Tensor grad = or_zeros("dy_opt");
  const Gradients grads = through_deviation(args, sum, grad);
  const Tensor x_grad = args.like("x1", grads.x.add_(or_zeros("dsum_opt")));
  return {x_grad, x_grad.clone(), grads.gamma, beta_grad(args, grad)};
}

op::Results add_layer_norm_backward_shapes(const op::Args& args) {
  return {args.empty_like("x1"), args.empty_like("x1"), empty_gamma_grad(args),
          empty_gamma_grad(args)};
}

Tensor deep_norm_input(const op::Args& args) {
  const Tensor x = op::widened(args.floats("x"));
  return op::widened(args.shaped("gx", x.sizes())).add(x, args.real("alpha"));
}

op::Results deep_norm(const op::Args& args) {
  const Normalised norm = by_deviation(args, deep_norm_input(args));
  return {norm.mean, norm.rstd, args.like("x", norm.y)};
}

op::Results deep_norm_shapes(const op::Args& args) {
  return {empty_statistic(args, "x"), empty_statistic(args, "x"), args.empty_like("x")};
}

op::Results deep_norm_backward(const op::Args& args) {
  const Tensor sum = deep_norm_input(args);
  const Tensor grad = op::widened(args.shaped("dy", sum.sizes()));
  const Gradients grads = through_deviation(args, sum, grad);
  return {args.like("x", grads.x.mul(args.real("alpha"))), args.like("gx", grads.x),
          beta_grad(args, grad), grads.gamma};
}

op::Results deep_norm_backward_shapes(const op::Args& args) {
  return {args.empty_like("x"), args.empty_like("gx"), empty_gamma_grad(args),
          empty_gamma_grad(args)};
}

op::Results layer_norm_eval(const op::Args& args) {
  const std::vector<int64_t> shape = args["normalized_shape"].toIntVector();
  const auto parameter = [&](const char* name) {
    return args.tensor(name).defined() ? op::widened(args.floats(name)).reshape(shape) : Tensor();
  };
  return {
      args.like("input", at::layer_norm(op::widened(args.floats("input")), shape,
                                        parameter("weight"), parameter("bias"), args.real("eps")))};
}

const DifferentiableResults kNormAndSum("npu::npu_add_layer_norm", {0, 3});
const DifferentiableResults kLastResult("npu::npu_deep_norm", {2});

const op::Kernels kNormsKernels{
    {"npu::npu_rms_norm", rms_norm<0>, rms_norm_shapes},
    {"npu::npu_gemma_rms_norm", rms_norm<1>, rms_norm_shapes},
    {"npu::npu_rms_norm_backward", rms_norm_backward, rms_norm_backward_shapes},
    {"npu::npu_add_rms_norm", add_rms_norm, add_rms_norm_shapes},
    {"npu::npu_add_rms_norm_cast", with_fp32_copy<add_rms_norm>,
     with_fp32_copy<add_rms_norm_shapes>},
    {"npu::npu_add_rms_norm_v2", add_rms_norm_in_place,
     [](const op::Args& args) { return op::Results{empty_statistic(args, "x1")}; }},
    {"npu::npu_add_rms_norm_v2_functional", with_rstd_first<add_rms_norm>,
     with_rstd_first<add_rms_norm_shapes>},
    {"npu::npu_add_layer_norm", add_layer_norm, add_layer_norm_shapes},
    {"npu::npu_add_layer_norm_backward", add_layer_norm_backward, add_layer_norm_backward_shapes},
    {"npu::npu_deep_norm", deep_norm, deep_norm_shapes},
    {"npu::npu_deep_norm_backward", deep_norm_backward, deep_norm_backward_shapes},
    {"npu::npu_layer_norm_eval", layer_norm_eval, like_first},
};

}  // namespace
}  // namespace npu_sim::npu
