// npu_renorm_backward: the gradient of torch.renorm.
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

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

const op::Kernels kRenormKernels{
    {"npu::npu_renorm_backward", renorm_backward,
     [](const op::Args& args) { return op::Results{args.empty_like("grad")}; }},
};

}  // namespace
}  // namespace npu_sim::npu
