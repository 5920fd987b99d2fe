// npu_dequant_bias and npu_quant_matmul: integer sums, scaled by column and by row.
#include <ATen/ExpandUtils.h>

#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

// Undefined for None.
Tensor vector_of(const op::Args& args, const char* name, int64_t size, bool may_be_one = false) {
  const Tensor& given = args.tensor(name);
  if (given.defined()) {
    args.require(given.dim() == 1 && (given.numel() == size || (may_be_one && given.numel() == 1)),
                 name, " must have the shape [", size, "], but has ", given.sizes());
  }
  return given;
}

// An integer bias is added before the scales, and a float one after.
Tensor dequantized(const Tensor& sums, const Tensor& column_scale, const Tensor& row_scale,
                   const Tensor& bias) {
  const bool bias_first = bias.defined() && !bias.is_floating_point();
  Tensor result = (bias_first ? sums.add(bias) : sums).to(at::kFloat).mul_(column_scale);
  if (row_scale.defined()) {
    result.mul_(row_scale.unsqueeze(1));
  }
  return bias.defined() && !bias_first ? result.add_(bias) : result;
}

op::Results dequant_bias_shapes(const op::Args& args) {
  const at::ScalarType dtype = args.dtype("output_dtype").value_or(at::kHalf);
  args.require(dtype == at::kHalf || dtype == at::kBFloat16,
               "The dtype should be half or bfloat16");
  return {args.tensor("x").new_empty_symint(args.tensor("x").sym_sizes(), dtype)};
}

op::Results dequant_bias(const op::Args& args) {
  const Tensor& x = args.tensor("x");
  args.require(x.dim() == 2 && x.scalar_type() == at::kInt, "x must be a 2-D int32 tensor, but is ",
               x.dtype(), " of ", x.sizes());
  return {dequant_bias_shapes(args)[0].toTensor().copy_(dequantized(
      x, vector_of(args, "weight_scale", x.size(1)), vector_of(args, "activation_scale", x.size(0)),
      vector_of(args, "bias", x.size(1))))};
}

// The matrix unit takes a scale and an offset as one int64: the top 19 bits of the fp32 scale, a
// 9-bit integer offset, and a flag.
constexpr int32_t kScaleBits = ~0x1FFF;
constexpr int64_t kOffsetUnit = int64_t{1} << 37;
constexpr int64_t kOffsets = 512;
constexpr int64_t kFlag = kOffsetUnit * kOffsets;

Tensor encoded(const Tensor& scale, const Tensor& offset) {
  Tensor bits = scale.view(at::kInt)
                    .bitwise_and(kScaleBits)
                    .to(at::kLong)
                    .bitwise_and_(UINT32_MAX)
                    .add_(kFlag);
  if (!offset.defined()) {
    return bits;
  }
  const Tensor whole = offset.round().clamp_(-kOffsets / 2, kOffsets / 2 - 1).to(at::kLong);
  return bits.add(whole.remainder(kOffsets), kOffsetUnit);
}

std::pair<Tensor, Tensor> decoded(const Tensor& code) {
  return {
      code.to(at::kInt).bitwise_and_(kScaleBits).view(at::kFloat),
      code.floor_divide(kOffsetUnit).add_(kOffsets / 2).remainder_(kOffsets).sub_(kOffsets / 2)};
}

op::Results trans_quant_param_shapes(const op::Args& args) {
  const Tensor& scale = args.tensor("scale");
  const Tensor& offset = args.tensor("offset");
  args.require(
      scale.scalar_type() == at::kFloat && (!offset.defined() || offset.dtype() == scale.dtype()),
      "scale and offset must be float32");
  const Tensor& other = offset.defined() ? offset : scale;
  return {scale.new_empty_symint(at::infer_size_symint(scale.sym_sizes(), other.sym_sizes()),
                                 at::kLong)};
}

op::Results trans_quant_param(const op::Args& args) {
  return {trans_quant_param_shapes(args)[0].toTensor().copy_(
      encoded(args.tensor("scale"), args.tensor("offset")))};
}

op::Results quant_matmul_shapes(const op::Args& args) {
  const Tensor& left = args.tensor("x1");
  const Tensor& right = args.tensor("x2");
  args.require_simulated(left.scalar_type() == at::kChar && right.scalar_type() == at::kChar,
                         c10::str("a product of ", left.dtype(), " and ", right.dtype()));
  args.require(left.dim() >= 2 && right.dim() >= 2 && left.sym_size(-1) == right.sym_size(-2),
               "expected x1 [..., M, K] and x2 [..., K, N], but got ", left.sym_sizes(), " and ",
               right.sym_sizes());
  const at::ScalarType dtype = args.dtype("output_dtype").value_or(at::kChar);
  args.require_simulated(dtype != at::kFloat && !c10::isFloat8Type(dtype),
                         c10::str("output_dtype=", dtype));
  args.require(dtype == at::kChar || dtype == at::kInt || c10::isReducedFloatingType(dtype),
               "output_dtype must be int8, int32, float16 or bfloat16, but got ", dtype);
  auto shape = at::infer_size_symint(left.sym_sizes().slice(0, left.dim() - 2),
                                     right.sym_sizes().slice(0, right.dim() - 2));
  shape.insert(shape.end(), {left.sym_size(-2), right.sym_size(-1)});
  return {left.new_empty_symint(shape, dtype)};
}

op::Results quant_matmul(const op::Args& args) {
  const Tensor result = quant_matmul_shapes(args)[0].toTensor();
  const int64_t columns = result.size(-1);
  Tensor scale = vector_of(args, "scale", columns, /*may_be_one=*/true);
  Tensor offset = vector_of(args, "offset", columns, /*may_be_one=*/true);
  const Tensor row_scale = vector_of(args, "pertoken_scale", result.size(-2));
  const Tensor& bias = args.tensor("bias");
  if (!bias.defined() || result.dim() != 3 ||
      bias.sizes() != at::IntArrayRef{result.size(0), 1, columns}) {
    vector_of(args, "bias", columns);
  }
  args.require(result.is_floating_point() ||
                   !(row_scale.defined() || (bias.defined() && bias.is_floating_point())),
               "pertoken_scale and a float bias need an output_dtype of float16 or bfloat16");
  args.require_simulated(!offset.defined() || result.scalar_type() == at::kChar,
                         "offset with a result that is not int8");
  rules::check(args, "int8_or_fp16",
               (result.scalar_type() == at::kChar || result.scalar_type() == at::kHalf) &&
                   !row_scale.defined(),
               "only int8 and float16 results without pertoken_scale are supported.");

  // float64 holds these sums exactly, and the CPU multiplies it much faster than integers.
  const Tensor sums =
      args.tensor("x1").to(at::kDouble).matmul(args.tensor("x2").to(at::kDouble)).to(at::kInt);
  if (result.scalar_type() == at::kInt) {
    return {bias.defined() ? sums.add_(bias) : sums};
  }
  if (scale.scalar_type() == at::kFloat && !row_scale.defined() &&
      result.scalar_type() != at::kBFloat16) {
    scale = encoded(scale, offset);
  }
  if (!scale.is_floating_point()) {
    args.require(scale.element_size() == sizeof(int64_t), "an integer scale must have 64 bits");
    std::tie(scale, offset) = decoded(scale.view(at::kLong));
  }
  const Tensor values = dequantized(sums, scale, row_scale, bias);
  if (result.scalar_type() == at::kChar) {
    (offset.defined() ? values.add_(offset) : values).round_().clamp_(INT8_MIN, INT8_MAX);
  }
  return {result.copy_(values)};
}

const op::Kernels kDequantizeKernels{
    {"npu::npu_dequant_bias", dequant_bias, dequant_bias_shapes},
    {"npu::npu_trans_quant_param", trans_quant_param, trans_quant_param_shapes},
    {"npu::npu_quant_matmul", quant_matmul, quant_matmul_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
