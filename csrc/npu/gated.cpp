// npu_swiglu and npu_geglu: one half of the input, activated, gates the other.
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

struct Halves {
  Halves(const op::Args& args, bool gate_on_left) : dim(args.integer("dim")), left(gate_on_left) {
    const Tensor& input = args.floats("input");
    args.require(input.dim() > 0, "the input must have 1 to 8 dimensions");
    args.require(input.size(dim) % 2 == 0, "dimension ", dim, " must have an even size, but has ",
                 input.size(dim));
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

template <size_t kResults>
op::Results half_shapes(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  auto shape = input.sym_sizes().vec();
  shape.at(at::maybe_wrap_dim(args.integer("dim"), input.dim())) /= 2;
  op::Results results(kResults);
  std::ranges::generate(results, [&] { return input.new_empty_symint(shape); });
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

const op::Kernels kGatedKernels{
    {"npu::npu_swiglu", swiglu, half_shapes<1>},
    {"npu::npu_swiglu_backward", swiglu_backward, input_shape},
    {"npu::npu_geglu", geglu, half_shapes<2>},
    {"npu::npu_geglu_grad", geglu_backward, input_shape},
};

}  // namespace
}  // namespace npu_sim::npu
