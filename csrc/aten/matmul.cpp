// Matmul, convolution and attention accumulate 16-bit floats in fp32 and round once.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/matmul_native.h>

#include "kernels/dot_products.h"
#include "kernels/product_route.h"
#include "launch/borrowed.h"
#include "op/registry.h"
#include "rules/precision.h"
#include "rules/refusal.h"
#include "rules/steps.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;

op::Results accumulate_wide(const op::Args& args) {
  const at::ScalarType dtype = args.values[0].toTensor().scalar_type();
  const runtime::DtypeSet narrow = runtime::dtype_set(dtype);
  return !kernels::host_multiplies(dtype) && rules::needs_widening(args, narrow)
             ? rules::run_widened(args, narrow,
                                  [](const op::Args& wide) { return wide.run_on_cpu(); })
             : args.run_on_cpu();
}

// The two factors follow the addend, if there is one. Their names differ from op to op.
struct Factors {
  explicit Factors(const op::Args& args, size_t first)
      : left(args.values[first].toTensor()), right(args.values[first + 1].toTensor()) {}

  [[nodiscard]] bool take_dot_products(const op::Args& args) const {
    return kernels::dot_products_pay(left, right) &&
           (!args.destination().defined() || args.destination().dtype() == left.dtype());
  }

  const Tensor& left;
  const Tensor& right;
};

template <size_t kFirst>
op::Results product(const op::Args& args) {
  const Factors factors(args, kFirst);
  return kernels::is_too_small_to_widen(factors.left, factors.right) ? args.run_on_cpu()
                                                                     : accumulate_wide(args);
}

op::Results mm(const op::Args& args) {
  if (const Factors factors(args, 0); factors.take_dot_products(args)) {
    return {args.like("self", kernels::dot_products(factors.left, factors.right))};
  }
  return product<0>(args);
}

op::Results addmm(const op::Args& args) {
  const Factors factors(args, 1);
  const Tensor& bias = args.tensor("self");
  const auto bias_fits = [&](at::IntArrayRef shape) {
    return args.destination().is_same(bias) ? bias.sizes() == shape
                                            : at::is_expandable_to(bias.sizes(), shape);
  };
  if (factors.take_dot_products(args) && bias.dtype() == factors.left.dtype() &&
      bias_fits({factors.left.size(0), factors.right.size(1)}) &&
      args["beta"].toScalar().equal(1) && args["alpha"].toScalar().equal(1)) {
    return {args.like("self", kernels::dot_products(factors.left, factors.right).add_(bias))};
  }
  return product<1>(args);
}

// The forms with `out_dtype`, which the CPU lacks.
template <size_t kFirst, int64_t kDims>
op::Results product_as(const op::Args& args) {
  const auto [left, right] = Factors(args, kFirst);
  const at::ScalarType dtype = args["out_dtype"].toScalarType();
  args.require(
      left.dim() == kDims && right.dim() == kDims && (kDims == 2 || left.size(0) == right.size(0)),
      "expected two ", kDims, "-D tensors of one batch size, but got ", left.sizes(), " and ",
      right.sizes());
  args.require(left.dtype() == right.dtype(), "input dtypes must be the same, got ", left.dtype(),
               " and ", right.dtype());
  args.require(dtype == left.scalar_type() ||
                   (dtype == at::kFloat && c10::isReducedFloatingType(left.scalar_type())),
               "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
  args.require(!args.destination().defined() || args.destination().scalar_type() == dtype,
               "out_dtype must be the same as the dtype of the provided out tensor");
  const Tensor result = rules::product(left, right);
  if constexpr (kFirst != 0) {
    const at::ScalarType own = args.tensor("self").scalar_type();
    args.require(own == dtype || own == left.scalar_type(),
                 "self dtype must match either out_dtype or the input dtype");
    const Tensor addend = args.wide("self").expand(result.sizes());
    result.mul_(args["alpha"].toScalar());
    if (const at::Scalar beta = args["beta"].toScalar(); !beta.equal(0)) {
      result.add_(addend, beta);
    }
  }
  return {result.to(dtype)};
}

// One kernel on the chip, with limits of its own. PyTorch's steps then give the same values.
Tensor matmul(const Tensor& left, const Tensor& right) {
  static const op::Spec* const spec = new op::Spec(op::find_op("matmul.default"), nullptr);
  const launch::Borrowed<2> arguments(left, right);
  std::optional<rules::Steps> reported_already;
  if (rules::Inspection(*spec, arguments.values)
          .enforce(*spec, arguments.values, runtime::rules())) {
    reported_already.emplace();
  }
  const auto is_float = [](const Tensor& x) { return x.is_floating_point() && x.itemsize() <= 4; };
  if (left.dtype() != right.dtype() && is_float(left) && is_float(right)) {
    return at::native::matmul(op::widened(left), op::widened(right)).to(left.scalar_type());
  }
  return at::native::matmul(left, right);
}

const op::Kernels kMatmulKernels{
    op::composite("matmul", matmul),
    {"mm.default", mm},
    {"addmm.default", addmm},
    {"bmm.default", product<0>},
    {"baddbmm.default", product<1>},
    {"_addmm_activation", product<1>},
    {"mm.dtype", product_as<0, 2>},
    {"bmm.dtype", product_as<0, 3>},
    {"addmm.dtype", product_as<1, 2>},
    {"baddbmm.dtype", product_as<1, 3>},
    {"addbmm", accumulate_wide},
    {"convolution", accumulate_wide},
    {"_convolution.default", accumulate_wide},
    {"convolution_backward", accumulate_wide},
    {"_scaled_dot_product_flash_attention_for_cpu", accumulate_wide},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", accumulate_wide},
};

}  // namespace
}  // namespace npu_sim::aten
