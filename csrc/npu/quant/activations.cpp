// Activations and rotations whose result is quantised.
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include <cmath>

#include "npu/arguments.h"
#include "npu/quant/mx.h"
#include "op/registry.h"

namespace npu_sim::npu::quant {
namespace {

// The values of swiglu_mode.
enum class Gate : uint8_t { kPlain, kClampedPairs, kClampedHalves, kClampedAfter };

Shape gated_shape(const op::Args& args, int64_t axis) {
  const Tensor& x = args.tensor("x");
  args.require(x.dim() > 1, "x dim should larger than 1, but its shape is ", x.sym_sizes());
  Shape shape = x.sym_sizes().vec();
  c10::SymInt& size = shape[at::maybe_wrap_dim(axis, x.dim())];
  args.require(size % 2 == 0, "x must have an even size along axis ", axis, ", but has the shape ",
               x.sym_sizes());
  size /= 2;
  return shape;
}

Tensor gated(const op::Args& args, const Tensor& x, int64_t axis = -1) {
  const auto mode = static_cast<Gate>(
      has_argument(args, "swiglu_mode") ? integer_in(args, "swiglu_mode", 0, 3) : 0);
  const std::vector<Tensor> halves = x.tensor_split(2, axis);
  Tensor gate = halves[args.flag("activate_left") ? 0 : 1];
  Tensor other = halves[args.flag("activate_left") ? 1 : 0];
  args.ignore({"clamp_limit", "glu_alpha", "glu_bias"});
  if (mode == Gate::kPlain) {
    return at::silu(gate).mul_(other);
  }
  const double limit = args.real("clamp_limit");
  args.require(std::isfinite(limit) && limit > 0, "clamp_limit should be positive finite, but is ",
               limit);
  if (mode == Gate::kClampedAfter) {
    return at::silu(gate).clamp_max_(limit).mul_(other.clamp(-limit, limit));
  }
  if (mode == Gate::kClampedPairs) {
    gate = x.slice(axis, 0, std::nullopt, 2);
    other = x.slice(axis, 1, std::nullopt, 2);
  }
  gate = gate.clamp_max(limit);
  return gate.mul(args.real("glu_alpha"))
      .sigmoid_()
      .mul_(gate)
      .mul_(other.clamp(-limit, limit).add_(args.real("glu_bias")));
}

// Without group_index, all rows are one group.
std::vector<int64_t> row_groups(const op::Args& args, Listing listing, int64_t rows) {
  return args.tensor("group_index").defined()
             ? group_sizes(args, "group_index", args["group_index"], listing, rows)
             : std::vector{rows};
}

Tensor times(const Tensor& x, const Tensor& factor) { return factor.defined() ? x.mul(factor) : x; }
Tensor plus(const Tensor& x, const Tensor& term) { return term.defined() ? x.add(term) : x; }

// Before the 950, torch_npu drops these options.
struct DequantOptions {
  explicit DequantOptions(const op::Args& args) {
    args.ignore({"dst_type", "round_mode", "activate_dim"});
    if (!applies_here(args, "int8_only")) {
      codec = target(args, "dst_type", {kInt8, kE4M3, kE5M2, kE2M1, kE1M2, kHiFloat8});
      rounding = rounding_of(args, codec);
      axis = option(args, "activate_dim", -1);
    }
  }

  Codec codec = kInt8;
  Rounding rounding = Rounding::kRint;
  int64_t axis = -1;
};

op::Results dequant_swiglu_shapes(const op::Args& args) {
  const DequantOptions options(args);
  return empty_rows(args.tensor("x"), gated_shape(args, options.axis), options.codec).results();
}

Tensor dequantized_input(const op::Args& args, at::IntArrayRef sizes) {
  const Tensor& x = args.tensor("x");
  if (x.dtype() != at::kInt) {
    args.require(!args.tensor("weight_scale").defined() &&
                     !args.tensor("activation_scale").defined() && !args.tensor("bias").defined(),
                 "weight_scale, activation_scale and bias need an int32 x, but it is ", x.dtype());
    return op::widened(args.floats("x"));
  }
  args.require(args.tensor("weight_scale").defined(), "an int32 x needs weight_scale");
  const Tensor bias = by_group(args, "bias", x, sizes);
  const bool bias_first = bias.defined() && !args.tensor("bias").is_floating_point();
  const Tensor rows = (bias_first ? bias.add(x) : x)
                          .mul(by_group(args, "weight_scale", x, sizes))
                          .reshape({rows_of(x), x.size(-1)});
  const Tensor scaled = times(rows, along(args, "activation_scale", rows, 0)).view(x.sizes());
  return bias_first ? scaled : plus(scaled, bias);
}

op::Results dequant_swiglu(const op::Args& args) {
  const DequantOptions options(args);
  const Tensor unused_scale = dequant_swiglu_shapes(args)[1].toTensor();
  auto sizes = row_groups(args, Listing::kCounts, rows_of(args.tensor("x")));
  const Tensor y = gated(args, dequantized_input(args, sizes), options.axis);
  if (rows_of(y) != rows_of(args.tensor("x"))) {
    args.require(!args.tensor("group_index").defined(), "group_index needs activate_dim=-1");
    sizes = {rows_of(y)};
  }
  const Tensor scale = by_group(args, "quant_scale", y, sizes);
  const Tensor offset = by_group(args, "quant_offset", y, sizes);
  if (integer_in(args, "quant_mode", 0, 1) == 1) {
    return quantized_rows(times(y, scale), options.codec, options.rounding).results();
  }
  return {options.codec.encode(plus(scale.defined() ? y.div(scale) : y, offset), options.rounding),
          unused_scale.zero_()};
}

// This op packs int4 into int8.
Codec swiglu_target(const op::Args& args) {
  return target(args, "dst_type", {kInt8, kInt4}).stored_as(at::kChar);
}

op::Results swiglu_quant_shapes(const op::Args& args) {
  return empty_rows(args.tensor("x"), gated_shape(args, -1), swiglu_target(args)).results();
}

// Its scale is the factor that was applied, which is the inverse of other ops' scales.
op::Results swiglu_quant(const op::Args& args) {
  const Tensor scale = swiglu_quant_shapes(args)[1].toTensor();
  const Codec codec = swiglu_target(args);
  const Tensor x = op::widened(args.floats("x"));
  const auto sizes = row_groups(args, listing_of(args, "group_list_type"), rows_of(x));
  Tensor y = gated(args, x);
  y = times(y, by_group(args, "smooth_scales", y, sizes));
  const Tensor offsets = by_group(args, "offsets", y, sizes);
  if (integer_in(args, "quant_mode", 0, 1) == 0) {
    return {codec.encode(plus(y, offsets)), scale.zero_()};
  }
  args.require(y.size(-1) != 0, "rows must not be empty, but x has the shape ", x.sizes());
  scale.fill_(codec.most).div_(y.abs().amax(-1));
  return {codec.encode(y.mul(scale.unsqueeze(-1))), scale};
}

// Along the rows, each group has blocks of its own.
bool blocks_follow_groups(const op::Args& args, int64_t axis) {
  const int64_t rank = args.tensor("x").dim();
  return args.tensor("group_index").defined() && at::maybe_wrap_dim(axis, rank) != rank - 1;
}

Quantized empty_mx(const op::Args& args, const Shape& shape, int64_t axis) {
  const Tensor& x = args.tensor("x");
  return blocks_follow_groups(args, axis)
             ? Mx::of(args).empty_grouped(x, shape, args.tensor("group_index").sym_numel())
             : Mx::of(args).empty(x, shape, axis);
}

// The chip rounds it to the dtype of x before it quantises.
Tensor rounded_gated(const op::Args& args) {
  const int64_t axis = option(args, "activate_dim", -1);
  gated_shape(args, axis);
  return op::widened(args.like("x", gated(args, op::widened(args.floats("x")), axis)));
}

Quantized gated_mx(const op::Args& args, const Tensor& y, int64_t axis) {
  const bool lists_ends = option(args, "group_mode", 1) == 1;
  const auto sizes = row_groups(args, lists_ends ? Listing::kEnds : Listing::kCounts, rows_of(y));
  return blocks_follow_groups(args, axis) ? Mx::of(args).quantized(y, sizes)
                                          : Mx::of(args).quantized(y, axis);
}

op::Results swiglu_mx_shapes(const op::Args& args) {
  return empty_mx(args, gated_shape(args, args.integer("activate_dim")), args.integer("axis"))
      .results();
}

op::Results swiglu_mx(const op::Args& args) {
  integer_in(args, "group_mode", 0, 1);
  return gated_mx(args, rounded_gated(args), args.integer("axis")).results();
}

op::Results swiglu_dual_axis_shapes(const op::Args& args) {
  const Shape shape = gated_shape(args, -1);
  return empty_mx(args, shape, -1).results(empty_mx(args, shape, -2));
}

op::Results swiglu_dual_axis(const op::Args& args) {
  const Tensor y = rounded_gated(args);
  return gated_mx(args, y, -1).results(gated_mx(args, y, -2));
}

op::Results swiglu_backward_shapes(const op::Args& args) {
  const Shape shape = args.tensor("x").sym_sizes().vec();
  return empty_mx(args, shape, -1).results(empty_mx(args, shape, -2));
}

op::Results swiglu_backward(const op::Args& args) {
  const Shape shape = gated_shape(args, -1);
  const Tensor grad = op::widened(args.shaped("y_grad", C10_AS_INTARRAYREF_SLOW(shape)));
  std::vector<Tensor> halves = op::widened(args.floats("x")).tensor_split(2, -1);
  Tensor& gate = halves[args.flag("activate_left") ? 0 : 1];
  Tensor& other = halves[args.flag("activate_left") ? 1 : 0];
  const Tensor gate_grad = at::silu_backward(grad.mul(other), gate);
  other = at::silu(gate).mul_(grad);
  gate = gate_grad;
  const Tensor y = op::widened(args.like("x", at::cat(halves, -1)));
  return gated_mx(args, y, -1).results(gated_mx(args, y, -2));
}

op::Results gelu_quant_shapes(const op::Args& args) {
  const std::string& mode = args["quant_mode"].toStringRef();
  args.require(mode == "dynamic" || mode == "static",
               "Parameter quant_mode must be 'dynamic' or 'static', got: ", mode);
  const Tensor& x = args.tensor("input");
  const Quantized y = empty_rows(x, x.sym_sizes().vec(),
                                 target(args, "dst_type", {kInt8, kE4M3, kE5M2, kHiFloat8}));
  return {y.values, mode == "dynamic" ? y.scale : Tensor()};
}

op::Results gelu_quant(const op::Args& args) {
  const bool is_dynamic = gelu_quant_shapes(args)[1].toTensor().defined();
  const Codec codec = target(args, "dst_type", {kInt8, kE4M3, kE5M2, kHiFloat8});
  const Tensor x = at::gelu(op::widened(args.floats("input")), args["approximate"].toStringRef());
  const Tensor scale = along(args, "input_scale", x);
  const Tensor offset = along(args, "input_offset", x);
  if (is_dynamic) {
    return quantized_rows(times(x, scale), codec, rounding_of(args, codec)).results();
  }
  args.require(scale.defined(), "quant_mode=static needs input_scale");
  return {codec.encode(plus(x.mul(scale), offset), rounding_of(args, codec)), Tensor()};
}

op::Results kronecker_results(const Quantized& y, const Codec& codec) {
  return codec == kInt4 ? y.results()
                        : op::Results{y.values.view(kFloat4), y.scale.view(at::kFloat8_e8m0fnu)};
}

op::Results kronecker_shapes(const op::Args& args) {
  const Tensor& x = of_rank(args, "x", 3);
  const Codec codec = target(args, "dst_dtype", {kInt4, kE2M1});
  return kronecker_results(
      codec == kInt4
          ? Quantized{codec.empty_like(x), x.new_empty_symint({x.sym_size(0)}, at::kFloat)}
          : Mx{codec}.empty(x, {x.sym_size(0), x.sym_size(1) * x.sym_size(2)}),
      codec);
}

// FlatQuant: each token is a matrix, multiplied from both sides and then quantised as one row.
op::Results kronecker(const op::Args& args) {
  const auto shape = kronecker_shapes(args)[0].toTensor().sizes().vec();
  const Codec codec = target(args, "dst_dtype", {kInt4, kE2M1});
  const Tensor x = op::widened(args.floats("x"));
  const auto rounded = [&](const Tensor& values) { return op::widened(args.like("x", values)); };
  const Tensor right = op::widened(args.shaped("kronecker_p2", {x.size(2), x.size(2)}));
  const Tensor left = op::widened(args.shaped("kronecker_p1", {x.size(1), x.size(1)}));
  const Tensor rows = rounded(left.matmul(rounded(x.matmul(right)))).flatten(1);
  const double ratio = args["clip_ratio"].toOptional<double>().value_or(1);
  args.require(ratio > 0 && ratio <= 1, "clip_ratio must be in (0, 1], but got ", ratio);
  const double most = real_option(args, "dst_type_max");
  if (codec == kE2M1) {
    return kronecker_results(Mx{.codec = codec, .ceiling = most}.quantized(rows), codec);
  }
  args.require(rows.size(1) != 0, "a token must not be empty, but x has the shape ", x.sizes());
  const Tensor scale = rows.abs().amax(-1).div_(codec.most / ratio);
  return {codec.encode(rows.div(scale.unsqueeze(1))).view(shape), scale};
}

const op::Kernels kActivationsKernels{
    {"npu::npu_dequant_swiglu_quant", dequant_swiglu, dequant_swiglu_shapes},
    {"npu::npu_swiglu_quant", swiglu_quant, swiglu_quant_shapes},
    {"npu::npu_swiglu_mx_quant", swiglu_mx, swiglu_mx_shapes},
    {"npu::npu_swiglu_mx_quant_with_dual_axis", swiglu_dual_axis, swiglu_dual_axis_shapes},
    {"npu::_npu_swiglu_backward_mx_quant_with_dual_axis", swiglu_backward, swiglu_backward_shapes},
    {"npu::npu_gelu_quant", gelu_quant, gelu_quant_shapes},
    {"npu::npu_kronecker_quant", kronecker, kronecker_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::quant
