// Formulas that several layers share.
#pragma once

#include <ATen/core/Tensor.h>

namespace npu_sim::npu {

// The slope at which swish() is the vendor's fast GELU.
inline constexpr double kFastGeluSlope = 1.702;

inline at::Tensor swish(const at::Tensor& x, double slope) {
  return x.mul(slope).sigmoid_().mul(x);
}

inline at::Tensor swish_slope(const at::Tensor& x, double slope) {
  const at::Tensor gate = x.mul(slope).sigmoid_();
  return gate.addcmul(x, x.mul(-slope).sigmoid_().mul_(gate).mul_(slope));
}

// The gradient of the logits whose softmax along the last axis is `y`.
inline at::Tensor softmax_slope(const at::Tensor& y, const at::Tensor& grad) {
  return grad.sub(grad.mul(y).sum(-1, /*keepdim=*/true)).mul_(y);
}

}  // namespace npu_sim::npu
