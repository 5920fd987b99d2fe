// npu_rms_norm and npu_add_rms_norm.
#include <ATen/ops/linalg_vector_norm.h>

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

const Tensor& checked_gamma(const op::Args& args, const Tensor& x) {
  const Tensor& gamma = args.floats("gamma");
  args.require(gamma.dim() >= 1 && gamma.dim() <= x.dim() &&
                   x.sizes().slice(x.dim() - gamma.dim()) == gamma.sizes(),
               "gamma's shape ", gamma.sizes(), " must be the end of the input's ", x.sizes());
  args.require(gamma.dtype() == x.dtype() || gamma.scalar_type() == at::kFloat,
               "gamma must be float32 or of the input's dtype ", x.dtype(), ", but got ",
               gamma.dtype());
  return gamma;
}

std::vector<c10::SymInt> rstd_shape(const Tensor& x, const Tensor& gamma) {
  auto shape = x.sym_sizes().vec();
  std::fill(shape.end() - std::min(gamma.dim(), x.dim()), shape.end(), 1);
  return shape;
}

op::Results normalise(const op::Args& args, const Tensor& x, at::ScalarType dtype) {
  const Tensor gamma = args.wide("gamma");
  const Tensor rstd = at::linalg_vector_norm(x, 2, normalised_dims(gamma), /*keepdim=*/true)
                          .square()
                          .div_(gamma.numel())
                          .add_(args.real("epsilon"))
                          .rsqrt_();
  return {x.mul(rstd).mul_(gamma).to(dtype), rstd.detach()};
}

op::Results normalised_shapes(const op::Args& args, const char* name) {
  const Tensor& x = args.tensor(name);
  return {args.empty_like(name),
          x.new_empty_symint(rstd_shape(x, args.tensor("gamma")), at::kFloat)};
}

op::Results rms_norm(const op::Args& args) {
  const Tensor& x = args.floats("input");
  checked_gamma(args, x);
  return normalise(args, op::widened(x), x.scalar_type());
}

op::Results rms_norm_shapes(const op::Args& args) { return normalised_shapes(args, "input"); }

op::Results rms_norm_backward(const op::Args& args) {
  const Tensor& input = args.floats("input");
  const Tensor gamma = op::widened(checked_gamma(args, input));
  const Tensor grad = op::widened(args.shaped("dy", input.sizes()));
  const auto shape = C10_AS_INTARRAYREF_SLOW_ALLOC(rstd_shape(input, gamma));
  args.require(args.floats("rstd").numel() == c10::multiply_integers(shape),
               "rstd must have the shape ", at::IntArrayRef(shape), ", but has ",
               args.tensor("rstd").sizes());
  const Tensor rstd = args.wide("rstd").reshape(shape);
  const Tensor unit = op::widened(input).mul(rstd);
  const Tensor grad_unit = grad.mul(gamma);
  const Tensor along_unit = grad_unit.mul(unit).mean(normalised_dims(gamma), /*keepdim=*/true);
  return {args.like("input", grad_unit.addcmul_(unit, along_unit, -1).mul_(rstd)),
          unit.mul_(grad).sum_to_size(gamma.sizes())};
}

op::Results rms_norm_backward_shapes(const op::Args& args) {
  const Tensor& gamma = args.tensor("gamma");
  return {args.empty_like("input"), gamma.new_empty_symint(gamma.sym_sizes(), at::kFloat)};
}

op::Results add_rms_norm(const op::Args& args) {
  const Tensor& x1 = args.floats("x1");
  const Tensor& x2 = args.floats("x2");
  args.require(x2.sizes() == x1.sizes(), "x1 and x2 must have one shape, but got ", x1.sizes(),
               " and ", x2.sizes());
  args.require(x2.dtype() == x1.dtype() && checked_gamma(args, x1).dtype() == x1.dtype(),
               "x1, x2 and gamma must have one dtype");
  const Tensor sum = op::widened(x1).add(op::widened(x2));
  op::Results results = normalise(args, sum, x1.scalar_type());
  results.emplace_back(args.like("x1", sum));
  return results;
}

op::Results add_rms_norm_shapes(const op::Args& args) {
  op::Results results = normalised_shapes(args, "x1");
  results.emplace_back(args.empty_like("x1"));
  return results;
}

const op::Kernels kRmsNormKernels{
    {"npu::npu_rms_norm", rms_norm, rms_norm_shapes},
    {"npu::npu_rms_norm_backward", rms_norm_backward, rms_norm_backward_shapes},
    {"npu::npu_add_rms_norm", add_rms_norm, add_rms_norm_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
