#include "npu/quant/product.h"

#include <ATen/ExpandUtils.h>

#include "rules/precision.h"

namespace npu_sim::npu::quant {
namespace {

// An encoded scale holds the top 19 bits of the fp32 scale, a 9-bit integer offset, and a flag.
constexpr int32_t kScaleBits = ~0x1FFF;
constexpr int64_t kOffsetUnit = int64_t{1} << 37;
constexpr int64_t kOffsets = 512;
constexpr int64_t kEncodedFlag = kOffsetUnit * kOffsets;

bool packs_rows(const Operand& operand) {
  return operand.codec && operand.codec->is_packed && is_transposed(operand.stored);
}

// Along the sum, e8m0 scales come in pairs or, for a weight, may also be a plain matrix.
Tensor scale_matrix(const Tensor& given, Side side) {
  const auto axis = static_cast<int64_t>(side);
  if (is_mx(given) && given.dim() > 2 && given.size(-1) == 2) {
    return unpaired(given, given.dim() - 1 + axis);
  }
  Tensor wide;
  if (is_encoded(given)) {
    wide = given.view(at::kLong).to(at::kInt).bitwise_and_(kScaleBits).view(at::kFloat);
  } else {
    wide = is_mx(given) ? kE8M0.decode(given) : given.to(at::kFloat);
  }
  return wide.dim() < 2 ? wide.reshape(-1).unsqueeze(axis) : wide;
}

// A scale that varies along the sum has to be applied before it.
Factor with_blocks_applied(const Factor& factor, Side side) {
  const bool varies = factor.scale.defined() && factor.scale.size(static_cast<int64_t>(side)) != 1;
  return varies ? Factor{factor.scale.mul(factor.values)} : factor;
}

Tensor exact_product(const Tensor& left, const Tensor& right) {
  if (left.is_floating_point() || right.is_floating_point()) {
    return rules::product(left.to(at::kFloat), right.to(at::kFloat));
  }
  // The CPU multiplies floats much faster than integers, and these hold every sum exactly.
  constexpr int64_t kLongestInFloat = (1 << 24) / (128 * 128);
  const bool fits = left.size(-1) <= kLongestInFloat && left.itemsize() == 1;
  const at::ScalarType dtype = fits ? at::kFloat : at::kDouble;
  return left.to(dtype).matmul(right.to(dtype)).to(at::kLong).to(at::kInt);
}

}  // namespace

Operand Operand::of(const op::Args& args, const Tensor& stored, std::string_view dtype_name) {
  args.require(stored.dim() >= 2, "an operand needs at least 2 dimensions, but has the shape ",
               stored.sym_sizes());
  return {stored, codec_of(args, stored, dtype_name)};
}

Operand Operand::any(const op::Args& args, const Tensor& stored, std::string_view dtype_name) {
  const bool is_plain = stored.is_floating_point() && stored.itemsize() > 1 && stored.dim() >= 2 &&
                        stored.dtype() != at::kDouble && !named_codec(args, dtype_name);
  return is_plain ? Operand{stored} : of(args, stored, dtype_name);
}

Shape Operand::shape() const {
  Shape sizes = stored.sym_sizes().vec();
  if (codec) {
    sizes.end()[packs_rows(*this) ? -2 : -1] *= codec->values_per_item(stored.scalar_type());
  }
  return sizes;
}

Tensor Operand::values() const {
  if (!codec) {
    return stored;
  }
  return packs_rows(*this) ? codec->decode(stored.mT()).mT() : codec->decode(stored);
}

bool is_transposed(const Tensor& tensor, int64_t first) {
  return tensor.sym_stride(first + 1) == tensor.sym_stride(first) * tensor.sym_size(first) &&
         (tensor.sym_size(first) != 1 || tensor.sym_size(first + 1) != 1);
}

Shape product_shape(const op::Args& args, const Operand& left, const Operand& right) {
  const Shape rows = left.shape();
  const Shape columns = right.shape();
  args.require(rows.back() == columns.end()[-2],
               "expected x1 [..., M, K] and x2 [..., K, N], but they hold ",
               c10::SymIntArrayRef(rows), " and ", c10::SymIntArrayRef(columns), " values");
  Shape shape =
      at::infer_size_symint({rows.data(), rows.size() - 2}, {columns.data(), columns.size() - 2});
  shape.insert(shape.end(), {rows.end()[-2], columns.back()});
  return shape;
}

at::ScalarType product_dtype(const op::Args& args, std::string_view name, at::ScalarType unset) {
  if (named_codec(args, name) == kHiFloat8) {
    return kHiFloat8.storage;
  }
  const at::ScalarType dtype = args.dtype(name).value_or(unset);
  args.require(dtype == at::kChar || dtype == at::kInt || dtype == at::kFloat ||
                   dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat8_e4m3fn,
               name, " must be int8, int32, float16, bfloat16, float32, float8_e4m3fn or ",
               "hifloat8, but got ", dtype);
  return dtype;
}

Tensor store(const Tensor& result, const Tensor& values) {
  for (const Codec& codec : {kInt8, kE4M3, kHiFloat8}) {
    if (result.dtype() == codec.storage) {
      return result.copy_(codec.encode(values));
    }
  }
  return result.copy_(values);
}

Tensor encoded_scale(const Tensor& scale, const Tensor& offset) {
  Tensor bits = scale.view(at::kInt)
                    .bitwise_and(kScaleBits)
                    .to(at::kLong)
                    .bitwise_and_(UINT32_MAX)
                    .add_(kEncodedFlag);
  if (!offset.defined()) {
    return bits;
  }
  const Tensor whole = offset.round().clamp_(-kOffsets / 2, kOffsets / 2 - 1).to(at::kLong);
  return bits.add(whole.remainder(kOffsets), kOffsetUnit);
}

Tensor offset_in(const Tensor& encoded) {
  const Tensor field = encoded.view(at::kLong).floor_divide(kOffsetUnit);
  return field.add_(kOffsets / 2).remainder_(kOffsets).sub_(kOffsets / 2);
}

Tensor expanded(const op::Args& args, std::string_view name, const Tensor& given,
                const Tensor& values, Side side, Block block) {
  if (!given.defined()) {
    return given;
  }
  const auto require = [&](bool holds) {
    args.require(holds, name, " must have one value, one for each ",
                 side == Side::kLeft ? "row" : "column", " or one for each block of a matrix of ",
                 values.sizes(), ", but has the shape ", given.sizes());
  };
  Tensor scale = scale_matrix(given, side);
  for (const int64_t axis : {-2, -1}) {
    const bool is_summed = axis == static_cast<int64_t>(side);
    const int64_t length = values.size(axis);
    const int64_t count = scale.size(axis);
    if (is_summed && is_mx(given)) {
      require(count == 2 * blocks_in(length, kMxPair) || count == blocks_in(length, kMxBlock));
      scale = spread(scale, axis, kMxBlock, length);
    } else if (count != 1 && count != length) {
      require(count > 0 && given.dim() > 1);
      const int64_t asked = is_summed ? block.along : block.across;
      const int64_t size = asked > 1 ? asked : std::max<int64_t>(length / count, 1);
      require(blocks_in(length, size) == count &&
              (asked > 1 || (is_summed && length % count == 0)));
      scale = spread(scale, axis, size, length);
    }
  }
  while (scale.dim() > values.dim() && scale.size(0) == 1) {
    scale = scale[0];
  }
  require(at::is_expandable_to(scale.sizes(), values.sizes()));
  return scale;
}

Tensor dequantized(const Tensor& sums, const Tensor& left_scale, const Tensor& right_scale,
                   const Addends& addends) {
  Tensor result = addends.to_sums.defined() ? sums.add(addends.to_sums) : sums;
  result = right_scale.defined() ? result.mul(right_scale) : result;
  result = addends.between_scales.defined() ? result.add(addends.between_scales) : result;
  result = left_scale.defined() ? result.mul(left_scale) : result;
  return addends.last.defined() ? result.add(op::widened(addends.last)) : result;
}

Tensor scaled_product(const Factor& left, const Factor& right, const Addends& addends) {
  const Factor rows = with_blocks_applied(left, Side::kLeft);
  const Factor columns = with_blocks_applied(right, Side::kRight);
  return dequantized(exact_product(rows.values, columns.values), rows.scale, columns.scale,
                     addends);
}

Tensor restored_weight(const Tensor& values, const Tensor& scale, const Tensor& offset,
                       at::ScalarType dtype) {
  return (offset.defined() ? offset.add(values) : values).mul(scale).to(dtype);
}

Tensor column_values(const op::Args& args, std::string_view name, const Tensor& given,
                     int64_t columns) {
  if (!given.defined()) {
    return given;
  }
  args.require(given.dim() > 0 && given.size(-1) == columns && given.numel() == columns, name,
               " must have the shape [", columns, "], but has ", given.sizes());
  return given.reshape(columns);
}

Tensor accumulate(const op::Args& args, const Tensor& total, const Tensor& term) {
  args.require(total.dtype() == at::kFloat && total.dim() >= 2 && total.numel() == term.numel() &&
                   total.size(-1) == term.size(-1),
               "the input must be float32 of ", term.sizes(), ", but is ", total.dtype(), " of ",
               total.sizes());
  return total.add_(term.reshape(total.sizes()));
}

}  // namespace npu_sim::npu::quant
