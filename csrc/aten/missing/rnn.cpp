// The fused LSTM and GRU cells. PyTorch's RNNs call them on any accelerator, and the CPU has none.
// A workspace holds what the forward pass leaves for the backward one.
#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>

#include "op/registry.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;

Tensor with_bias(const Tensor& gates, const Tensor& bias) {
  return bias.defined() ? gates.add(bias) : gates;
}

void check_gates(const op::Args& args, const char* state_name, int64_t gates_per_unit) {
  const Tensor& state = args.tensor(state_name);
  TORCH_CHECK(state.dim() == 2, "Expected a 2-D hidden state, but got ", state.sizes());
  const std::array expected{state.size(0), gates_per_unit * state.size(1)};
  for (const Tensor& gates : {args.tensor("input_gates"), args.tensor("hidden_gates")}) {
    TORCH_CHECK(gates.sizes() == expected, "Expected gates of size ", at::IntArrayRef(expected),
                " for a hidden state of size ", state.sizes(), ", but got ", gates.sizes());
  }
}

op::Results rounded(at::ScalarType dtype, std::initializer_list<Tensor> wide) {
  op::Results results;
  for (const Tensor& result : wide) {
    results.emplace_back(result.defined() ? result.to(dtype) : result);
  }
  return results;
}

op::Results lstm_cell(const op::Args& args) {
  check_gates(args, "cx", 4);
  const Tensor workspace = with_bias(args.wide("input_gates"), args.wide("input_bias"))
                               .add(with_bias(args.wide("hidden_gates"), args.wide("hidden_bias")));
  const auto gates = workspace.tensor_split(4, 1);
  const Tensor cy = gates[1].sigmoid_().mul(args.wide("cx"));
  cy.addcmul_(gates[0].sigmoid_(), gates[2].tanh_());
  return rounded(args.tensor("input_gates").scalar_type(),
                 {cy.tanh().mul_(gates[3].sigmoid_()), cy, workspace});
}

op::Results lstm_cell_backward(const op::Args& args) {
  const Tensor cx = args.wide("cx");
  const auto or_zeros = [&](const Tensor& grad) {
    return grad.defined() ? grad : cx.new_zeros(cx.sizes());
  };
  const Tensor grad_hy = or_zeros(args.wide("grad_hy"));
  const Tensor tanh_cy = args.wide("cy").tanh();
  const auto gates = args.wide("workspace").tensor_split(4, 1);
  const Tensor grad_c =
      at::tanh_backward(grad_hy.mul(gates[3]), tanh_cy).add_(or_zeros(args.wide("grad_cy")));
  const Tensor grad_gates = at::cat({at::sigmoid_backward(grad_c.mul(gates[2]), gates[0]),
                                     at::sigmoid_backward(grad_c.mul(cx), gates[1]),
                                     at::tanh_backward(grad_c.mul(gates[0]), gates[2]),
                                     at::sigmoid_backward(grad_hy.mul(tanh_cy), gates[3])},
                                    1);
  return rounded(
      args.tensor("cx").scalar_type(),
      {grad_gates, grad_c.mul(gates[1]), args.flag("has_bias") ? grad_gates.sum(0) : Tensor()});
}

op::Results gru_cell(const op::Args& args) {
  check_gates(args, "hx", 3);
  const auto input =
      with_bias(args.wide("input_gates"), args.wide("input_bias")).tensor_split(3, 1);
  const auto hidden =
      with_bias(args.wide("hidden_gates"), args.wide("hidden_bias")).tensor_split(3, 1);
  const Tensor hx = args.wide("hx");
  const Tensor reset = input[0].add(hidden[0]).sigmoid_();
  const Tensor update = input[1].add(hidden[1]).sigmoid_();
  const Tensor fresh = input[2].addcmul(reset, hidden[2]).tanh_();
  return rounded(args.tensor("input_gates").scalar_type(),
                 {fresh.lerp(hx, update), at::cat({reset, update, fresh, hx, hidden[2]}, 1)});
}

op::Results gru_cell_backward(const op::Args& args) {
  const Tensor grad_hy = args.wide("grad_hy");
  const auto saved = args.wide("workspace").tensor_split(5, 1);
  const Tensor& reset = saved[0];
  const Tensor& update = saved[1];
  const Tensor& fresh = saved[2];
  const Tensor grad_hx = grad_hy.mul(update);
  const Tensor grad_fresh = at::tanh_backward(grad_hy.sub(grad_hx), fresh);
  const Tensor grad_update = at::sigmoid_backward(grad_hy.mul(saved[3].sub(fresh)), update);
  const Tensor grad_reset = at::sigmoid_backward(grad_fresh.mul(saved[4]), reset);
  const Tensor grad_input = at::cat({grad_reset, grad_update, grad_fresh}, 1);
  const Tensor grad_hidden = at::cat({grad_reset, grad_update, grad_fresh.mul(reset)}, 1);
  const bool has_bias = args.flag("has_bias");
  return rounded(args.tensor("grad_hy").scalar_type(),
                 {grad_input, grad_hidden, grad_hx, has_bias ? grad_input.sum(0) : Tensor(),
                  has_bias ? grad_hidden.sum(0) : Tensor()});
}

const op::Kernels kRnnKernels{
    {"_thnn_fused_lstm_cell", lstm_cell},
    {"_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward},
    {"_thnn_fused_gru_cell", gru_cell},
    {"_thnn_fused_gru_cell_backward", gru_cell_backward},
};

}  // namespace
}  // namespace npu_sim::aten
