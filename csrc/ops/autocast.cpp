// Autocast, with torch_npu's op lists.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "bridge/arguments.h"
#include "bridge/registration.h"
#include "runtime/device.h"

namespace npu_sim::ops {
namespace {

using at::autocast::CastPolicy;
using runtime::kNpu;

void cast_arguments(c10::IValue* arguments, size_t count, at::ScalarType dtype) {
  for (c10::IValue& argument : std::span(arguments, count)) {
    if (argument.isTensor()) {
      argument = at::autocast::cached_cast(dtype, argument.toTensor(), kNpu);
    } else if (argument.isTensorList()) {
      argument = at::autocast::cached_cast(dtype, at::TensorList(argument.toTensorVector()), kNpu);
    }
  }
}

template <CastPolicy kPolicy>
void autocast(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const size_t count = op.schema().arguments().size();
  c10::IValue* arguments = stack->data() + stack->size() - count;
  if constexpr (kPolicy == CastPolicy::fp32_set_opt_dtype) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value_or(0)];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kNpu)) {
      dtype = at::kFloat;
    }
  } else {
    at::ScalarType dtype =
        kPolicy == CastPolicy::fp32 ? at::kFloat : at::autocast::get_autocast_dtype(kNpu);
    for (size_t i = 0; kPolicy == CastPolicy::promote && i < count; ++i) {
      bridge::for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (at::autocast::is_eligible(tensor, kNpu)) {
          dtype = c10::promoteTypes(dtype, tensor.scalar_type());
        }
      });
    }
    cast_arguments(arguments, count, dtype);
  }
  op.callBoxed(stack);
}

void ban_binary_cross_entropy(const c10::OperatorHandle& /*op*/, c10::Stack* /*stack*/) {
  TORCH_CHECK(
      false,
      "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
      "Pass logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss, or leave the "
      "autocast region for this loss.");
}

template <c10::BoxedKernel::BoxedKernelFunction* kKernel>
void register_ops(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    bridge::register_kernel(bridge::find_op(name), c10::DispatchKey::AutocastPrivateUse1,
                            c10::KernelFunction::makeFromBoxedFunction<kKernel>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
  // clang-format off
  register_ops<autocast<CastPolicy::lower_precision_fp>>({
      "_convolution", "_convolution.deprecated", "convolution", "conv1d", "conv2d", "conv3d",
      "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input", "conv_tbc",
      "cudnn_convolution", "cudnn_convolution_transpose", "prelu", "addmm", "addmv", "addr",
      "matmul", "einsum", "mm", "mv", "linear", "addbmm", "baddbmm", "bmm", "chain_matmul",
      "linalg_multi_dot", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "lstm_cell", "gru_cell",
      "rnn_tanh_cell", "rnn_relu_cell", "scaled_dot_product_attention",
      "_scaled_dot_product_flash_attention"});
  register_ops<autocast<CastPolicy::fp32>>({
      "acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log2", "log10",
      "log1p", "reciprocal", "rsqrt", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar",
      "softplus", "layer_norm", "native_layer_norm", "group_norm", "frobenius_norm.dim",
      "nuclear_norm", "nuclear_norm.dim", "cosine_similarity", "dist", "pdist", "cdist", "renorm",
      "logsumexp", "kl_div", "nll_loss", "nll_loss2d", "binary_cross_entropy_with_logits",
      "poisson_nll_loss", "cosine_embedding_loss", "hinge_embedding_loss", "l1_loss",
      "smooth_l1_loss", "huber_loss", "mse_loss", "margin_ranking_loss", "multilabel_margin_loss",
      "soft_margin_loss", "triplet_margin_loss", "multi_margin_loss", "norm.Scalar",
      "norm.ScalarOpt_dim"});
  register_ops<autocast<CastPolicy::fp32_set_opt_dtype>>({
      "prod", "prod.dim_int", "softmax.int", "log_softmax.int", "cumprod", "cumsum", "sum",
      "sum.dim_IntList", "linalg_vector_norm", "linalg_matrix_norm", "linalg_matrix_norm.str_ord"});
  register_ops<autocast<CastPolicy::promote>>({
      "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put",
      "tensordot", "scatter_add"});
  // clang-format on
  register_ops<ban_binary_cross_entropy>({"binary_cross_entropy"});
}

}  // namespace
}  // namespace npu_sim::ops
