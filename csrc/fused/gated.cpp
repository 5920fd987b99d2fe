// npu_swiglu and npu_geglu: one half of the input, activated, gates the other.
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "fused/definition.h"

namespace npu_sim::fused {
namespace {

struct Halves {
  Halves(const Arguments& arguments, bool gate_on_left)
      : input(arguments.floats("input")), dim(arguments["dim"].toInt()), left(gate_on_left) {
    arguments.require(input.dim() > 0, "the input must have 1 to 8 dimensions");
    arguments.require(input.size(dim) % 2 == 0, "dimension ", dim,
                      " must have an even size, but has ", input.size(dim));
    const auto halves = widened(input).tensor_split(2, dim);
    gate = halves[left ? 0 : 1];
    value = halves[left ? 1 : 0];
  }

  [[nodiscard]] Tensor narrowed(const Tensor& result) const {
    return result.to(input.scalar_type());
  }

  [[nodiscard]] std::vector<Tensor> input_grad(const Tensor& gate_grad,
                                               const Tensor& value_grad) const {
    return {narrowed(at::cat({left ? gate_grad : value_grad, left ? value_grad : gate_grad}, dim))};
  }

  Tensor input;
  int64_t dim;
  bool left;
  Tensor gate;
  Tensor value;
};

c10::Stack swiglu(const Arguments& arguments) {
  const Halves x(arguments, /*gate_on_left=*/true);
  arguments.limit(x.input.numel() != 0, "empty tensors are not supported.");
  return {x.narrowed(at::silu(x.gate).mul_(x.value))};
}

std::vector<Tensor> swiglu_backward(const Arguments& arguments) {
  const Halves x(arguments, /*gate_on_left=*/true);
  const Tensor grad = widened(arguments.tensor("grad"));
  return x.input_grad(at::silu_backward(grad.mul(x.value), x.gate), at::silu(x.gate).mul_(grad));
}

const char* gelu_form(const Arguments& arguments) {
  const int64_t approximate = arguments["approximate"].toInt();
  arguments.require(approximate == 0 || approximate == 1,
                    "approximate must be 0 (exact) or 1 (tanh), but got ", approximate);
  return approximate == 1 ? "tanh" : "none";
}

c10::Stack geglu(const Arguments& arguments) {
  const Halves x(arguments, arguments["activate_left"].toBool());
  const Tensor activated = at::gelu(x.gate, gelu_form(arguments));
  return {x.narrowed(activated.mul(x.value)), x.narrowed(activated)};
}

std::vector<Tensor> geglu_backward(const Arguments& arguments) {
  const Halves x(arguments, arguments["activate_left"].toBool());
  const Tensor grad = widened(arguments.tensor("grad"));
  const char* form = gelu_form(arguments);
  return x.input_grad(at::gelu_backward(grad.mul(x.value), x.gate, form),
                      at::gelu(x.gate, form).mul_(grad));
}

const bool kDefined =
    define<swiglu, swiglu_backward>("npu_swiglu(Tensor input, int dim=-1) -> Tensor") &&
    define<geglu, geglu_backward>(
        "npu_geglu(Tensor input, int dim=-1, int approximate=1, bool activate_left=False)"
        " -> (Tensor, Tensor)");

}  // namespace
}  // namespace npu_sim::fused
