// Grouped products that are fused with a step before or after.
#include <ATen/ops/silu.h>

#include "npu/arguments.h"
#include "npu/quant/experts.h"
#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu::quant {
namespace {

// A grouped product, swiglu, and quantisation by rows or to an MX format.
struct GatedExperts {
  explicit GatedExperts(const op::Args& args)
      : is_first_form(!has_argument(args, "quant_mode")),
        experts(args, {.bias = is_first_form ? "bias" : "weight_assist_matrix"}),
        shape({of_rank(args, "x", 2).sym_size(0), experts.weight().shape().back()}),
        to_mx(option(args, "quant_mode", 0) == 2),
        codec(kInt8) {
    args.require(shape[1] % 2 == 0, "the weight's logical N must be even, but is ", shape[1]);
    shape[1] /= 2;
    args.require(to_mx || option(args, "quant_mode", 0) == 0, "quant_mode must be 0 or 2");
    if (!is_first_form) {
      codec = to_mx ? target(args, "quant_dtype", {kE4M3, kE5M2, kE2M1, kE1M2})
                    : target(args, "quant_dtype", {kInt8, kE4M3, kE5M2, kHiFloat8});
    }
  }

  // Unlike other ops, this one gives MX results PyTorch's dtypes for them.
  [[nodiscard]] op::Results results(const Quantized& y) const {
    if (is_first_form) {
      return {y.values, y.scale, y.scale.new_zeros({})};
    }
    return {codec == kE2M1 ? y.values.view(kFloat4) : y.values,
            to_mx ? y.scale.view(at::kFloat8_e8m0fnu) : y.scale};
  }

  bool is_first_form;
  Experts experts;
  Shape shape;
  bool to_mx;
  Codec codec;
};

op::Results gated_experts_shapes(const op::Args& args) {
  const GatedExperts call(args);
  const Tensor& x = args.tensor("x");
  return call.results(call.to_mx ? Mx{call.codec}.empty(x, call.shape)
                                 : empty_rows(x, call.shape, call.codec));
}

op::Results gated_experts(const op::Args& args) {
  // Only e8m0 scales have one byte, and tuning changes no value.
  args.ignore({"weight_scale_dtype", "x_scale_dtype", "tuning_config"});
  const GatedExperts call(args);
  if (!call.is_first_form) {
    args.require(call.to_mx == (integer_in(args, "dequant_mode", 0, 2) == 2),
                 "dequant_mode and quant_mode must both be 2, or neither");
    const at::ScalarType dtype = args.dtype("dequant_dtype").value_or(at::kFloat);
    rules::check(args, "dequant_dtype", dtype == at::kChar || at::isFloatingType(dtype),
                 "dequant_dtype only supports float32, int8, float16 and bfloat16.");
  }
  const std::vector<Group> groups = groups_of(args, call.shape[0].expect_int());
  const Tensors halves = call.experts.joined_rows(groups).tensor_split(2, -1);
  const Tensor y = at::silu(halves[0]).mul_(halves[1]);
  if (!call.is_first_form && args.tensor("smooth_scale").defined()) {
    std::vector<int64_t> sizes(groups.size());
    std::ranges::transform(groups, sizes.begin(), &Group::size);
    y.mul_(by_group(args, "smooth_scale", y, sizes));
  }
  return call.results(call.to_mx ? Mx{call.codec}.quantized(y) : quantized_rows(y, call.codec));
}

constexpr ExpertNames kRoutingNames{.x_scale = "pertoken_scale",
                                    .weight = "w",
                                    .weight_dtype = "w_dtype",
                                    .weight_scale = "scale",
                                    .bias = "bias",
                                    .offset = "offset"};

op::Results routed_experts_shapes(const op::Args& args) {
  const Tensor& x = of_rank(args, "x", 2);
  of_rank(args, "w", 3);
  const int64_t tokens = integer_in(args, "output_bs", 0, INT32_MAX);
  const at::ScalarType dtype = args.dtype("dtype").value_or(at::kFloat);
  args.require(dtype == at::kFloat || dtype == at::kBFloat16,
               "The dtype should be float32 or bfloat16");
  return {x.new_empty_symint(
      {tokens != 0 ? tokens : x.sym_size(0), Experts(args, kRoutingNames).weight().shape().back()},
      dtype)};
}

// Each row of the product is weighted, and added to the token that it came from.
op::Results routed_experts(const op::Args& args) {
  args.ignore({"tuning_config", "scale_dtype", "pertoken_scale_dtype"});
  const Tensor result = routed_experts_shapes(args)[0].toTensor();
  integer_in(args, "group_list_type", 0, 1);
  const int64_t count = args.tensor("x").size(0);
  const std::vector<Group> groups = groups_of(args, count);
  const int64_t used = groups.back().start + groups.back().size;
  const Tensor rows = Experts(args, kRoutingNames).joined_rows(groups).to(at::kFloat);
  const Tensor weights = along(args, "logit", rows, 0);
  const Tensor tokens = integers(args, "row_index", {count}).narrow(0, 0, used);
  const Tensor total = rows.new_zeros(result.sizes());
  total.index_add_(0, within(args, "row_index", tokens, 0, result.size(0)),
                   (weights.defined() ? rows.mul_(weights) : rows).narrow(0, 0, used));

  const int64_t first = option(args, "shared_input_offset", 0);
  const double weight = args["shared_input_weight"].toOptional<double>().value_or(1);
  if (const Tensor shared = args.wide("shared_input"); shared.defined()) {
    args.require(shared.dim() == 2 && shared.size(1) == result.size(1) && first >= 0 &&
                     first <= result.size(0) - shared.size(0),
                 "shared_input of ", shared.sizes(), " from row ", first,
                 " does not fit the result of ", result.sizes());
    total.narrow(0, first, shared.size(0)).add_(shared, weight);
  }
  return {result.copy_(total)};
}

op::Results quantising_experts_shapes(const op::Args& args) {
  const Tensor& x = of_rank(args, "x", 2);
  return {x.new_empty_symint({x.sym_size(0), of_rank(args, "weight_scale", 2).sym_size(1)})};
}

// Quantises x, by x_scale or by scales of its own, for int8 weights of the shape [E, N, K].
op::Results quantising_experts(const op::Args& args) {
  const Tensor result = quantising_experts_shapes(args)[0].toTensor().zero_();
  const std::string mode = args["quant_mode"].toOptional<std::string>().value_or("pertoken");
  args.require(mode == "pertoken" || mode == "pertensor",
               "quant_mode must be pertoken or pertensor, but got ", mode);
  Tensor x = op::widened(args.floats("x"));
  const std::vector<Group> groups = groups_of(args, x.size(0));
  const Tensor weights = untiled(args.tensor("quantized_weight"));
  const Tensor& scales = args.tensor("weight_scale");
  const at::DimVector shape{std::ssize(groups), result.size(1), x.size(1)};
  args.require(weights.dtype() == at::kChar && weights.sizes() == at::IntArrayRef(shape) &&
                   scales.size(0) == shape[0] && x.numel() != 0,
               "for x of ", x.sizes(), ", quantized_weight must be int8 of ",
               at::IntArrayRef(shape), " with a row of weight_scale each, but is ", weights.dtype(),
               " of ", weights.sizes());
  if (const Tensor smooth = along(args, "smooth_scale", x); smooth.defined()) {
    x = x.mul(smooth);
  }
  Tensor row_scale = along(args, "x_scale", x, 0);
  if (!row_scale.defined()) {
    row_scale = (mode == "pertoken" ? x.abs().amax(1, true) : x.abs().max()).div(kInt8.most);
  }
  row_scale = row_scale.expand({x.size(0), 1});
  const Tensor codes = kInt8.encode(x.div(row_scale));
  for (const auto& [expert, start, size] : groups) {
    const Tensor weight = weights[expert].t();
    // An encoded scale already includes that of x.
    const Factor rows{codes.narrow(0, start, size),
                      is_encoded(scales) ? Tensor() : row_scale.narrow(0, start, size)};
    const Tensor scale = expanded(args, "weight_scale", scales[expert], weight, Side::kRight);
    result.narrow(0, start, size).copy_(scaled_product(rows, {weight, scale}));
  }
  return {result};
}

const op::Kernels kFusedExpertsKernels{
    {"npu::npu_grouped_matmul_swiglu_quant", gated_experts, gated_experts_shapes},
    {"npu::npu_grouped_matmul_swiglu_quant_v2", gated_experts, gated_experts_shapes},
    {"npu::npu_grouped_matmul_finalize_routing", routed_experts, routed_experts_shapes},
    {"npu::npu_quant_grouped_matmul_dequant", quantising_experts, quantising_experts_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::quant
