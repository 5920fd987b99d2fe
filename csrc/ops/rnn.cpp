// The fused LSTM and GRU cells. PyTorch's RNNs call them on any accelerator, and the CPU has none.
// A workspace holds what the forward pass leaves for the backward one.
#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>

#include "bridge/registration.h"
#include "ops/widening.h"

namespace npu_sim::ops {
namespace {

using at::Tensor;

Tensor with_bias(const c10::IValue& gates, const c10::IValue& bias) {
  const Tensor offset = widened_argument(bias);
  return offset.defined() ? widened_argument(gates).add(offset) : widened_argument(gates);
}

void check_gates(const c10::Stack& stack, int64_t gates_per_unit) {
  const Tensor& state = stack[2].toTensor();
  TORCH_CHECK(state.dim() == 2, "Expected a 2-D hidden state, but got ", state.sizes());
  const std::array expected{state.size(0), gates_per_unit * state.size(1)};
  for (const Tensor& gates : {stack[0].toTensor(), stack[1].toTensor()}) {
    TORCH_CHECK(gates.sizes() == expected, "Expected gates of size ", at::IntArrayRef(expected),
                " for a hidden state of size ", state.sizes(), ", but got ", gates.sizes());
  }
}

void return_as(at::ScalarType dtype, c10::Stack& stack, std::initializer_list<Tensor> results) {
  stack.clear();
  for (const Tensor& result : results) {
    stack.emplace_back(result.defined() ? result.to(dtype) : result);
  }
}

// (input_gates, hidden_gates, cx, input_bias, hidden_bias) -> (hy, cy, workspace)
void lstm_cell(const c10::OperatorHandle& /*op*/, c10::Stack& stack) {
  check_gates(stack, 4);
  const Tensor workspace = with_bias(stack[0], stack[3]).add(with_bias(stack[1], stack[4]));
  const auto gates = workspace.tensor_split(4, 1);
  const Tensor cy = gates[1].sigmoid_().mul(widened_argument(stack[2]));
  cy.addcmul_(gates[0].sigmoid_(), gates[2].tanh_());
  return_as(stack[0].toTensor().scalar_type(), stack,
            {cy.tanh().mul_(gates[3].sigmoid_()), cy, workspace});
}

// (grad_hy, grad_cy, cx, cy, workspace, has_bias) -> (grad_gates, grad_cx, grad_bias)
void lstm_cell_backward(const c10::OperatorHandle& /*op*/, c10::Stack& stack) {
  const Tensor cx = widened_argument(stack[2]);
  const auto or_zeros = [&](const Tensor& grad) {
    return grad.defined() ? grad : cx.new_zeros(cx.sizes());
  };
  const Tensor grad_hy = or_zeros(widened_argument(stack[0]));
  const Tensor tanh_cy = widened_argument(stack[3]).tanh();
  const auto gates = widened_argument(stack[4]).tensor_split(4, 1);
  const Tensor grad_c =
      at::tanh_backward(grad_hy.mul(gates[3]), tanh_cy).add_(or_zeros(widened_argument(stack[1])));
  const Tensor grad_gates = at::cat({at::sigmoid_backward(grad_c.mul(gates[2]), gates[0]),
                                     at::sigmoid_backward(grad_c.mul(cx), gates[1]),
                                     at::tanh_backward(grad_c.mul(gates[0]), gates[2]),
                                     at::sigmoid_backward(grad_hy.mul(tanh_cy), gates[3])},
                                    1);
  return_as(stack[2].toTensor().scalar_type(), stack,
            {grad_gates, grad_c.mul(gates[1]), stack[5].toBool() ? grad_gates.sum(0) : Tensor()});
}

// (input_gates, hidden_gates, hx, input_bias, hidden_bias) -> (hy, workspace)
void gru_cell(const c10::OperatorHandle& /*op*/, c10::Stack& stack) {
  check_gates(stack, 3);
  const auto input = with_bias(stack[0], stack[3]).tensor_split(3, 1);
  const auto hidden = with_bias(stack[1], stack[4]).tensor_split(3, 1);
  const Tensor hx = widened_argument(stack[2]);
  const Tensor reset = input[0].add(hidden[0]).sigmoid_();
  const Tensor update = input[1].add(hidden[1]).sigmoid_();
  const Tensor fresh = input[2].addcmul(reset, hidden[2]).tanh_();
  return_as(stack[0].toTensor().scalar_type(), stack,
            {fresh.lerp(hx, update), at::cat({reset, update, fresh, hx, hidden[2]}, 1)});
}

// (grad_hy, workspace, has_bias) -> the gradients of gru_cell's five arguments
void gru_cell_backward(const c10::OperatorHandle& /*op*/, c10::Stack& stack) {
  const Tensor grad_hy = widened_argument(stack[0]);
  const auto saved = widened_argument(stack[1]).tensor_split(5, 1);
  const Tensor& reset = saved[0];
  const Tensor& update = saved[1];
  const Tensor& fresh = saved[2];
  const Tensor grad_hx = grad_hy.mul(update);
  const Tensor grad_fresh = at::tanh_backward(grad_hy.sub(grad_hx), fresh);
  const Tensor grad_update = at::sigmoid_backward(grad_hy.mul(saved[3].sub(fresh)), update);
  const Tensor grad_reset = at::sigmoid_backward(grad_fresh.mul(saved[4]), reset);
  const Tensor grad_input = at::cat({grad_reset, grad_update, grad_fresh}, 1);
  const Tensor grad_hidden = at::cat({grad_reset, grad_update, grad_fresh.mul(reset)}, 1);
  const bool has_bias = stack[2].toBool();
  return_as(stack[0].toTensor().scalar_type(), stack,
            {grad_input, grad_hidden, grad_hx, has_bias ? grad_input.sum(0) : Tensor(),
             has_bias ? grad_hidden.sum(0) : Tensor()});
}

const bool kRegistered = [] {
  using bridge::register_host_kernel;
  register_host_kernel({"_thnn_fused_lstm_cell"}, lstm_cell);
  register_host_kernel({"_thnn_fused_lstm_cell_backward_impl"}, lstm_cell_backward);
  register_host_kernel({"_thnn_fused_gru_cell"}, gru_cell);
  register_host_kernel({"_thnn_fused_gru_cell_backward"}, gru_cell_backward);
  return true;
}();

}  // namespace
}  // namespace npu_sim::ops
