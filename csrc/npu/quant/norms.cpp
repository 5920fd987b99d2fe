// RMS norms whose result is quantised.
#include "npu/arguments.h"
#include "npu/quant/mx.h"
#include "op/registry.h"

namespace npu_sim::npu::quant {
namespace {

// Its input is x, or else the sum of x1 and x2.
const Tensor& norm_input(const op::Args& args) {
  const Tensor& x = args.floats(has_argument(args, "x") ? "x" : "x1");
  args.require(x.dim() > 0, "the input must have a dimension");
  return x;
}

// An argument with one value, or with one for each of those that are normalised together.
Tensor like_gamma(const op::Args& args, std::string_view name, const Tensor& gamma) {
  const Tensor& given = args.tensor(name);
  if (!given.defined()) {
    return given;
  }
  args.require(given.numel() == 1 || given.numel() == gamma.numel(), name, " must have 1 or ",
               gamma.numel(), " elements, but has the shape ", given.sizes());
  return given.to(at::kFloat).reshape(given.numel() == 1 ? at::IntArrayRef() : gamma.sizes());
}

struct Normalised {
  explicit Normalised(const op::Args& args)
      : sum(op::widened(norm_input(args))), gamma(op::widened(args.floats("gamma"))) {
    if (has_argument(args, "x2")) {
      require_dtype_of(args, "x1", {"x2"});
      sum = sum.add(args.shaped("x2", sum.sizes()));
    }
    while (gamma.dim() > 1 && gamma.size(0) == 1) {
      gamma = gamma[0];
    }
    const int64_t first = sum.dim() - gamma.dim();
    args.require(gamma.dim() > 0 && first >= 0 && sum.sizes().slice(first) == gamma.sizes(),
                 "gamma's shape ", gamma.sizes(), " must be the end of the input's ", sum.sizes());
    at::DimVector shape(sum.sizes());
    std::fill(shape.begin() + first, shape.end(), 1);
    const Tensor mean = sum.square().flatten(first).mean(-1).to(at::kDouble);
    rstd = mean.add_(args.real("epsilon")).rsqrt_().to(at::kFloat).reshape(shape);
    y = affine(sum.mul(rstd), gamma, like_gamma(args, "beta", gamma), /*divides=*/false);
  }

  [[nodiscard]] Tensor encoded(const op::Args& args, const Codec& codec, std::string_view scale,
                               std::string_view offset) const {
    const bool divides = !has_argument(args, "div_mode") || args.flag("div_mode");
    return codec.encode(
        affine(y, like_gamma(args, scale, gamma), like_gamma(args, offset, gamma), divides));
  }

  Tensor sum;
  Tensor gamma;
  Tensor rstd;
  Tensor y;
};

// The chip leaves it empty unless the input requires a gradient, which a kernel cannot see.
Tensor empty_rstd(const op::Args& args) {
  const Tensor& x = norm_input(args);
  Shape shape = x.sym_sizes().vec();
  args.require(args.tensor("gamma").sym_numel() == shape.back(), "gamma must have ", shape.back(),
               " elements, but has the shape ", args.tensor("gamma").sym_sizes());
  shape.back() = 1;
  return x.new_empty_symint(shape, at::kFloat);
}

Codec norm_target(const op::Args& args, std::string_view name) {
  return target(args, name, {kInt8, kInt4, kE4M3, kE5M2, kHiFloat8});
}

op::Results norm_quant_shapes(const op::Args& args) {
  return {norm_target(args, "dst_dtype").empty_like(norm_input(args))};
}

op::Results norm_quant(const op::Args& args) {
  return {Normalised(args).encoded(args, norm_target(args, "dst_dtype"), "scale", "offset")};
}

op::Results norm_quant_v2_shapes(const op::Args& args) {
  return {norm_quant_shapes(args)[0], empty_rstd(args)};
}

op::Results norm_quant_v2(const op::Args& args) {
  const Normalised norm(args);
  return {norm.encoded(args, norm_target(args, "dst_dtype"), "scale", "offset"),
          empty_rstd(args).copy_(norm.rstd)};
}

Codec add_norm_target(const op::Args& args) {
  args.require(args.integer("axis") == -1, "axis only support -1.");
  return target(args, "dst_type", {kInt8, kE4M3, kE5M2, kHiFloat8});
}

op::Results add_norm_quant_shapes(const op::Args& args) {
  const Codec codec = add_norm_target(args);
  return {codec.empty_like(norm_input(args)), codec.empty_like(norm_input(args)),
          args.empty_like("x1")};
}

op::Results add_norm_quant(const op::Args& args) {
  const Codec codec = add_norm_target(args);
  const Normalised norm(args);
  const Tensor first = norm.encoded(args, codec, "scales1", "zero_points1");
  args.ignore({"zero_points2"});
  return {first,
          args.tensor("scales2").defined() ? norm.encoded(args, codec, "scales2", "zero_points2")
                                           : first.new_zeros(first.sizes()),
          args.like("x1", norm.sum)};
}

// `branch` quantises for one smoothing vector. One that is not asked for gives two scalars.
template <class Branch>
op::Results two_branches(const op::Args& args, const Tensor& sum, const Branch& branch) {
  args.require(sum.dim() >= 2, "The x1 should be in 2~8D");
  std::array<bool, 2> wanted{
      true, args.tensor("smooth_scale1").defined() && args.tensor("smooth_scale2").defined()};
  if (const c10::IValue& mask = args["output_mask"]; !mask.isNone()) {
    args.require(mask.toListRef().size() == 2, "output_mask must have 2 items");
    wanted = {mask.toListRef()[0].toBool(), mask.toListRef()[1].toBool()};
  }
  args.require(wanted[0] || wanted[1],
               "When the output_mask is not empty, at least one of y1 and y2 must be output.");
  const Codec codec = norm_target(args, "y_dtype");
  const auto made = [&](bool is_wanted, std::string_view smooth) {
    return is_wanted ? branch(codec, smooth)
                     : Quantized{sum.new_zeros({}, codec.storage), sum.new_zeros({}, at::kFloat)};
  };
  args.ignore({"smooth_scale2"});
  const Quantized first = made(wanted[0], "smooth_scale1");
  const Quantized second = made(wanted[1], "smooth_scale2");
  return {first.values, second.values, sum, first.scale, second.scale};
}

op::Results add_norm_dynamic_shapes(const op::Args& args) {
  const Tensor& x = norm_input(args);
  return two_branches(args, args.empty_like("x1"),
                      [&](const Codec& codec, std::string_view /*smooth*/) {
                        return empty_rows(x, x.sym_sizes().vec(), codec);
                      });
}

op::Results add_norm_dynamic(const op::Args& args) {
  const Normalised norm(args);
  return two_branches(
      args, args.like("x1", norm.sum), [&](const Codec& codec, std::string_view name) {
        const Tensor smooth = like_gamma(args, name, norm.gamma);
        return quantized_rows(smooth.defined() ? norm.y.mul(smooth) : norm.y, codec);
      });
}

op::Results mx_norm_results(const op::Args& args, const Quantized& y, const Tensor& sum,
                            const Tensor& rstd) {
  return has_argument(args, "x2") ? op::Results{y.values, sum, y.scale, rstd}
                                  : op::Results{y.values, y.scale, rstd};
}

op::Results mx_norm_shapes(const op::Args& args) {
  const Tensor& x = norm_input(args);
  return mx_norm_results(args, Mx::of(args).empty(x, x.sym_sizes().vec()),
                         x.new_empty_symint(x.sym_sizes()), empty_rstd(args));
}

// Here the norm is rounded to the input's dtype first.
op::Results mx_norm(const op::Args& args) {
  const Tensor rstd = empty_rstd(args);
  const Normalised norm(args);
  const at::ScalarType dtype = norm_input(args).scalar_type();
  return mx_norm_results(args, Mx::of(args).quantized(op::widened(norm.y.to(dtype))),
                         norm.sum.to(dtype), rstd.copy_(norm.rstd));
}

const op::Kernels kNormsKernels{
    {"npu::npu_rms_norm_quant", norm_quant, norm_quant_shapes},
    {"npu::npu_rms_norm_quant_v2", norm_quant_v2, norm_quant_v2_shapes},
    {"npu::npu_add_rms_norm_quant", add_norm_quant, add_norm_quant_shapes},
    {"npu::npu_add_rms_norm_dynamic_quant", add_norm_dynamic, add_norm_dynamic_shapes},
    {"npu::npu_rms_norm_dynamic_mx_quant", mx_norm, mx_norm_shapes},
    {"npu::npu_add_rms_norm_dynamic_mx_quant", mx_norm, mx_norm_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::quant
