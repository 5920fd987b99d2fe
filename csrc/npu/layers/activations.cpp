// Activations. In the gated ones, one half of the input, activated, scales the other.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <c10/util/accumulate.h>

#include "npu/arguments.h"
#include "npu/layers/formulas.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

void require_even(const op::Args& args, const Tensor& input, int64_t dim) {
  args.require(input.dim() > 0, "the input must have 1 to 8 dimensions");
  args.require(input.size(dim) % 2 == 0, "dimension ", dim, " must have an even size, but has ",
               input.size(dim));
}

struct Halves {
  Halves(const op::Args& args, bool gate_on_left)
      : Halves(args, args.floats("input"), args.integer("dim"), gate_on_left) {}

  Halves(const op::Args& args, const Tensor& input, int64_t axis, bool gate_on_left)
      : dim(axis), left(gate_on_left) {
    require_even(args, input, dim);
    const auto halves = op::widened(input).tensor_split(2, dim);
    gate = halves[left ? 0 : 1];
    value = halves[left ? 1 : 0];
  }

  [[nodiscard]] Tensor joined(const Tensor& gate_grad, const Tensor& value_grad) const {
    return at::cat({left ? gate_grad : value_grad, left ? value_grad : gate_grad}, dim);
  }

  int64_t dim;
  bool left;
  Tensor gate;
  Tensor value;
};

Tensor empty_half(const Tensor& input, int64_t dim) {
  auto shape = input.sym_sizes().vec();
  shape.at(at::maybe_wrap_dim(dim, input.dim())) /= 2;
  return input.new_empty_symint(shape);
}

template <size_t kResults>
op::Results half_shapes(const op::Args& args) {
  op::Results results(kResults);
  std::ranges::generate(results,
                        [&] { return empty_half(args.values[0].toTensor(), args.integer("dim")); });
  return results;
}

op::Results input_shape(const op::Args& args) { return {args.empty_like("input")}; }

op::Results swiglu(const op::Args& args) {
  const Halves x(args, /*gate_on_left=*/true);
  return {args.like("input", at::silu(x.gate).mul_(x.value))};
}

op::Results swiglu_backward(const op::Args& args) {
  const Halves x(args, /*gate_on_left=*/true);
  const Tensor grad = op::widened(args.shaped("grad_output", x.gate.sizes()));
  return {args.like("input", x.joined(at::silu_backward(grad.mul(x.value), x.gate),
                                      at::silu(x.gate).mul_(grad)))};
}

const char* gelu_form(const op::Args& args) {
  const int64_t approximate = args.integer("approximate");
  args.require(approximate == 0 || approximate == 1,
               "approximate must be 0 (exact) or 1 (tanh), but got ", approximate);
  return approximate == 1 ? "tanh" : "none";
}

op::Results geglu(const op::Args& args) {
  const Halves x(args, args.flag("activate_left"));
  const Tensor activated = at::gelu(x.gate, gelu_form(args));
  return {args.like("input", activated.mul(x.value)), args.like("input", activated)};
}

// The activation is computed again, since `gelu` holds it rounded.
op::Results geglu_backward(const op::Args& args) {
  const Halves x(args, args.flag("activate_left"));
  const Tensor grad = op::widened(args.shaped("grad_output", x.gate.sizes()));
  const char* form = gelu_form(args);
  return {args.like("input", x.joined(at::gelu_backward(grad.mul(x.value), x.gate, form),
                                      at::gelu(x.gate, form).mul_(grad)))};
}

op::Results clipped_swiglu(const op::Args& args) {
  const Tensor x = op::widened(args.floats("x"));
  require_even(args, x, args.integer("dim"));
  // As on the chip, `dim` and the axes after it make one row.
  const Tensor result = half_shapes<1>(args)[0].toTensor();
  const int64_t dim = at::maybe_wrap_dim(args.integer("dim"), x.dim());
  const int64_t rows = c10::multiply_integers(x.sizes().slice(0, dim));
  const int64_t width = c10::multiply_integers(result.sizes().slice(dim));
  const auto parts = args.flag("interleaved") ? x.reshape({rows, width, 2}).unbind(2)
                                              : x.reshape({rows, 2, width}).unbind(1);
  const double limit = args.real("limit");
  const Tensor y = swish(parts[0].clamp_max(limit), args.real("alpha"))
                       .mul_(parts[1].clamp(-limit, limit).add_(args.real("bias")));
  if (args.tensor("group_index").defined()) {
    const Tensor counts = within(args, "group_index", integers(args, "group_index"), 0, INT32_MAX);
    y.slice(0, counts.sum().item<int64_t>()).zero_();
  }
  return {result.copy_(y.reshape(result.sizes()))};
}

const std::string& named_gelu_form(const op::Args& args) {
  const std::string& form = args["approximate"].toStringRef();
  args.require(form == "none" || form == "tanh",
               "approximate argument must be either none or tanh.");
  return form;
}

op::Results gelu(const op::Args& args) {
  return {args.like("input", at::gelu(op::widened(args.floats("input")), named_gelu_form(args)))};
}

op::Results gelu_backward_shapes(const op::Args& args) {
  const Tensor& grad = args.floats("grad_output");
  const Tensor& x = args.floats("input");
  return {x.new_empty_symint(at::infer_size_symint(grad.sym_sizes(), x.sym_sizes()),
                             c10::promoteTypes(grad.scalar_type(), x.scalar_type()))};
}

op::Results gelu_backward(const op::Args& args) {
  const Tensor result = gelu_backward_shapes(args)[0].toTensor();
  // oneDNN's kernel does not broadcast.
  const auto whole = [&](const char* name) {
    return args.wide(name).expand_as(result).contiguous();
  };
  return {
      result.copy_(at::gelu_backward(whole("grad_output"), whole("input"), named_gelu_form(args)))};
}

op::Results gelu_mul(const op::Args& args) {
  const Halves x(args, args.floats("input"), -1, /*gate_on_left=*/true);
  return {args.like("input", at::gelu(x.gate, named_gelu_form(args)).mul_(x.value))};
}

op::Results fast_gelu(const op::Args& args) {
  return {args.like("input", swish(op::widened(args.floats("input")), kFastGeluSlope))};
}

op::Results fast_gelu_backward(const op::Args& args) {
  const Tensor x = op::widened(args.floats("input"));
  const Tensor grad = op::widened(args.shaped("grad", x.sizes()));
  return {args.like("input", swish_slope(x, kFastGeluSlope).mul_(grad))};
}

const op::Kernels kActivationsKernels{
    {"npu::npu_swiglu", swiglu, half_shapes<1>},
    {"npu::npu_swiglu_backward", swiglu_backward, input_shape},
    {"npu::npu_clipped_swiglu", clipped_swiglu, half_shapes<1>},
    {"npu::npu_geglu", geglu, half_shapes<2>},
    {"npu::npu_geglu_grad", geglu_backward, input_shape},
    {"npu::npu_gelu", gelu, input_shape},
    {"npu::npu_gelu_backward", gelu_backward, gelu_backward_shapes},
    {"npu::npu_gelu_mul", gelu_mul,
     [](const op::Args& args) { return op::Results{empty_half(args.tensor("input"), -1)}; }},
    {"npu::fast_gelu", fast_gelu, input_shape},
    {"npu::npu_fast_gelu", fast_gelu, input_shape},
    {"npu::npu_fast_gelu_backward", fast_gelu_backward, input_shape},
};

}  // namespace
}  // namespace npu_sim::npu
