// The ops of optimizers: AdamW's step, and the packing of signs with which 1-bit Adam compresses.
#include "npu/bits.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

std::vector<Tensor> state_of(const op::Args& args) {
  std::vector<Tensor> state = args["out"].toTensorVector();
  args.require(state.size() == 3, "out must be (var, m, v), but has ", state.size(), " tensors");
  return state;
}

// One step of AdamW on out=(weights, first moment, second moment).
op::Results step(const op::Args& args) {
  const std::vector<Tensor> state = state_of(args);
  const Tensor& grad = args.floats("grad");
  for (const Tensor& tensor : state) {
    args.require(tensor.sizes() == grad.sizes() && tensor.dtype() == grad.dtype(),
                 "var, m and v must have grad's shape and dtype, ", grad.sizes(), " and ",
                 grad.dtype(), ", but got ", tensor.sizes(), " and ", tensor.dtype());
  }
  const auto is_set = [&](const char* name) { return args[name].toOptional<bool>() == true; };
  args.require(!is_set("amsgrad") || args.tensor("max_grad_norm").defined(),
               "if amsgrad is true, max_grad_norm input must be entered");
  args.require_simulated(!is_set("amsgrad"), "amsgrad");

  // The chip gets each number in the tensors' dtype, so that in bf16 a beta2 of 0.999 is 1.
  const auto number = [&](const char* name) {
    return grad.new_full({}, args[name].toScalar()).item<double>();
  };
  const double beta1 = number("beta1");
  const double beta2 = number("beta2");
  const double rate = number("lr");
  const Tensor g = op::widened(grad);
  const Tensor m =
      op::widened(state[1]).mul(beta1).add_(g, is_set("maximize") ? beta1 - 1 : 1 - beta1);
  const Tensor v = op::widened(state[2]).mul(beta2).addcmul_(g, g, 1 - beta2);
  const Tensor spread = v.div(1 - number("beta2_power") * beta2).sqrt_().add_(number("epsilon"));
  const Tensor weights = op::widened(state[0])
                             .mul(1 - rate * number("weight_decay"))
                             .addcdiv_(m.div(1 - number("beta1_power") * beta1), spread, -rate);
  return {state[0].copy_(weights), state[1].copy_(m), state[2].copy_(v)};
}

op::Results step_shapes(const op::Args& args) {
  const std::vector<Tensor> state = state_of(args);
  return {state[0], state[1], state[2]};
}

op::Results without_out(const op::Args& /*args*/) {
  TORCH_CHECK(false, "npu_apply_adam_w is not implemented for Tensor. Pass out=(var, m, v).");
}

// An empty result of `size` rows.
Tensor rows_for(const op::Args& args, const c10::SymInt& elements, at::ScalarType dtype) {
  const Tensor& input = args.tensor("input");
  const int64_t size = args.integer("size");
  args.require(input.dim() == 1, "input must be one-dimensional");
  args.require(size > 0 && elements % size == 0, "size must be positive and divide the result's ",
               elements, " elements, but is ", size);
  return input.new_empty_symint({size, elements / size}, dtype);
}

void require_half_or_float(const op::Args& args, at::ScalarType dtype) {
  args.require(dtype == at::kHalf || dtype == at::kFloat,
               "only supports torch.float16 and torch.float32, but got ", dtype);
}

Tensor empty_packed(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  require_half_or_float(args, input.scalar_type());
  return rows_for(args, bytes_for(input.sym_numel()), at::kByte);
}

Tensor empty_unpacked(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  const at::ScalarType dtype = args["dtype"].toScalarType();
  args.require(input.scalar_type() == at::kByte, "input only supports torch.uint8");
  require_half_or_float(args, dtype);
  return rows_for(args, input.sym_numel() * kBits, dtype);
}

op::Results pack(const op::Args& args) {
  const Tensor result = empty_packed(args);
  const Tensor signs = args.tensor("input").lt(0).logical_not_();
  return {packed_bits(signs, /*padding=*/false).view_as(result)};
}

op::Results unpack(const op::Args& args) {
  const Tensor result = empty_unpacked(args);
  return {result.copy_(unpacked_bits(args.tensor("input")).view_as(result)).mul_(2).sub_(1)};
}

const op::Kernels kOptimizersKernels{
    {"npu::npu_apply_adam_w.default", without_out, without_out},
    {"npu::npu_apply_adam_w.out", step, step_shapes},
    {"npu::npu_sign_bits_pack", pack,
     [](const op::Args& args) { return op::Results{empty_packed(args)}; }},
    {"npu::npu_sign_bits_unpack", unpack,
     [](const op::Args& args) { return op::Results{empty_unpacked(args)}; }},
};

}  // namespace
}  // namespace npu_sim::npu
