// Quantized tensors, as far as torch_npu has them: they are made, and read back as integers or
// floats.
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/q_per_channel_axis_native.h>
#include <ATen/ops/q_per_channel_scales_native.h>
#include <ATen/ops/q_per_channel_zero_points_native.h>
#include <ATen/ops/q_scale_native.h>
#include <ATen/ops/q_zero_point_native.h>
#include <ATen/ops/qscheme_native.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>

#include "op/registry.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;

// One number per channel, shaped to broadcast over `like`.
Tensor along(const Tensor& numbers, int64_t axis, const Tensor& like) {
  at::DimVector shape(like.dim(), 1);
  shape[axis] = -1;
  return numbers.to(like.device(), at::kFloat).view(shape);
}

// `steps` is the input over its scale, and is used up.
Tensor quantized(const Tensor& steps, const Tensor& zero_point, const at::QuantizerPtr& quantizer) {
  const at::ScalarType dtype = quantizer->scalar_type();
  TORCH_CHECK(dtype == at::kQInt8 || dtype == at::kQUInt8 || dtype == at::kQInt32,
              "The dtype must be qint8, quint8 or qint32, but got ", dtype);
  Tensor values = steps.round_().add_(zero_point);
  if (dtype != at::kQInt32) {  // That cast saturates by itself.
    values.clamp_(dtype == at::kQInt8 ? INT8_MIN : 0, dtype == at::kQInt8 ? INT8_MAX : UINT8_MAX);
  }
  values = values.to(c10::toUnderlying(dtype));
  Tensor result = at::detail::make_tensor<at::QTensorImpl>(
      c10::Storage(values.storage()), c10::DispatchKeySet(c10::DispatchKey::QuantizedPrivateUse1),
      c10::scalarTypeToTypeMeta(dtype), quantizer);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(values.sizes(), values.strides());
  return result;
}

Tensor per_tensor(const Tensor& self, double scale, int64_t zero_point, at::ScalarType dtype) {
  return quantized(op::widened(self).mul(1 / static_cast<float>(scale)),
                   at::full({}, zero_point, at::kFloat),
                   at::make_per_tensor_affine_quantizer(scale, zero_point, dtype));
}

Tensor per_channel(const Tensor& self, const Tensor& scales, const Tensor& zero_points, int64_t dim,
                   at::ScalarType dtype) {
  const int64_t axis = at::maybe_wrap_dim(dim, self.dim(), /*wrap_scalar=*/false);
  TORCH_CHECK(scales.numel() == self.size(axis),
              "length of scales must equal to channel, expected ", self.size(axis), " got, ",
              scales.numel());
  const auto quantizer =
      at::make_per_channel_affine_quantizer(scales.cpu(), zero_points.cpu(), axis, dtype);
  return quantized(op::widened(self).mul(along(scales, axis, self).reciprocal()),
                   along(zero_points, axis, self), quantizer);
}

Tensor int_repr(const Tensor& self) {
  return at::empty({0}, at::device(self.device()).dtype(c10::toUnderlying(self.scalar_type())))
      .set_(self.storage(), self.storage_offset(), self.sizes(), self.strides())
      .clone();
}

Tensor dequantize(const Tensor& self) {
  const Tensor values = int_repr(self).to(at::kFloat);
  if (self.qscheme() == at::kPerTensorAffine) {
    return values.sub_(self.q_zero_point()).mul_(self.q_scale());
  }
  const int64_t axis = self.q_per_channel_axis();
  return values.sub_(along(self.q_per_channel_zero_points(), axis, self))
      .mul_(along(self.q_per_channel_scales(), axis, self));
}

template <class Function>
op::Declaration on_quantized(std::string_view op, Function* function) {
  return op::direct(op, function, c10::DispatchKey::QuantizedPrivateUse1);
}

const op::Kernels kQuantizedKernels{
    op::direct("quantize_per_tensor", per_tensor),
    op::direct("quantize_per_channel", per_channel),
    on_quantized("int_repr", aten::int_repr),
    on_quantized("dequantize.self", aten::dequantize),
    on_quantized("qscheme", at::native::qscheme_quant),
    on_quantized("q_scale", at::native::q_scale_quant),
    on_quantized("q_zero_point", at::native::q_zero_point_quant),
    on_quantized("q_per_channel_axis", at::native::q_per_channel_axis),
    on_quantized("q_per_channel_scales", at::native::q_per_channel_scales),
    on_quantized("q_per_channel_zero_points", at::native::q_per_channel_zero_points),
};

}  // namespace
}  // namespace npu_sim::aten
