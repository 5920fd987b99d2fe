// npu_dtype_cast, which also knows the formats that PyTorch has no casts for.
#include "npu/quant/codec.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

// Such a format is stored in bytes.
std::optional<quant::Codec> vendor_format(const op::Args& args, std::string_view name) {
  const auto codec = quant::named_codec(args, name);
  return codec && codec->is_foreign() ? std::optional(codec->stored_as(at::kByte)) : std::nullopt;
}

// torch_npu's backward op is the same cast, from grad_dtype to input_dtype or else dtype.
op::Results recode_shapes(const op::Args& args) {
  const at::Tensor& input = args.tensor("grad");
  quant::Shape shape = input.sym_sizes().vec();
  if (const auto from = vendor_format(args, "grad_dtype")) {
    args.require(input.itemsize() == 1 && (input.dim() > 0 || !from->is_packed), "a tensor of ",
                 input.dtype(), " and the shape ", input.sym_sizes(), " cannot hold ", from->name);
    if (from->is_packed) {
      shape.back() *= 2;
    }
  }
  if (const auto to = vendor_format(args, "input_dtype")) {
    args.require_simulated(to != quant::kE8M0, "a cast to float8_e8m0fnu");
    return {to->empty(input, shape)};
  }
  const at::ScalarType dtype = args["dtype"].toScalarType();
  return {input.new_empty_symint(shape, args.dtype("input_dtype").value_or(dtype))};
}

op::Results recode(const op::Args& args) {
  const at::Tensor result = recode_shapes(args)[0].toTensor();
  const auto from = vendor_format(args, "grad_dtype");
  const auto to = vendor_format(args, "input_dtype");
  const at::Tensor values = from ? from->decode(args.tensor("grad")) : args.tensor("grad");
  return {to ? to->cast(values) : result.copy_(values)};
}

op::Results dtype_cast(const op::Args& args) {
  const at::Tensor& input = args.tensor("input");
  args.require(input.is_privateuseone(), "expected an NPU tensor, but got one on ", input.device());
  const bool takes_numbers = quant::has_argument(args, "input_dtype");
  if (takes_numbers && (vendor_format(args, "input_dtype") || vendor_format(args, "dtype"))) {
    c10::Stack stack{input, input.scalar_type(), args["input_dtype"], args["dtype"]};
    op::find_op("npu::npu_dtype_cast_backward").callBoxed(stack);
    return {stack[0]};
  }
  const at::ScalarType own = input.scalar_type();
  const at::ScalarType held = takes_numbers ? args.dtype("input_dtype").value_or(own) : own;
  const at::Tensor source = held == own ? input : input.view(held);
  return {source.to(input.device(), args.dtype("dtype").value_or(at::kFloat)).contiguous()};
}

const op::Kernels kCastKernels{{"npu::npu_dtype_cast", dtype_cast},
                               {"npu::_npu_dtype_cast", dtype_cast},
                               {"npu::npu_dtype_cast_backward", recode, recode_shapes}};

}  // namespace
}  // namespace npu_sim::npu
