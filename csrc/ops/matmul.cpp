// Matmul, convolution and attention accumulate 16-bit floats in fp32 and round once. Widening the
// operands for the fp32 kernel does that, and on most hosts is many times faster than the CPU's
// own 16-bit kernels.
#include <ATen/ExpandUtils.h>
#include <ATen/cpu/Utils.h>
#include <ATen/native/Resize.h>

#include "bridge/arguments.h"
#include "bridge/registration.h"
#include "kernels/dot_products.h"
#include "ops/widening.h"

namespace npu_sim::ops {
namespace {

using at::Tensor;

bool host_multiplies_bf16() {
  static const bool native = [] {
    auto capabilities = at::cpu::get_cpu_capabilities();
    return std::ranges::any_of(std::array{"avx512_bf16", "amx_bf16", "bf16"},
                               [&](const char* name) {
                                 return capabilities[name].isBool() && capabilities[name].toBool();
                               });
  }();
  return native;
}

// Attention keeps these in fp32 whatever its dtype.
bool is_always_fp32(const c10::Argument& argument) {
  return argument.name() == "logsumexp" || argument.name() == "attn_mask";
}

// Mixed dtypes are left for the CPU kernel to report.
bool can_widen(const c10::OperatorHandle& op, const c10::Stack& stack) {
  const at::ScalarType dtype = stack[0].toTensor().scalar_type();
  bool uniform = dtype == at::kHalf || (dtype == at::kBFloat16 && !host_multiplies_bf16());
  for (size_t i = 1; uniform && i < stack.size(); ++i) {
    const Tensor tensor = tensor_or_undefined(stack[i]);
    uniform = !tensor.defined() || tensor.scalar_type() == dtype ||
              (tensor.scalar_type() == at::kFloat && is_always_fp32(op.schema().arguments()[i]));
  }
  return uniform;
}

// The argument that an in-place or out= form writes. Undefined for the functional form.
Tensor destination_of(const c10::OperatorHandle& op, const c10::Stack& stack) {
  const auto& arguments = op.schema().arguments();
  const auto written = std::ranges::find_if(arguments, &c10::Argument::alias_info);
  return written == arguments.end() ? Tensor() : stack[written - arguments.begin()].toTensor();
}

Tensor rounded(const Tensor& wide, at::ScalarType dtype, const Tensor& destination) {
  if (!destination.defined()) {
    return wide.to(dtype);
  }
  at::native::resize_output(destination, wide.sizes());
  return destination.copy_(wide);
}

void run_widened(const c10::OperatorHandle& op, c10::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const at::ScalarType dtype = stack[0].toTensor().scalar_type();
  const Tensor destination = destination_of(op, stack);
  for (size_t i = 0; i < stack.size(); ++i) {
    if (schema.arguments()[i].is_out()) {
      stack[i] = destination.new_empty({0}, at::kFloat);
    } else if (stack[i].isTensor()) {
      stack[i] = widened(stack[i].toTensor());
    }
  }
  bridge::run_cpu_kernel(op, stack);
  for (size_t i = 0; i < stack.size(); ++i) {
    if (stack[i].toTensor().defined() && !is_always_fp32(schema.returns()[i])) {
      stack[i] = rounded(stack[i].toTensor(), dtype, destination);
    }
  }
}

template <bool (*kPays)(const c10::Stack&)>
void widen_if(const c10::OperatorHandle& op, c10::Stack& stack) {
  (can_widen(op, stack) && kPays(stack) ? run_widened : bridge::run_cpu_kernel)(op, stack);
}

bool always(const c10::Stack& /*stack*/) { return true; }

// The CPU's 16-bit dot products already accumulate in fp32, and read the weights just once. That
// wins for a few rows against weights that are contiguous along the sum, as in decoding.
template <size_t kLeft>
bool product_pays(const c10::Stack& stack) {
  constexpr int64_t kFewRows = 4;
  constexpr int64_t kTinyProduct = 2048;
  const Tensor& left = stack[kLeft].toTensor();
  const Tensor& right = stack[kLeft + 1].toTensor();
  if (left.dim() < 2 || right.dim() < 2) {
    return false;
  }
  const bool dot_products =
      left.size(-2) <= kFewRows && left.stride(-1) == 1 && right.stride(-2) == 1;
  return !dot_products && left.numel() * right.size(-1) > kTinyProduct;
}

// Our own kernel reads the weights of a linear layer just once, too, and shares each among the
// rows.
bool dot_products_pay(const Tensor& left, const Tensor& right, const Tensor& destination) {
  constexpr int64_t kLeastWeights = 1 << 14;
  return right.numel() >= kLeastWeights && kernels::fit_dot_products(left, right) &&
         (!destination.defined() || destination.dtype() == left.dtype()) &&
         left.size(0) <= (left.scalar_type() == at::kBFloat16 && host_multiplies_bf16() ? 8 : 64);
}

void mm(const c10::OperatorHandle& op, c10::Stack& stack) {
  const Tensor& left = stack[0].toTensor();
  const Tensor& right = stack[1].toTensor();
  const Tensor destination = destination_of(op, stack);
  if (dot_products_pay(left, right, destination)) {
    stack = {rounded(kernels::dot_products(left, right), left.scalar_type(), destination)};
  } else {
    widen_if<product_pays<0>>(op, stack);
  }
}

// (bias, left, right, beta, alpha)
void addmm(const c10::OperatorHandle& op, c10::Stack& stack) {
  const Tensor& bias = stack[0].toTensor();
  const Tensor& left = stack[1].toTensor();
  const Tensor& right = stack[2].toTensor();
  const Tensor destination = destination_of(op, stack);
  const auto bias_fits = [&](at::IntArrayRef shape) {
    return destination.is_same(bias) ? bias.sizes() == shape
                                     : at::is_expandable_to(bias.sizes(), shape);
  };
  if (dot_products_pay(left, right, destination) && bias.dtype() == left.dtype() &&
      bias_fits({left.size(0), right.size(1)}) && stack[3].toScalar().equal(1) &&
      stack[4].toScalar().equal(1)) {
    stack = {
        rounded(kernels::dot_products(left, right).add_(bias), left.scalar_type(), destination)};
  } else {
    widen_if<product_pays<1>>(op, stack);
  }
}

const bool kRegistered = [] {
  using bridge::register_host_kernel;
  register_host_kernel({"mm", "mm.out"}, mm);
  register_host_kernel({"addmm", "addmm_", "addmm.out"}, addmm);
  register_host_kernel({"bmm", "bmm.out"}, widen_if<product_pays<0>>);
  register_host_kernel({"_addmm_activation", "baddbmm", "baddbmm_", "baddbmm.out"},
                       widen_if<product_pays<1>>);
  register_host_kernel({"addbmm", "addbmm_", "addbmm.out", "convolution", "_convolution",
                        "convolution_backward", "_scaled_dot_product_flash_attention_for_cpu",
                        "_scaled_dot_product_flash_attention_for_cpu_backward"},
                       widen_if<always>);
  return true;
}();

}  // namespace
}  // namespace npu_sim::ops
