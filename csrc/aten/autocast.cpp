// Autocast, for the ops whose records ask for it.
#include <ATen/autocast_mode.h>

#include <map>

#include "launch/install.h"
#include "op/registry.h"
#include "runtime/device.h"

namespace npu_sim::aten {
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
      op::for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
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

c10::KernelFunction kernel_for(std::string_view policy) {
  using c10::KernelFunction;
  static const std::map<std::string_view, KernelFunction> kernels{
      {"low", KernelFunction::makeFromBoxedFunction<autocast<CastPolicy::lower_precision_fp>>()},
      {"fp32", KernelFunction::makeFromBoxedFunction<autocast<CastPolicy::fp32>>()},
      {"fp32_result",
       KernelFunction::makeFromBoxedFunction<autocast<CastPolicy::fp32_set_opt_dtype>>()},
      {"widest", KernelFunction::makeFromBoxedFunction<autocast<CastPolicy::promote>>()},
      {"banned", KernelFunction::makeFromBoxedFunction<ban_binary_cross_entropy>()}};
  TORCH_CHECK(kernels.contains(policy), "op_records.txt has the unknown autocast policy ", policy);
  return kernels.at(policy);
}

const op::Setup kAutocastSetup([] {
  for (const auto& [op, record] : launch::all_aten_ops()) {
    if (record.has(op::Fact::kAutocast) && !op.schema().is_mutable()) {
      launch::register_kernel(op, c10::DispatchKey::AutocastPrivateUse1,
                              kernel_for(record.words(op::Fact::kAutocast)[0]));
    }
  }
});

}  // namespace
}  // namespace npu_sim::aten
