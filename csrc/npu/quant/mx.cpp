// The ops that quantise to MX formats, and back.
#include "npu/quant/mx.h"

#include <cmath>

#include "op/registry.h"

namespace npu_sim::npu::quant {
namespace {

Tensor paired(const Tensor& exponents, int64_t axis) {
  axis = at::maybe_wrap_dim(axis, exponents.dim());
  const int64_t pairs = blocks_in(exponents.size(axis), 2);
  return padded(exponents, axis, 2 * pairs).unflatten(axis, {pairs, 2}).movedim(axis + 1, -1);
}

// The values of `x` over their blocks' scales, and those scales.
Quantized mx_scaled(const Mx& mx, const Tensor& x, int64_t axis) {
  const Tensor exponents = mx.exponents(block_peaks(x.abs(), axis, mx.block));
  return {x.div(spread(kE8M0.decode(exponents), axis, mx.block, x.size(axis))),
          paired(exponents, axis)};
}

}  // namespace

Mx Mx::of(const op::Args& args) {
  Mx mx{target(args, "dst_type", {kE2M1, kE1M2, kE4M3, kE5M2})};
  mx.rounding = rounding_of(args, mx.codec);
  const int64_t algorithm = option(args, "scale_alg", 0);
  args.require(algorithm == 0 || algorithm == 1 || (algorithm == 2 && mx.codec.is_packed),
               "scale_alg must be 0, 1 or, for float4, 2, but got ", algorithm);
  const double given = real_option(args, "dst_type_max") + real_option(args, "max_dtype_value");
  if (algorithm == 2) {
    args.require(given == 0 || (given >= mx.codec.most && given <= 2 * mx.codec.most),
                 "dst_type_max must be 0, or from ", mx.codec.most, " to ", 2 * mx.codec.most,
                 ", but got ", given);
    mx.ceiling = given == 0 ? mx.codec.most : given;
  } else if (algorithm == 1 && !mx.codec.is_packed) {
    mx.ceiling = mx.codec.most;
  }
  mx.least_peak = real_option(args, "max_low_bound");
  args.require(mx.least_peak == 0 || (mx.least_peak > 0 && algorithm == 1),
               "max_low_bound must be 0, or positive with scale_alg=1, but got ", mx.least_peak);
  return mx;
}

// An e8m0 byte is the exponent field of an fp32.
Tensor Mx::exponents(const Tensor& peaks) const {
  constexpr int kFraction = (1 << 23) - 1;
  Tensor fields;
  if (ceiling == 0) {
    fields = peaks.view(at::kInt).bitwise_right_shift(23).sub_(std::ilogb(codec.most));
  } else {
    const Tensor bits = peaks.clamp_min(least_peak).div_(ceiling).view(at::kInt);
    fields = bits.bitwise_right_shift(23).add_(bits.bitwise_and(kFraction).ne(0));
    fields.masked_fill_(bits.le(1 << 22), 0);  // At most 2^-127, which is subnormal.
  }
  return fields.clamp_(0, 254).masked_fill_(peaks.isfinite().logical_not_(), 255).to(at::kByte);
}

Quantized Mx::quantized(const Tensor& x, int64_t axis) const {
  const auto [values, scale] = mx_scaled(*this, x, at::maybe_wrap_dim(axis, x.dim(), false));
  return {codec.encode(values, rounding), scale.contiguous()};
}

Quantized Mx::quantized(const Tensor& x, at::IntArrayRef group_sizes) const {
  const Tensor scale = empty_grouped(x, x.sym_sizes().vec(), std::ssize(group_sizes)).scale;
  const Tensor values = scaled_by_group(x, 0, group_sizes, kMxPair, scale, [&](const Tensor& rows) {
    return mx_scaled(*this, rows, 0);
  });
  return {codec.encode(values, rounding), scale};
}

Quantized Mx::empty(const Tensor& like, const Shape& shape, int64_t axis) const {
  axis = at::maybe_wrap_dim(axis, std::ssize(shape), /*wrap_scalar=*/false);
  Shape pairs = shape;
  pairs[axis] = blocks_in(shape[axis], 2 * block);
  pairs.emplace_back(2);
  return {codec.empty(like, shape), like.new_empty_symint(pairs, at::kByte)};
}

Quantized Mx::empty_grouped(const Tensor& like, const Shape& shape,
                            const c10::SymInt& groups) const {
  TORCH_CHECK(shape.size() == 2, "X dimNum should be 2, got ", shape.size());
  return {codec.empty(like, shape),
          like.new_empty_symint({shape[0] / kMxPair + groups, shape[1], 2}, at::kByte)};
}

namespace {

Mx with_block_size(const op::Args& args) {
  Mx mx = Mx::of(args);
  mx.block = args.integer("block_size");
  args.require(
      mx.block > 0 && mx.block <= 1024 && mx.block % kMxBlock == 0,
      "block_size must be divisible by 32 and no greater than 1024, greater than 0, but is ",
      mx.block);
  return mx;
}

Tensor wide_input(const op::Args& args) { return op::widened(args.floats("input")); }

Quantized empty_input(const op::Args& args, const Mx& mx, int64_t axis) {
  return mx.empty(args.tensor("input"), args.tensor("input").sym_sizes().vec(), axis);
}

op::Results mx_quant(const op::Args& args) {
  return with_block_size(args).quantized(wide_input(args), args.integer("axis")).results();
}

op::Results mx_quant_shapes(const op::Args& args) {
  return empty_input(args, with_block_size(args), args.integer("axis")).results();
}

op::Results dual_axis(const op::Args& args) {
  const Mx mx = Mx::of(args);
  const Tensor x = wide_input(args);
  return mx.quantized(x, -1).results(mx.quantized(x, -2));
}

op::Results dual_axis_shapes(const op::Args& args) {
  const Mx mx = Mx::of(args);
  return empty_input(args, mx, -1).results(empty_input(args, mx, -2));
}

op::Results block_mx_shapes(const op::Args& args) {
  const op::Results all = dual_axis_shapes(args);
  return {all[0], all[1], all[3]};
}

// Square blocks, so that the values serve a product along either axis.
op::Results block_mx(const op::Args& args) {
  const Mx mx = Mx::of(args);
  const Tensor x = wide_input(args);
  args.require(x.dim() >= 2, "The input should be at least 2D");
  const Tensor exponents =
      mx.exponents(block_peaks(block_peaks(x.abs(), -1, kMxBlock), -2, kMxBlock));
  const Tensor by_row = spread(exponents, -2, kMxBlock, x.size(-2));
  const Tensor scaled = x.div(spread(kE8M0.decode(by_row), -1, kMxBlock, x.size(-1)));
  return {mx.codec.encode(scaled, mx.rounding), paired(by_row, -1),
          paired(spread(exponents, -1, kMxBlock, x.size(-1)), -2)};
}

op::Results grouped_mx_shapes(const op::Args& args) {
  const Tensor& x = args.tensor("x");
  args.require(args.integer("blocksize") == kMxBlock, "Parameter blocksize must be 32, got ",
               args.integer("blocksize"));
  return Mx::of(args)
      .empty_grouped(x, x.sym_sizes().vec(), args.tensor("group_index").sym_numel())
      .results();
}

op::Results grouped_mx(const op::Args& args) {
  grouped_mx_shapes(args);
  const Tensor x = op::widened(args.floats("x"));
  return Mx::of(args).quantized(x, covering_groups(args, "group_index", x.size(0))).results();
}

op::Results dual_level_shapes(const op::Args& args) {
  const auto [values, fine] = empty_input(args, {kE2M1}, -1);
  Shape shape = args.tensor("input").sym_sizes().vec();
  shape.back() = blocks_in(shape.back(), kCoarseBlock);
  return {values, values.new_empty_symint(shape, at::kFloat), fine};
}

op::Results dual_level(const op::Args& args) {
  dual_level_shapes(args);
  const Tensor smooth = along(args, "smooth_scale", args.tensor("input"));
  const Tensor x = smooth.defined() ? op::widened(args.like("input", wide_input(args).mul(smooth)))
                                    : wide_input(args);
  const Tensor coarse = block_peaks(x.abs(), -1, kCoarseBlock).div_(kE2M1.most);
  const Tensor scaled =
      x.div(spread(coarse, -1, kCoarseBlock, x.size(-1))).masked_fill_(x.eq(0), 0);
  const Mx mx{kE2M1, rounding_of(args, kE2M1)};
  const auto [values, fine] = mx.quantized(op::widened(args.like("input", scaled)));
  return {values, coarse, fine};
}

op::Results anti_mx_shapes(const op::Args& args) {
  const Tensor& x = args.tensor("x");
  const Codec codec = target(args, "src_type", {kE2M1, kE1M2, kE4M3, kE5M2});
  args.require(x.dim() > 0 && x.dtype() == codec.storage, "for src_type=", codec.name,
               ", x must be ", codec.storage, " and have a dimension, but is ", x.dtype(), " of ",
               x.sym_sizes());
  Shape shape = x.sym_sizes().vec();
  shape.back() *= codec.values_per_item(x.scalar_type());
  return {x.new_empty_symint(shape, float_dtype(args, "dst_type", at::kBFloat16))};
}

op::Results anti_mx(const op::Args& args) {
  const Tensor result = anti_mx_shapes(args)[0].toTensor();
  const Mx mx{target(args, "src_type", {kE2M1, kE1M2, kE4M3, kE5M2})};
  const int64_t axis = at::maybe_wrap_dim(option(args, "axis", -1), result.dim());
  const Tensor& scale = args.tensor("mxscale");
  const Tensor wanted = mx.empty(result, result.sym_sizes().vec(), axis).scale;
  args.require(scale.itemsize() == 1 && scale.sizes() == wanted.sizes(), "mxscale must be e8m0 of ",
               wanted.sizes(), ", but is ", scale.dtype(), " of ", scale.sizes());
  return {
      result.copy_(mx.codec.decode(args.tensor("x"))
                       .mul_(spread(unpaired(scale, axis), axis, kMxBlock, result.size(axis))))};
}

const op::Kernels kMxKernels{
    {"npu::npu_dynamic_mx_quant", mx_quant, mx_quant_shapes},
    {"npu::npu_dynamic_mx_quant_with_dual_axis", dual_axis, dual_axis_shapes},
    {"npu::npu_dynamic_block_mx_quant", block_mx, block_mx_shapes},
    {"npu::npu_grouped_dynamic_mx_quant", grouped_mx, grouped_mx_shapes},
    {"npu::npu_dynamic_dual_level_mx_quant", dual_level, dual_level_shapes},
    {"npu::npu_anti_mx_quant", anti_mx, anti_mx_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::quant
