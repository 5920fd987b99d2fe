// The ops that find their own fp32 scales: for each row, column, tensor or block.
#include "npu/quant/quantize.h"
#include "op/registry.h"

namespace npu_sim::npu::quant {
namespace {

// hifloat8 is more precise for small values, so a caller may use less of its range.
Codec with_given_range(const op::Args& args, Codec codec) {
  const double most = real_option(args, "dst_type_max");
  if (most != 0 && codec == kHiFloat8) {
    args.require(most > 0 && most <= codec.most, "dst_type_max must be from 0 to ", codec.most,
                 ", but got ", most);
    codec.least = -most;
    codec.most = most;
  }
  return codec;
}

Codec dynamic_target(const op::Args& args) {
  return with_given_range(args, target(args, "dst_type", {kInt8, kInt4, kE4M3, kE5M2, kHiFloat8}));
}

// The axes along which values share a scale.
std::vector<int64_t> shared_axes(const op::Args& args) {
  const std::string& mode = args["quant_mode"].toStringRef();
  args.require(mode == "pertoken" || mode == "perchannel" || mode == "pertensor",
               "quantMode only support pertensor, pertoken and perchannel, but got ", mode);
  return mode == "pertensor" ? std::vector<int64_t>()
                             : std::vector<int64_t>{mode == "pertoken" ? -1 : -2};
}

template <bool kAsymmetric>
op::Results dynamic_quant_shapes(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  args.require(input.dim() > 1, "the input must have at least 2 dimensions, but has the shape ",
               input.sym_sizes());
  const auto axes = shared_axes(args);
  Shape shape{1};
  if (!axes.empty()) {
    shape = input.sym_sizes().vec();
    shape.erase(shape.end() + axes[0]);
  }
  op::Results results{dynamic_target(args).empty_like(input),
                      input.new_empty_symint(shape, at::kFloat)};
  if (kAsymmetric) {
    results.push_back(input.new_empty_symint(shape, at::kFloat));
  }
  return results;
}

Tensor smoothed(const op::Args& args, const Tensor& x, bool by_column) {
  const bool grouped = args.tensor("group_index").defined();
  args.require(!grouped || !by_column, "If quantMode is perchannel, group_index must be None");
  if (!grouped && !args.tensor("smooth_scales").defined()) {
    return x;
  }
  if (!grouped) {
    return x.mul(by_column ? along(args, "smooth_scales", x, -2)
                           : args.shaped("smooth_scales", {x.size(-1)}));
  }
  args.require(args.tensor("group_index").dtype() == at::kInt, "group_index must be int32");
  const auto sizes = covering_groups(args, "group_index", rows_of(x));
  (void)args.shaped("smooth_scales", {std::ssize(sizes), x.size(-1)});
  return x.mul(by_group(args, "smooth_scales", x, sizes));
}

template <bool kAsymmetric>
op::Results dynamic_quant(const op::Args& args) {
  const auto shape = dynamic_quant_shapes<kAsymmetric>(args)[1].toTensor().sizes().vec();
  const Codec codec = dynamic_target(args);
  const auto axes = shared_axes(args);
  const Tensor& input = args.floats("input");
  args.require(axes.empty() ? input.numel() != 0 : input.size(axes[0]) != 0,
               "a scale needs some values, but the input has the shape ", input.sizes());
  const Tensor x = smoothed(args, op::widened(input), axes == std::vector<int64_t>{-2});
  if (!kAsymmetric) {
    const Tensor scale = x.abs().amax(axes, /*keepdim=*/true).div_(codec.most);
    return {codec.encode(x.div(scale)), scale.reshape(shape)};
  }
  const Tensor top = x.amax(axes, /*keepdim=*/true);
  const Tensor scale = top.sub(x.amin(axes, /*keepdim=*/true)).div_(codec.most - codec.least);
  const Tensor offset = top.div(scale).neg_().add_(codec.most);
  return {codec.encode(affine(x, scale, offset, /*divides=*/true)), scale.reshape(shape),
          offset.reshape(shape)};
}

// Tiles of the last two axes, each with an fp32 scale.
struct Tiles {
  explicit Tiles(const op::Args& args)
      : codec(with_given_range(args, target(args, "dst_type", {kInt8, kE4M3, kE5M2, kHiFloat8}))),
        rounding(rounding_of(args, codec)),
        rows(args.integer("row_block_size")),
        columns(args.integer("col_block_size")),
        min_scale(args.real("min_scale")) {
    args.require(args.tensor("x").dim() == 2 || args.tensor("x").dim() == 3,
                 "x must be 2 or 3 dimensional.");
    args.require(
        std::min(rows, columns) > 0 && std::max(rows, columns) <= INT32_MAX && min_scale >= 0,
        "block sizes must be positive and min_scale not negative, but got ", rows, ", ", columns,
        " and ", min_scale);
  }

  [[nodiscard]] Quantized scaled(const Tensor& x) const {
    const Tensor scale = block_peaks(block_peaks(x.abs(), -1, columns), -2, rows).div_(codec.most);
    if (min_scale > 0) {
      scale.clamp_max_(1 / min_scale);  // min_scale bounds the factor, whose inverse this is.
    }
    return {x.div(spread(spread(scale, -2, rows, x.size(-2)), -1, columns, x.size(-1))), scale};
  }

  [[nodiscard]] op::Results empty(const Tensor& x, const c10::SymInt& row_blocks) const {
    Shape shape = x.sym_sizes().vec();
    shape.end()[-2] = row_blocks;
    shape.back() = blocks_in(shape.back(), columns);
    return {codec.empty_like(x), x.new_empty_symint(shape, at::kFloat)};
  }

  Codec codec;
  Rounding rounding;
  int64_t rows;
  int64_t columns;
  double min_scale;
};

op::Results block_quant(const op::Args& args) {
  const Tiles tiles(args);
  const auto [values, scale] = tiles.scaled(op::widened(args.floats("x")));
  return {tiles.codec.encode(values, tiles.rounding), scale};
}

op::Results block_quant_shapes(const op::Args& args) {
  const Tiles tiles(args);
  return tiles.empty(args.tensor("x"), blocks_in(args.tensor("x").sym_size(-2), tiles.rows));
}

op::Results grouped_block_quant_shapes(const op::Args& args) {
  const Tiles tiles(args);
  const Tensor& x = args.tensor("x");
  args.require(args.integer("group_list_type") == 0, "group_list_type must be 0");
  return tiles.empty(x, x.sym_size(-2) / tiles.rows + args.tensor("group_list").sym_numel());
}

op::Results grouped_block_quant(const op::Args& args) {
  const Tiles tiles(args);
  const Tensor scale = grouped_block_quant_shapes(args)[1].toTensor();
  const Tensor x = op::widened(args.floats("x"));
  const Tensor values =
      scaled_by_group(x, -2, covering_groups(args, "group_list", x.size(-2)), tiles.rows, scale,
                      [&](const Tensor& rows) { return tiles.scaled(rows); });
  return {tiles.codec.encode(values, tiles.rounding), scale};
}

const op::Kernels kDynamicKernels{
    {"npu::npu_dynamic_quant", dynamic_quant<false>, dynamic_quant_shapes<false>},
    {"npu::npu_dynamic_quant_asymmetric", dynamic_quant<true>, dynamic_quant_shapes<true>},
    {"npu::npu_dynamic_block_quant", block_quant, block_quant_shapes},
    {"npu::npu_grouped_dynamic_block_quant", grouped_block_quant, grouped_block_quant_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::quant
