// Matrix products of floats, with a transposition or one more step fused in.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/gelu.h>

#include "npu/arguments.h"
#include "npu/quant/product.h"
#include "op/registry.h"
#include "rules/precision.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

const Tensor& matrix(const op::Args& args, const char* name) {
  const Tensor& found = args.tensor(name);
  args.require(!found.is_cpu(), name, " must be on the NPU, but is on the CPU");
  return of_rank(args, name, 2);
}

// The chip runs the kernels of mm and addmm for it, so their records apply.
op::Results linear(const op::Args& args) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor& input = matrix(args, "input");
  const Tensor weight = matrix(args, "weight").t();
  const Tensor& bias = args.tensor("bias");
  return {args.like("input", bias.defined() ? bias.addmm(input, weight) : input.mm(weight))};
}

op::Results linear_backward(const op::Args& args) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor& grad = matrix(args, "grad");
  const Tensor& input = matrix(args, "input");
  const Tensor& weight = matrix(args, "weight");
  args.require(input.sym_size(1) == weight.sym_size(1),
               "input and weight must share their last dimension, but got ", input.sym_sizes(),
               " and ", weight.sym_sizes());
  return {grad.mm(weight), grad.t().mm(input)};
}

// An operand in the order of axes that its `perm` gives: as it is, or the one other order allowed.
Tensor permuted(const op::Args& args, const char* name, const char* perm, at::IntArrayRef other) {
  const std::vector<int64_t> plain{0, 1, 2};
  const auto order = args[perm].toOptional<std::vector<int64_t>>().value_or(plain);
  args.require(order == plain || other == at::IntArrayRef(order), perm, " should be [0, 1, 2] or ",
               other);
  of_rank(args, name, 3);
  return args.floats(name).permute(order);
}

// [B, M, K] and [B, K, N].
std::pair<Tensor, Tensor> batched_operands(const op::Args& args) {
  const auto result_order = args["perm_y"].toOptional<std::vector<int64_t>>();
  args.require(!result_order || *result_order == std::vector<int64_t>{1, 0, 2},
               "perm_y should be [1, 0, 2]");
  return {permuted(args, "input", "perm_x1", {1, 0, 2}),
          permuted(args, "weight", "perm_x2", {0, 2, 1})};
}

int64_t batch_parts(const op::Args& args) {
  return integer_in(args, "batch_split_factor", 1, INT32_MAX);
}

op::Results transposed_bmm(const op::Args& args) {
  constexpr int64_t kAxisEnd = 65536;
  const auto [left, right] = batched_operands(args);
  require_dtype_of(args, "input", {"weight"});
  args.require(!args.tensor("bias").defined(), "a bias is not supported");
  args.require(left.size(0) == right.size(0) && left.size(2) == right.size(1),
               "the permuted operands must be [B, M, K] and [B, K, N], but are ", left.sizes(),
               " and ", right.sizes());
  const int64_t parts = batch_parts(args);
  args.require(left.size(0) % parts == 0, "batch_split_factor must divide the batch of ",
               left.size(0), ", but is ", parts);
  rules::check(args, "short_axes", right.size(0) < kAxisEnd && right.size(2) < kAxisEnd,
               "Batch and N should be less than 65536.");
  const Tensor result = args.like("input", rules::product(left, right).transpose(0, 1));
  return {parts == 1 ? result : result.unflatten(1, {parts, -1}).flatten(2).transpose(0, 1)};
}

op::Results transposed_bmm_shapes(const op::Args& args) {
  const auto [left, right] = batched_operands(args);
  const int64_t parts = batch_parts(args);
  const c10::SymInt batch = left.sym_size(0);
  return {parts == 1 ? left.new_empty_symint({left.sym_size(1), batch, right.sym_size(2)})
                     : left.new_empty_symint(
                           {parts, left.sym_size(1), batch / parts * right.sym_size(2)})};
}

// The shape of left times right, whose batches broadcast.
std::vector<c10::SymInt> float_product_shape(const op::Args& args, const Tensor& left,
                                             const Tensor& right) {
  args.require(left.dim() >= 2 && right.dim() >= 2, "the operands must be matrices, but are ",
               left.sym_sizes(), " and ", right.sym_sizes());
  return quant::product_shape(args, {.stored = left}, {.stored = right});
}

// C += transposed x times weight: a weight's gradient, accumulated in fp32.
op::Results accumulate_product(const op::Args& args) {
  require_dtype_of(args, "x", {"weight"});
  args.require(args.floats("x").dim() >= 2, "x must be a matrix");
  const Tensor left = args.tensor("x").mT();
  const Tensor& right = args.tensor("weight");
  const Tensor& sum =
      args.shaped("C", C10_AS_INTARRAYREF_SLOW_ALLOC(float_product_shape(args, left, right)));
  args.require(sum.scalar_type() == at::kFloat, "C must be float32, but got ", sum.dtype());
  sum.add_(rules::product(left, right));
  return {};
}

op::Results fused_matmul_shapes(const op::Args& args) {
  const Tensor& x1 = args.floats("x1");
  return {x1.new_empty_symint(
      float_product_shape(args, x1, args.floats("x2")),
      args["fused_op_type"].toStringRef() == "16cast32" ? at::kFloat : x1.scalar_type())};
}

op::Results fused_matmul(const op::Args& args) {
  require_dtype_of(args, "x1", {"x2"});
  const Tensor result = fused_matmul_shapes(args)[0].toTensor();
  const auto operand = [&](const char* name) {
    args.require(at::is_expandable_to(args.floats(name).sizes(), result.sizes()), name, "'s shape ",
                 args.tensor(name).sizes(), " must broadcast to ", result.sizes());
    return args.tensor(name);
  };
  Tensor y = rules::product(args.tensor("x1"), args.tensor("x2"));
  if (args.tensor("bias").defined()) {
    y.add_(operand("bias"));
  }
  const std::string& step = args["fused_op_type"].toStringRef();
  if (step == "add" || step == "mul") {
    y = step == "add" ? y.add(operand("x3")) : y.mul(operand("x3"));
  } else if (step == "gelu_erf" || step == "gelu_tanh") {
    y = at::gelu(y, step == "gelu_erf" ? "none" : "tanh");
  } else if (step == "relu") {
    y.relu_();
  } else {
    args.require(step.empty() || step == "16cast32", "there is no fused_op_type '", step, "'");
  }
  return {result.copy_(y)};
}

const op::Kernels kProductsKernels{
    {"npu::npu_linear", linear},
    {"npu::npu_linear_backward", linear_backward},
    {"npu::npu_transpose_batchmatmul", transposed_bmm, transposed_bmm_shapes},
    {"npu::npu_fused_matmul", fused_matmul, fused_matmul_shapes},
    {"atb::_npu_matmul_add_fp32", accumulate_product, no_results},
};

}  // namespace
}  // namespace npu_sim::npu
