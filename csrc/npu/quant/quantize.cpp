// The ops that quantise by given scales, and those that undo it.
#include "npu/quant/quantize.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/tensor.h>

#include <numeric>

#include "npu/arguments.h"
#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu::quant {

Tensor along(const op::Args& args, std::string_view name, const Tensor& x, int64_t axis) {
  const Tensor& given = args.tensor(name);
  if (!given.defined()) {
    return given;
  }
  axis = at::maybe_wrap_dim(axis, x.dim(), /*wrap_scalar=*/false);
  at::DimVector shape(x.dim(), 1);
  shape[axis] = given.numel();
  args.require((given.numel() == 1 || given.numel() == x.size(axis)) &&
                   (given.dim() <= 1 || at::is_expandable_to(given.sizes(), shape) ||
                    given.size(-1) == given.numel()),
               name, " must have 1 or ", x.size(axis), " elements along axis ", axis,
               ", but has the shape ", given.sizes());
  return given.to(at::kFloat).reshape(shape);
}

Listing listing_of(const op::Args& args, std::string_view name, Listing unset) {
  const int64_t number = option(args, name, static_cast<int64_t>(unset));
  args.require(number == 0 || number == 1, name, " must be 0 or 1, but got ", number);
  return static_cast<Listing>(number);
}

std::vector<int64_t> group_sizes(const op::Args& args, std::string_view name,
                                 const c10::IValue& list, Listing listing, int64_t available) {
  std::vector<int64_t> sizes;
  if (list.isTensor()) {
    const Tensor& given = list.toTensor();
    args.require(given.dim() == 1 && (given.dtype() == at::kLong || given.dtype() == at::kInt),
                 name, " must be a 1-D tensor of integers, but is ", given.dtype(), " of ",
                 given.sizes());
    const Tensor wide = given.to(at::kLong).contiguous();
    sizes.assign(wide.const_data_ptr<int64_t>(), wide.const_data_ptr<int64_t>() + wide.numel());
  } else {
    sizes = list.toIntVector();
  }
  const std::vector<int64_t> given = sizes;
  int64_t used = 0;
  for (int64_t& size : sizes) {
    const int64_t start = listing == Listing::kEnds ? used : 0;
    args.require(size >= start && size - start <= available - used, name, " is ",
                 at::IntArrayRef(given),
                 listing == Listing::kEnds ? ", which must rise from 0 to no more than "
                                           : ", which must not be negative or add up to more than ",
                 available);
    size -= start;
    used += size;
  }
  return sizes;
}

std::vector<int64_t> covering_groups(const op::Args& args, std::string_view name, int64_t rows) {
  auto sizes = group_sizes(args, name, args[name], Listing::kEnds, rows);
  const int64_t last = std::reduce(sizes.begin(), sizes.end());
  args.require(!sizes.empty() && last == rows, name, " must rise to the number of rows, ", rows,
               ", but ends at ", last);
  return sizes;
}

Tensor by_group(const op::Args& args, std::string_view name, const Tensor& x,
                at::IntArrayRef sizes) {
  const Tensor& given = args.tensor(name);
  if (!given.defined()) {
    return given;
  }
  const int64_t groups = std::ssize(sizes);
  const int64_t width = given.numel() == groups ? 1 : x.size(-1);
  args.require(given.numel() == groups * width &&
                   (groups == 1 || (given.dim() > 0 && given.size(0) == groups)),
               name, " must have the shape [", groups, "] or [", groups, ", ", x.size(-1),
               "], but has ", given.sizes());
  auto shape = x.sizes().vec();
  shape.back() = width;
  const Tensor rows =
      given.to(at::kFloat).reshape({groups, width}).repeat_interleave(at::tensor(sizes), 0);
  return padded(rows, 0, rows_of(x)).view(shape);
}

namespace {

// Only the kernel that divides has uint8 and int32. To the other, int32 means packed int4.
Codec quantize_target(const op::Args& args) {
  return args.flag("div_mode")
             ? target(args, "dtype", {kInt8, kUInt8, kInt32, kE4M3, kE5M2, kHiFloat8})
             : target(args, "dtype", {kInt8, kInt4, kE4M3, kE5M2, kHiFloat8});
}

op::Results quantize(const op::Args& args) {
  const bool divides = args.flag("div_mode");
  const Tensor& input = args.floats("input");
  const int64_t axis = divides ? args.integer("axis") : std::min<int64_t>(args.integer("axis"), -1);
  const Tensor& zero_points = args.tensor("zero_points");
  const auto dtype = args.floats("scales").dtype();
  rules::check(args, "scale_dtype",
               divides || input.dtype() == at::kFloat || input.dtype() == dtype,
               "with div_mode=False, the scales of a 16-bit input must have its dtype.");
  rules::check(args, "scale_dtype",
               divides || !zero_points.defined() || zero_points.dtype() == dtype,
               "with div_mode=False, zero_points must have the dtype of scales.");
  return {
      quantize_target(args).encode(affine(op::widened(input), along(args, "scales", input, axis),
                                          along(args, "zero_points", input, axis), divides))};
}

op::Results quantize_shapes(const op::Args& args) {
  return {quantize_target(args).empty_like(args.tensor("input"))};
}

op::Results quantize_per_tensor(const op::Args& args) {
  for (const c10::IValue& value : args.values) {
    TORCH_CHECK(value.toTensor().dim() <= rules::kMaxDims,
                "ATB tensor supports at most 8 dimensions, but got ", value.toTensor().dim());
  }
  const Tensor x = op::widened(args.floats("x"));
  const Tensor& y = args.tensor("y");
  const Tensor& scale = args.floats("scale");
  const Tensor& zero_point = args.tensor("zero_point");
  const bool shifts = zero_point.numel() != 0;
  args.require(y.dtype() == at::kChar && y.sizes() == x.sizes(), "y must be int8 of ", x.sizes(),
               ", but is ", y.dtype(), " of ", y.sizes());
  args.require(at::is_expandable_to(scale.sizes(), x.sizes()) &&
                   (!shifts || at::is_expandable_to(zero_point.sizes(), x.sizes())),
               "scale ", scale.sizes(), " and zero_point ", zero_point.sizes(),
               " must broadcast to x ", x.sizes());
  const Tensor whole = x.div(scale).round_();
  y.copy_(kInt8.encode(shifts ? whole.add_(zero_point) : whole));
  return {};
}

op::Results group_quant(const op::Args& args) {
  const Tensor x = op::widened(args.floats("x"));
  args.require(x.dim() == 2, "x must be 2-D, but has the shape ", x.sizes());
  const Tensor scale = by_group(args, "scale", x, covering_groups(args, "group_index", x.size(0)));
  return {target(args, "dst_dtype", {kInt8, kInt4})
              .encode(affine(x, scale, along(args, "offset", x), /*divides=*/false))};
}

op::Results group_quant_shapes(const op::Args& args) {
  return {target(args, "dst_dtype", {kInt8, kInt4}).empty_like(args.tensor("x"))};
}

op::Results quant_max_shapes(const op::Args& args) {
  const Tensor& x = args.tensor("x");
  const Tensor& groups = args.tensor("group_list");
  return {target(args, "dst_dtype", {kE5M2, kE4M3, kHiFloat8}).empty_like(x),
          x.new_empty_symint({groups.defined() ? groups.sym_numel().max(1) : 1})};
}

// Also returns the largest magnitude, from which delayed scaling takes the next step's scale.
op::Results quant_max(const op::Args& args) {
  const Codec codec = target(args, "dst_dtype", {kE5M2, kE4M3, kHiFloat8});
  const Tensor x = op::widened(args.floats("x"));
  args.require(x.numel() != 0 && x.dim() > 0, "x must have rows, but has the shape ", x.sizes());
  const Tensor rows = x.reshape({x.size(0), -1});
  const Tensor peaks = quant_max_shapes(args)[1].toTensor().zero_();
  const auto sizes =
      peaks.numel() > 1 ? covering_groups(args, "group_list", x.size(0)) : std::vector{x.size(0)};
  args.require(args.floats("scale").numel() == peaks.numel(), "scale must have ", peaks.numel(),
               " elements, but has the shape ", args.tensor("scale").sizes());
  const auto groups = rows.abs().split_with_sizes(sizes);
  for (int64_t i = 0; i < peaks.numel(); ++i) {
    if (sizes[i] != 0) {
      peaks[i].copy_(groups[i].max());
    }
  }
  const Tensor scaled = rows.mul(by_group(args, "scale", rows, sizes)).reshape(x.sizes());
  return {codec.encode(scaled, rounding_of(args, codec)), peaks};
}

// Each update goes to an offset along `axis`: in the batch of its own number, or in a given one.
Tensor scatter_into(const op::Args& args, const Tensor& cache) {
  const Codec codec = target(args, "dst_type", {kInt8, kE4M3, kE5M2, kHiFloat8});
  const Tensor updates = op::widened(args.floats("updates"));
  const Tensor& indices = args.tensor("indices");
  args.require(cache.itemsize() == 1 && (codec == kHiFloat8 || cache.dtype() == codec.storage),
               "the input must hold ", codec.name, ", but is ", cache.dtype());
  args.require(args["reduce"].toStringRef() == "update", "reduce must be update");
  const int64_t axis = at::maybe_wrap_dim(args.integer("axis"), cache.dim(), /*wrap_scalar=*/false);
  auto shape = cache.sizes().vec();
  if (updates.dim() == cache.dim()) {
    shape[0] = updates.size(0);
    shape[axis] = updates.size(axis);
  }
  args.require(axis > 0 && updates.sizes() == at::IntArrayRef(shape), "updates ", updates.sizes(),
               " must match the input ", cache.sizes(), " apart from the batch and a later axis");
  const bool names_batch = indices.dim() == 2;
  args.require(
      (indices.dtype() == at::kInt || indices.dtype() == at::kLong) &&
          indices.sizes() == (names_batch ? at::DimVector{shape[0], 2} : at::DimVector{shape[0]}),
      "indices must be integers of the shape [", shape[0], "] or [", shape[0], ", 2], but are ",
      indices.dtype(), " of ", indices.sizes());
  std::vector<Tensor> places;
  for (int64_t i = 0; i < shape[0]; ++i) {
    const int64_t batch = names_batch ? indices[i][0].item<int64_t>() : i;
    const auto start = (names_batch ? indices[i][1] : indices[i]).item<int64_t>();
    args.require(batch >= 0 && batch < cache.size(0) && start >= 0 &&
                     start <= cache.size(axis) - shape[axis],
                 "batch ", batch, " and offset ", start, " are out of range for ", cache.sizes());
    places.push_back(cache.view(codec.storage).narrow(axis, start, shape[axis])[batch]);
  }
  const int64_t quant_axis = args.integer("quant_axis");
  const Tensor codes =
      codec.encode(affine(updates, along(args, "quant_scales", updates, quant_axis),
                          along(args, "quant_zero_points", updates, quant_axis), /*divides=*/true),
                   rounding_of(args, codec));
  for (int64_t i = 0; i < shape[0]; ++i) {
    places[i].copy_(codes[i]);
  }
  return cache;
}

op::Results quant_scatter(const op::Args& args) {
  return {scatter_into(args, args.tensor("input").clone())};
}

op::Results quant_scatter_in_place(const op::Args& args) {
  return {scatter_into(args, args.tensor("input"))};
}

Codec anti_quant_source(const op::Args& args) {
  const Tensor& x = args.tensor("x");
  const Codec codec = x.dtype() == at::kByte ? kHiFloat8 : codec_of(args, x, "src_dtype");
  args.require(
      x.dtype() == codec.storage && named_codec(args, "src_dtype").value_or(codec) == codec,
      "The datatype of x must match src_dtype, and be int8, int32, hifloat8, float8_e5m2 "
      "or float8_e4m3fn, but is ",
      x.dtype());
  return codec;
}

op::Results anti_quant_shapes(const op::Args& args) {
  const Tensor& x = args.tensor("x");
  args.require(option(args, "dst_dtype", 0) >= 0,
               "Input dst_type must be valid, but got UNKNOWN_SCALAR");
  args.require(x.dim() > 0, "x must have a dimension");
  Shape shape = x.sym_sizes().vec();
  shape.back() *= anti_quant_source(args).values_per_item(x.scalar_type());
  return {x.new_empty_symint(shape, float_dtype(args, "dst_dtype", at::kHalf))};
}

op::Results anti_quant(const op::Args& args) {
  const Tensor result = anti_quant_shapes(args)[0].toTensor();
  const Tensor x = anti_quant_source(args).decode(args.tensor("x")).to(at::kFloat);
  const Tensor offset = along(args, "offset", x);
  return {result.copy_((offset.defined() ? x.add(offset) : x).mul(along(args, "scale", x)))};
}

// Integers are packed as int4 and floats as fp4, eight to an item of the same dtype.
op::Results int4pack_shapes(const op::Args& args) {
  const Tensor& weight = args.tensor("weight");
  args.require(weight.dim() == 2 || weight.dim() == 3,
               "weight shape only support dim num 2/3, but it is ", weight.dim());
  args.require(weight.dtype() == at::kInt || weight.dtype() == at::kFloat,
               "weight dtype only support int32 and float32, but it is ", weight.dtype());
  return {kInt4.stored_as(weight.scalar_type()).empty_like(weight)};
}

op::Results int4pack(const op::Args& args) {
  args.ignore({"inner_k_tiles"});
  int4pack_shapes(args);
  const Tensor& weight = args.tensor("weight");
  args.require(weight.is_contiguous(), "weight should be contiguous");
  args.require(weight.numel() != 0, "weight dim should be greater than 0");
  rules::check(args, "int32", !weight.is_floating_point(),
               "expected scalar type Int but found Float.");
  args.may_overflow = false;  // The result's bits are no floats.
  if (!weight.is_floating_point()) {
    return {kInt4.encode(weight.bitwise_and(0xF).bitwise_xor_(8).sub_(8))};
  }
  // It keeps one bit of the fraction, and makes 0 of what is then no fp4 value.
  const Codec codec = kE2M1.stored_as(at::kFloat);
  const Tensor cut = weight.view(at::kInt).bitwise_and(~0x3FFFFF).view(at::kFloat);
  return {codec.encode(cut.masked_fill(codec.decode(codec.encode(cut)).ne(cut), 0))};
}

const op::Kernels kQuantizeKernels{
    {"npu::npu_quantize", quantize, quantize_shapes},
    {"atb::_npu_quantize_per_tensor", quantize_per_tensor, no_results},
    {"npu::npu_group_quant", group_quant, group_quant_shapes},
    {"npu::npu_quant_max", quant_max, quant_max_shapes},
    {"npu::npu_quant_scatter", quant_scatter, like_first},
    {"npu::npu_quant_scatter_", quant_scatter_in_place, first_itself},
    {"npu::npu_anti_quant", anti_quant, anti_quant_shapes},
    {"npu::npu_convert_weight_to_int4pack", int4pack, int4pack_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::quant
