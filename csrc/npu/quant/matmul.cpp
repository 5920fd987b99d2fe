// The ops that make one product of quantised matrices.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/gelu.h>

#include "npu/arguments.h"
#include "npu/quant/product.h"
#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu::quant {
namespace {

Factor factor(const op::Args& args, const Operand& operand, std::string_view scale, Side side,
              Block block = {}) {
  const Tensor values = operand.values();
  return {values, expanded(args, scale, args.tensor(scale), values, side, block)};
}

// group_sizes gives the blocks along M, N and K.
Block block_of(const op::Args& args, Side side) {
  const c10::IValue& given = args["group_sizes"];
  const auto sizes = given.isNone() ? std::vector<int64_t>() : given.toIntVector();
  if (sizes.empty()) {
    return {};
  }
  args.require(sizes.size() == 3, "group_sizes only support input with three elements, but got ",
               sizes.size());
  args.require(std::ranges::min(sizes) >= 0 && std::ranges::max(sizes) <= UINT16_MAX,
               "group param value must conform to range [0, 65535], but got ",
               at::IntArrayRef(sizes));
  return {sizes[2], sizes[side == Side::kLeft ? 0 : 1]};
}

// For each column, and perhaps for each matrix of a batch too.
Tensor bias_for(const op::Args& args, const Tensor& result) {
  const Tensor& bias = args.tensor("bias");
  const bool is_batched = bias.defined() && result.dim() == 3 &&
                          bias.sizes() == at::IntArrayRef{result.size(0), 1, result.size(2)};
  return is_batched ? bias : column_values(args, "bias", bias, result.size(-1));
}

op::Results dequant_bias_shapes(const op::Args& args) {
  const at::ScalarType dtype = args.dtype("output_dtype").value_or(at::kHalf);
  args.require(dtype == at::kHalf || dtype == at::kBFloat16,
               "The dtype should be half or bfloat16");
  return {args.tensor("x").new_empty_symint(args.tensor("x").sym_sizes(), dtype)};
}

op::Results dequant_bias(const op::Args& args) {
  const Tensor& x = of_rank(args, "x", 2);
  args.require(x.dtype() == at::kInt, "x must be int32, but is ", x.dtype());
  return {dequant_bias_shapes(args)[0].toTensor().copy_(
      dequantized(x, along(args, "activation_scale", x, 0), along(args, "weight_scale", x),
                  Addends::of_bias(bias_for(args, x))))};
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
  const Tensor result = trans_quant_param_shapes(args)[0].toTensor();
  Tensor scale = args.tensor("scale");
  if (integer_in(args, "round_mode", 0, 1) == 1) {
    // Adding just under half of the last bit kept, and that bit, rounds to even.
    const Tensor bits = scale.view(at::kInt);
    const Tensor rounded = bits.bitwise_right_shift(13).bitwise_and_(1).add_(0xFFF).add_(bits);
    scale = rounded.view(at::kFloat).where(scale.abs().ge(0x1p-126), scale.mul(0));
  }
  return {result.copy_(encoded_scale(scale, args.tensor("offset")))};
}

op::Results quant_matmul_shapes(const op::Args& args) {
  const Operand left = Operand::of(args, args.tensor("x1"), "x1_dtype");
  const Operand right = Operand::of(args, args.tensor("x2"), "x2_dtype");
  return {left.stored.new_empty_symint(product_shape(args, left, right),
                                       product_dtype(args, "output_dtype", at::kChar))};
}

bool transposed_alike(const Tensor& x, const Tensor& scale) {
  const int64_t first = is_mx(scale) && scale.dim() > 2 ? -3 : -2;
  // A single value, or for MX a single row or column, counts as either.
  const auto is_thin = [&](const Tensor& tensor, int64_t axis) {
    const auto sides = {tensor.size(axis), tensor.size(axis + 1)};
    return (is_mx(scale) ? std::min(sides) : std::max(sides)) == 1;
  };
  return is_thin(x, -2) || is_thin(scale, first) || is_transposed(x) == is_transposed(scale, first);
}

void check_quant_matmul(const op::Args& args, const Operand& left, const Operand& right,
                        at::ScalarType dtype) {
  const Tensor& scale = args.tensor("scale");
  const Tensor& row_scale = args.tensor("pertoken_scale");
  const Tensor& bias = args.tensor("bias");
  const bool has_integers = left.codec->is_integer;
  args.require(has_integers == right.codec->is_integer && (has_integers || dtype != at::kInt),
               "there is no product of ", left.codec->name, " and ", right.codec->name, " in ",
               dtype);
  args.require(c10::isFloatingType(dtype) || dtype == kHiFloat8.storage ||
                   !(row_scale.defined() || (bias.defined() && bias.is_floating_point())),
               "pertoken_scale and a float bias need an output_dtype of float16 or bfloat16");
  rules::check(args, "int8_or_fp16",
               (dtype == at::kChar || dtype == at::kHalf) && !row_scale.defined(),
               "only int8 and float16 results without pertoken_scale are supported.");
  rules::check(args, "integer_result", !has_integers || dtype != at::kFloat,
               "for integer operands, output_dtype must be int8, int32, float16 or bfloat16.");
  if (row_scale.defined() && row_scale.dim() >= 2 && scale.dim() >= 2 &&
      left.stored.itemsize() == right.stored.itemsize() &&
      (is_mx(row_scale) ||
       (row_scale.dim() == left.stored.dim() && scale.dim() == right.stored.dim()))) {
    rules::check(args, "transposed_alike", transposed_alike(left.stored, row_scale),
                 "Input x1 tensor and pertoken_scale tensor's transpose are not same.");
    rules::check(args, "transposed_alike", transposed_alike(right.stored, scale),
                 "Input x2 tensor and scale tensor's transpose are not same.");
  }
}

op::Results quant_matmul(const op::Args& args) {
  args.ignore({"scale_dtype", "pertoken_scale_dtype"});  // Only e8m0 scales have one byte.
  const Tensor result = quant_matmul_shapes(args)[0].toTensor();
  const at::ScalarType dtype = result.scalar_type();
  const Operand x1 = Operand::of(args, args.tensor("x1"), "x1_dtype");
  const Operand x2 = Operand::of(args, args.tensor("x2"), "x2_dtype");
  check_quant_matmul(args, x1, x2, dtype);
  const Block block = block_of(args, Side::kRight);
  Factor left = factor(args, x1, "pertoken_scale", Side::kLeft, block_of(args, Side::kLeft));
  Factor right = factor(args, x2, "scale", Side::kRight, block);
  Addends addends = Addends::of_bias(bias_for(args, result));
  if (dtype == at::kInt) {
    return {store(result, scaled_product({left.values}, {right.values}, addends))};
  }

  Tensor scale = args.tensor("scale");
  const Tensor offset =
      expanded(args, "offset", args.tensor("offset"), right.values, Side::kRight, block);
  if (scale.dtype() == at::kFloat && !left.scale.defined() &&
      (dtype != at::kBFloat16 || !x1.codec->is_integer)) {
    scale = encoded_scale(right.scale, dtype == at::kChar ? offset : Tensor());
    right.scale = expanded(args, "scale", scale, right.values, Side::kRight);
  }
  if (dtype == at::kChar) {
    addends.last = is_encoded(scale) ? offset_in(scale) : offset;
  } else if (offset.defined() && x1.codec == kInt8 && x2.codec == kInt4) {
    left.values = left.values.to(at::kShort).sub_(kHalvesShortfall);
    addends.between_scales = column_values(args, "offset", offset, result.size(-1));
  } else if (offset.defined()) {
    args.require(x1.codec == kInt4, "offset needs an int8 result or an int4 x2");
    right.values = right.values.sub(offset);
  } else if (is_encoded(scale) && !x1.codec->is_integer && addends.last.defined()) {
    addends = {.to_sums = addends.last};
  }
  const Tensor values = scaled_product(left, right, addends);
  const Tensor last_scale = expanded(args, "y_scale", args.tensor("y_scale"), values, Side::kRight);
  return {store(result, last_scale.defined() ? values.mul(last_scale) : values)};
}

// For the ops whose arguments are x1, x2, x1_scale and x2_scale.
struct ScaledPair {
  explicit ScaledPair(const op::Args& args)
      : left(Operand::of(args, args.tensor("x1"), "x1_dtype")),
        right(Operand::of(args, args.tensor("x2"), "x2_dtype")),
        shape(product_shape(args, left, right)) {}

  [[nodiscard]] Tensor product(const op::Args& args, const Addends& addends = {}) const {
    args.ignore({"x1_scale_dtype", "x2_scale_dtype"});
    const auto scaled = [&](const Operand& operand, std::string_view scale, Side side) {
      return factor(args, operand, scale, side,
                    has_argument(args, "group_sizes") ? block_of(args, side) : Block());
    };
    return scaled_product(scaled(left, "x1_scale", Side::kLeft),
                          scaled(right, "x2_scale", Side::kRight), addends);
  }

  Operand left;
  Operand right;
  Shape shape;
};

Tensor pair_product(const op::Args& args) { return ScaledPair(args).product(args); }

op::Results matmul_gelu_shapes(const op::Args& args) {
  const bool is_bf16 = args.tensor("x2_scale").dtype() == at::kBFloat16;
  return {args.tensor("x1").new_empty_symint(ScaledPair(args).shape,
                                             is_bf16 ? at::kBFloat16 : at::kHalf)};
}

op::Results matmul_gelu(const op::Args& args) {
  const Tensor result = matmul_gelu_shapes(args)[0].toTensor();
  const std::string form = args["approximate"].toOptional<std::string>().value_or("gelu_erf");
  args.require(form == "gelu_erf" || form == "gelu_tanh",
               "approximate must be 'gelu_tanh' or 'gelu_erf', but got: ", form);
  const Tensor values = ScaledPair(args).product(args, Addends::of_bias(bias_for(args, result)));
  return {result.copy_(at::gelu(values, form == "gelu_erf" ? "none" : "tanh"))};
}

op::Results summed_batches_shapes(const op::Args& args) {
  const Tensor& x = of_rank(args, "x1", 3);
  of_rank(args, "x2", 3);
  const Shape shape = ScaledPair(args).shape;
  return {x.new_empty_symint({shape[1], shape[2]}, at::kBFloat16)};
}

op::Results summed_batches(const op::Args& args) {
  const Tensor result = summed_batches_shapes(args)[0].toTensor();
  const ScaledPair pair(args);
  const Tensor left = pair.left.values();
  const Tensor rows = op::widened(args.shaped("x1_scale", left.sizes().slice(0, 2)));
  const Tensor products = scaled_product({left, rows.unsqueeze(-1)},
                                         factor(args, pair.right, "x2_scale", Side::kRight));
  return {result.copy_(products.sum(0))};
}

Operand quantised_weight(const op::Args& args) {
  return Operand::of(args, args.tensor("weight"), "weight_dtype");
}

op::Results weight_quant_shapes(const op::Args& args) {
  const Tensor& x = args.floats("x");
  return {x.new_empty_symint(product_shape(args, Operand::any(args, x, ""), quantised_weight(args)),
                             args.tensor("quant_scale").defined() ? at::kChar : x.scalar_type())};
}

op::Results weight_quant(const op::Args& args) {
  const Tensor result = weight_quant_shapes(args)[0].toTensor();
  const Tensor& x = args.tensor("x");
  integer_in(args, "inner_precise", 0, 1);
  const int64_t group = args.integer("antiquant_group_size");
  args.require(group == 0 || (group > 0 && group < x.size(-1) && group % 32 == 0),
               "antiquant_group_size can be either 0 or a multiple of 32 within the range 32 to "
               "weight_k_dim - 1, but is ",
               group);
  const Tensor weight = quantised_weight(args).values();
  const auto of_weight = [&](std::string_view name) {
    const Block block{.along = group != 0 ? group : x.size(-1)};
    return expanded(args, name, args.tensor(name), weight, Side::kRight, block);
  };
  const Tensor values =
      scaled_product({x},
                     {restored_weight(weight, of_weight("antiquant_scale"),
                                      of_weight("antiquant_offset"), x.scalar_type())},
                     {.last = bias_for(args, result)});

  const Tensor& given = args.tensor("quant_scale");
  const Tensor offset = along(args, "quant_offset", values);
  if (!given.defined()) {
    args.require(!offset.defined(), "quant_offset cannot exist in isolation from quant_scale");
    return {result.copy_(values)};
  }
  const Tensor scale =
      is_encoded(given) ? given : encoded_scale(along(args, "quant_scale", values), offset);
  return {store(result, values.mul(expanded(args, "quant_scale", scale, values, Side::kRight))
                            .add_(offset_in(scale)))};
}

// x2 is [N, K]. Each operand has e8m0 scales, and fp32 ones for longer blocks.
op::Results dual_level_matmul_shapes(const op::Args& args) {
  const Tensor& left = of_rank(args, "x1", 2);
  const Tensor& right = of_rank(args, "x2", 2);
  args.require(
      left.itemsize() == 1 && right.itemsize() == 1 && left.sym_size(1) == right.sym_size(1),
      "x1 and x2 must be bytes of the shapes [M, K / 2] and [N, K / 2], but are ", left.dtype(),
      " of ", left.sym_sizes(), " and ", right.dtype(), " of ", right.sym_sizes());
  return {left.new_empty_symint({left.sym_size(0), right.sym_size(0)},
                                float_dtype(args, "output_dtype", at::kBFloat16))};
}

op::Results dual_level_matmul(const op::Args& args) {
  const Tensor result = dual_level_matmul_shapes(args)[0].toTensor();
  const auto levels = [&](const std::string& name, Side side) {
    Tensor values = kE2M1.decode(args.tensor(name));
    const std::string fine = name + "_level1_scale";
    const std::string coarse = name + "_level0_scale";
    values.mul_(expanded(args, fine, args.tensor(fine), values, Side::kLeft));
    values = side == Side::kLeft ? values : values.t();
    return Factor{values,
                  expanded(args, coarse, args.tensor(coarse), values, side, {kCoarseBlock})};
  };
  return {result.copy_(scaled_product(levels("x1", Side::kLeft), levels("x2", Side::kRight),
                                      {.last = bias_for(args, result)}))};
}

// In the order [batch, rows, columns], which an e8m0 scale shares with its operand.
Tensor batch_first(const op::Args& args, bool is_left, const Tensor& tensor) {
  using Axes = std::vector<int64_t>;
  const c10::IValue& given = args[is_left ? "perm_x1" : "perm_x2"];
  const Axes usual = is_left ? Axes{1, 0, 2} : Axes{0, 1, 2};
  Axes axes = given.isNone() ? usual : given.toIntVector();
  args.require(axes == usual || (!is_left && axes == Axes{0, 2, 1}),
               "perm_x1 must be [1, 0, 2], and perm_x2 [0, 1, 2] or [0, 2, 1], but one is ",
               at::IntArrayRef(axes));
  if (!tensor.defined() || tensor.dim() < 3) {
    return tensor;
  }
  if (tensor.dim() == 4) {
    axes.push_back(3);
  }
  return tensor.permute(axes);
}

Operand batched_operand(const op::Args& args, bool is_left) {
  return Operand::of(args, batch_first(args, is_left, of_rank(args, is_left ? "x1" : "x2", 3)),
                     is_left ? "x1_dtype" : "x2_dtype");
}

op::Results transposed_matmul_shapes(const op::Args& args) {
  Shape shape = product_shape(args, batched_operand(args, true), batched_operand(args, false));
  std::swap(shape[0], shape[1]);
  args.require(
      args["perm_y"].isNone() || args["perm_y"].toIntVector() == std::vector<int64_t>{1, 0, 2},
      "perm_y must be [1, 0, 2]");
  return {args.tensor("x1").new_empty_symint(shape, product_dtype(args, "dtype", at::kHalf))};
}

op::Results transposed_matmul(const op::Args& args) {
  const Tensor result = transposed_matmul_shapes(args)[0].toTensor();
  const auto scaled = [&](std::string_view name, Side side) {
    const Tensor values = batched_operand(args, side == Side::kLeft).values();
    const Tensor scale = batch_first(args, side == Side::kLeft, args.tensor(name));
    return Factor{values, expanded(args, name, scale, values, side, block_of(args, side))};
  };
  const Tensor values =
      scaled_product(scaled("x1_scale", Side::kLeft), scaled("x2_scale", Side::kRight));
  return {store(result, values.transpose(0, 1))};
}

const op::Kernels kMatmulKernels{
    {"npu::npu_dequant_bias", dequant_bias, dequant_bias_shapes},
    {"npu::npu_trans_quant_param", trans_quant_param, trans_quant_param_shapes},
    {"npu::npu_quant_matmul", quant_matmul, quant_matmul_shapes},
    {"npu::npu_add_quant_matmul", accumulating<pair_product, false>, like_first},
    {"npu::npu_add_quant_matmul_", accumulating<pair_product, true>, first_itself},
    {"npu::npu_quant_matmul_gelu", matmul_gelu, matmul_gelu_shapes},
    {"npu::npu_quant_matmul_reduce_sum", summed_batches, summed_batches_shapes},
    {"npu::npu_weight_quant_batchmatmul", weight_quant, weight_quant_shapes},
    {"npu::npu_dual_level_quant_matmul", dual_level_matmul, dual_level_matmul_shapes},
    {"npu::npu_transpose_quant_batchmatmul", transposed_matmul, transposed_matmul_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::quant
