// scaled_dot_product_attention, with torch_npu's checks and its choice between the fused kernel and
// PyTorch's steps. The CPU's flash kernel stands in for the fused one.
#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_attention_math_native.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>

#include "compat/ops.h"
#include "op/registry.h"
#include "rules/refusal.h"
#include "runtime/options.h"

namespace at::native {

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &_fused_sdp_choice_cpp)

}  // namespace at::native

namespace npu_sim::aten {
namespace {

using at::Tensor;
using std::optional;

constexpr const char* kName = "scaled_dot_product_attention";

bool is_fused(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask) {
  constexpr int64_t kMostHeads = 2048;
  const at::ScalarType dtype = query.scalar_type();
  const bool compatible = runtime::options().compatible;
  const auto fits = [&](const Tensor& x) {
    return x.dim() == 4 && x.dtype() == dtype && x.device() == query.device() &&
           x.sym_size(1) <= kMostHeads && x.sym_size(3) <= (compatible ? 256 : 512) &&
           (dtype != at::kFloat || x.sym_size(3) % 4 == 0);
  };
  const at::Context& wishes = at::globalContext();
  return runtime::rules().chip.family->fused_attention &&
         (dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16) &&
         (!mask.defined() || mask.scalar_type() == at::kBool) && fits(query) && fits(key) &&
         fits(value) && key.sym_size(1) > 0 && query.sym_size(1) % key.sym_size(1) == 0 &&
         (!compatible || !wishes.userEnabledMathSDP() || wishes.userEnabledFlashSDP());
}

optional<Tensor> additive(const Tensor& mask, const Tensor& query) {
  if (!mask.defined() || mask.scalar_type() != at::kBool) {
    return mask.defined() ? optional(mask) : std::nullopt;
  }
  return query.new_full({}, -INFINITY).masked_fill(mask, 0);
}

Tensor fused(Tensor query, Tensor key, Tensor value, Tensor mask, double dropout, bool is_causal,
             optional<double> scale) {
  // The kernel zeroes a fully masked row only among several. A single one attends to all alike.
  if (mask.defined() && query.sym_size(2) == 1) {
    const Tensor blind = mask.any(-1, /*keepdim=*/true).logical_not();
    query = query.masked_fill(blind, 0);
    mask = mask.logical_or(blind);
  }
  const bool has_groups = query.sym_size(1) != key.sym_size(1);
  if (dropout != 0 || key.sym_sizes() != value.sym_sizes() ||
      query.sym_size(0) != key.sym_size(0) || query.sym_size(3) != key.sym_size(3) ||
      query.sym_numel() == 0 || key.sym_numel() == 0 ||
      (has_groups && !compat::kCpuFlashTakesGroups)) {
    return std::get<0>(
        at::_scaled_dot_product_attention_math(query, key, value, additive(mask, query), dropout,
                                               is_causal, std::nullopt, scale, has_groups));
  }
  for (Tensor* operand : {&query, &key, &value}) {
    *operand =
        operand->sym_stride(3) == 1 ? *operand : operand->clone(at::MemoryFormat::Contiguous);
  }
  optional<Tensor> bias = additive(mask, query);
  if (bias) {
    bias = bias->expand_symint(
        {query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)});
  }
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0,
                                                                     is_causal, bias, scale));
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const optional<Tensor>& given_mask, double dropout, bool is_causal,
                 optional<double> scale, bool enable_gqa) {
  const Tensor mask = given_mask.value_or(Tensor());
  if (query.dtype() != key.dtype() || query.dtype() != value.dtype() ||
      std::min({query.dim(), key.dim(), value.dim()}) < 2) {
    return at::native::scaled_dot_product_attention(query, key, value);  // For its error.
  }
  if (mask.defined() && mask.scalar_type() != at::kBool && mask.dtype() != query.dtype()) {
    rules::refuse(kName, mask.unsafeGetTensorImpl(),
                  c10::str("Expected attn_mask dtype to be bool or to match query dtype, but got "
                           "attn_mask.dtype: ",
                           mask.dtype(), " and query.dtype: ", query.dtype(), " instead."));
  }
  if (!is_fused(query, key, value, mask)) {
    return std::get<0>(at::native::_scaled_dot_product_attention_math(
        query, key, value, additive(mask, query), dropout, is_causal, std::nullopt, scale,
        enable_gqa));
  }
  if (mask.defined() && is_causal) {
    rules::refuse(kName, mask.unsafeGetTensorImpl(),
                  "The attn_mask should be none when is_causal is true.");
  }
  return fused(query, key, value, mask, dropout, is_causal, scale);
}

const op::Kernels kAttentionKernels{
    op::composite(kName, attention),
    op::direct("_fused_sdp_choice", at::native::_fused_sdp_choice_cpp)};

}  // namespace
}  // namespace npu_sim::aten
