// npu_quantize and npu_dynamic_quant: floats to integers, by given scales or by each row's own.
#include <ATen/ops/arange.h>

#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

constexpr int64_t kInt4PerWord = 8;

struct Target {
  at::ScalarType dtype;
  double least;
  double most;
  bool packed = false;  // Eight to an int32, the first in the lowest bits.

  [[nodiscard]] Tensor empty(const op::Args& args) const {
    const Tensor& input = args.tensor("input");
    auto shape = input.sym_sizes().vec();
    if (packed) {
      args.require(!shape.empty() && shape.back() % kInt4PerWord == 0,
                   "for int4, the input's last dimension must be a multiple of 8");
      shape.back() /= kInt4PerWord;
    }
    return input.new_empty_symint(shape, dtype);
  }

  [[nodiscard]] Tensor rounded(const op::Args& args, const Tensor& values) const {
    const Tensor result = empty(args);
    // fp32 cannot hold the largest int32.
    const Tensor exact = most > INT16_MAX ? values.to(at::kDouble) : values;
    const Tensor whole = exact.round().clamp_(least, most).nan_to_num_();
    if (!packed) {
      return result.copy_(whole);
    }
    const Tensor nibbles =
        whole.to(at::kLong).bitwise_and_(0xF).unflatten(-1, {result.size(-1), kInt4PerWord});
    return result.copy_(nibbles.bitwise_left_shift(at::arange(0, 32, 4, at::kLong)).sum(-1));
  }
};

constexpr Target kInt4{.dtype = at::kInt, .least = -8, .most = 7, .packed = true};
constexpr Target kInt8{.dtype = at::kChar, .least = INT8_MIN, .most = INT8_MAX};
constexpr Target kUInt8{.dtype = at::kByte, .least = 0, .most = UINT8_MAX};
constexpr Target kInt32{.dtype = at::kInt, .least = INT32_MIN, .most = INT32_MAX};

// Only the kernel that divides has uint8 and int32. To the others, int32 means packed int4.
Target target_of(const op::Args& args, const char* name, bool divides) {
  const at::ScalarType dtype = args.dtype(name).value_or(at::kChar);
  args.require_simulated(!c10::isFloat8Type(dtype), c10::str(name, "=", dtype));
  if (dtype == at::kChar || dtype == at::kQInt8) {
    return kInt8;
  }
  if (!divides) {
    args.require(dtype == at::kQUInt4x2 || dtype == at::kInt, name,
                 " must be int8 or quint4x2, but got ", dtype);
    return kInt4;
  }
  if (dtype == at::kByte || dtype == at::kQUInt8) {
    return kUInt8;
  }
  args.require(dtype == at::kInt || dtype == at::kQInt32, name,
               " must be int8, uint8 or int32, but got ", dtype);
  return kInt32;
}

// The argument in fp32, shaped to broadcast along `axis` of the input.
Tensor along(const op::Args& args, const char* name, int64_t axis) {
  const Tensor& input = args.tensor("input");
  const Tensor& given = args.tensor(name);
  at::DimVector shape(input.dim(), 1);
  shape[axis] = given.numel();
  args.require((given.numel() == 1 || given.numel() == input.size(axis)) &&
                   (given.dim() <= 1 || given.sizes() == at::IntArrayRef(shape)),
               name, " must have 1 or ", input.size(axis), " elements along axis ", axis,
               ", but has the shape ", given.sizes());
  return given.to(at::kFloat).reshape(shape);
}

op::Results quantize(const op::Args& args) {
  const bool divides = args.flag("div_mode");
  const Tensor x = op::widened(args.floats("input"));
  const int64_t named = args.integer("axis");
  const int64_t axis = at::maybe_wrap_dim(divides ? named : std::min<int64_t>(named, -1), x.dim(),
                                          /*wrap_scalar=*/false);
  const Tensor& zero_points = args.tensor("zero_points");
  const auto dtype = args.floats("scales").dtype();
  const Tensor& input = args.tensor("input");
  rules::check(args, "scale_dtype",
               divides || input.dtype() == at::kFloat || input.dtype() == dtype,
               "with div_mode=False, the scales of a 16-bit input must have its dtype.");
  rules::check(args, "scale_dtype",
               divides || !zero_points.defined() || zero_points.dtype() == dtype,
               "with div_mode=False, zero_points must have the dtype of scales.");
  const Tensor scales = along(args, "scales", axis);
  const Tensor scaled = divides ? x.div(scales) : x.mul(scales);
  if (zero_points.defined()) {
    scaled.add_(along(args, "zero_points", axis));
  }
  return {target_of(args, "dtype", divides).rounded(args, scaled)};
}

op::Results quantize_shapes(const op::Args& args) {
  return {target_of(args, "dtype", args.flag("div_mode")).empty(args)};
}

// group_index holds the row at which each group ends.
Tensor smoothed(const op::Args& args, const Tensor& x) {
  const Tensor& ends = args.tensor("group_index");
  if (!ends.defined()) {
    return args.tensor("smooth_scales").defined()
               ? x.mul(args.shaped("smooth_scales", {x.size(-1)}))
               : x;
  }
  args.require(ends.dim() == 1 && ends.scalar_type() == at::kInt,
               "group_index must be a 1-D int32 tensor");
  const Tensor& scales = args.shaped("smooth_scales", {ends.numel(), x.size(-1)});
  const Tensor counts = ends.diff(1, 0, ends.new_zeros({1}));
  const int64_t rows = x.numel() / x.size(-1);
  args.require(counts.ge(0).all().item<bool>() && counts.sum().item<int64_t>() == rows,
               "group_index must rise to the number of rows, ", rows);
  return x.mul(scales.repeat_interleave(counts, 0).reshape(x.sizes()));
}

op::Results dynamic_quant(const op::Args& args) {
  const Target target = target_of(args, "dst_type", /*divides=*/false);
  const Tensor& input = args.floats("input");
  args.require(input.dim() > 1 && input.size(-1) > 0,
               "the input must have at least 2 dimensions and a last one that is not empty, but "
               "has the shape ",
               input.sizes());
  const Tensor x = smoothed(args, op::widened(input));
  const Tensor scale = x.abs().amax(-1).div_(target.most);
  return {target.rounded(args, x.div(scale.unsqueeze(-1))), scale};
}

op::Results dynamic_quant_shapes(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  args.require(input.dim() > 1, "the input must have at least 2 dimensions");
  return {target_of(args, "dst_type", /*divides=*/false).empty(args),
          input.new_empty_symint(input.sym_sizes().slice(0, input.dim() - 1), at::kFloat)};
}

const op::Kernels kQuantizeKernels{
    {"npu::npu_quantize", quantize, quantize_shapes},
    {"npu::npu_dynamic_quant", dynamic_quant, dynamic_quant_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
