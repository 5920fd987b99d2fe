// npu_rms_norm and npu_add_rms_norm.
#include <ATen/ops/linalg_vector_norm.h>

#include "fused/definition.h"

namespace npu_sim::fused {
namespace {

// The trailing dims that gamma covers.
at::DimVector normalised_dims(const Tensor& gamma) {
  at::DimVector dims;
  for (int64_t dim = -gamma.dim(); dim < 0; ++dim) {
    dims.push_back(dim);
  }
  return dims;
}

Tensor checked_gamma(const Arguments& arguments, const Tensor& x) {
  Tensor gamma = arguments.floats("gamma");
  arguments.require(gamma.dim() >= 1 && gamma.dim() <= x.dim() &&
                        x.sizes().slice(x.dim() - gamma.dim()) == gamma.sizes(),
                    "gamma's shape ", gamma.sizes(), " must be the end of the input's ", x.sizes());
  return gamma;
}

Tensor reciprocal_rms(const Arguments& arguments, const Tensor& x) {
  const Tensor gamma = arguments.tensor("gamma");
  return at::linalg_vector_norm(x, 2, normalised_dims(gamma), /*keepdim=*/true)
      .square_()
      .div_(gamma.numel())
      .add_(arguments["epsilon"].toDouble())
      .rsqrt_();
}

c10::Stack normalise(const Arguments& arguments, const Tensor& x, at::ScalarType dtype) {
  const Tensor rstd = reciprocal_rms(arguments, x);
  return {x.mul(rstd).mul_(widened(arguments.tensor("gamma"))).to(dtype), rstd};
}

c10::Stack rms_norm(const Arguments& arguments) {
  const Tensor x = arguments.floats("input");
  const Tensor gamma = checked_gamma(arguments, x);
  arguments.require(gamma.dtype() == x.dtype() || gamma.scalar_type() == at::kFloat,
                    "gamma must be float32 or of the input's dtype ", x.dtype(), ", but got ",
                    gamma.dtype());
  arguments.limit(x.dim() >= 2, "the input must have 2 to 8 dimensions.");
  return normalise(arguments, widened(x), x.scalar_type());
}

std::vector<Tensor> rms_norm_backward(const Arguments& arguments) {
  const Tensor input = arguments.tensor("input");
  const Tensor gamma = arguments.tensor("gamma");
  const Tensor x = widened(input);
  const Tensor grad = widened(arguments.tensor("grad"));
  const Tensor rstd = reciprocal_rms(arguments, x);
  const Tensor unit = x.mul(rstd);
  const Tensor grad_unit = grad.mul(widened(gamma));
  const Tensor along_unit = grad_unit.mul(unit).mean(normalised_dims(gamma), /*keepdim=*/true);
  return {grad_unit.addcmul_(unit, along_unit, -1).mul_(rstd).to(input.scalar_type()),
          unit.mul_(grad).sum_to_size(gamma.sizes()).to(gamma.scalar_type())};
}

c10::Stack add_rms_norm(const Arguments& arguments) {
  const Tensor x1 = arguments.floats("x1");
  const Tensor x2 = arguments.floats("x2");
  const Tensor gamma = checked_gamma(arguments, x1);
  arguments.require(x2.sizes() == x1.sizes(), "x1 and x2 must have one shape, but got ", x1.sizes(),
                    " and ", x2.sizes());
  arguments.require(x2.dtype() == x1.dtype() && gamma.dtype() == x1.dtype(),
                    "x1, x2 and gamma must have one dtype");
  arguments.limit(x1.numel() != 0, "empty tensors are not supported.");
  const Tensor sum = widened(x1).add(widened(x2));
  c10::Stack results = normalise(arguments, sum, x1.scalar_type());
  results.emplace_back(sum.to(x1.scalar_type()));
  return results;
}

const bool kDefined =
    define<rms_norm, rms_norm_backward>(
        "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)") &&
    define<add_rms_norm>(
        "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
        " -> (Tensor, Tensor, Tensor)");

}  // namespace
}  // namespace npu_sim::fused
