#include "npu/derived_gradient.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "launch/entry.h"
#include "launch/install.h"
#include "op/args.h"
#include "rules/steps.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;
using c10::DispatchKey;
using torch::autograd::variable_list;

bool is_floats(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() && value.toTensor().is_floating_point();
}

// One item for each tensor argument of the forward op.
template <class Gradient>
op::Results for_each_input(const op::Args& args, const Gradient& gradient) {
  variable_list grads;
  for (size_t i = 1; i < args.values.size(); ++i) {
    if (args.op.arguments[i].kind == op::Spec::Kind::kTensor) {
      const c10::IValue& input = args.values[i];
      grads.push_back(is_floats(input) ? gradient(input.toTensor())
                                       : args.tensor("grad").new_empty({0}));
    }
  }
  return {grads};
}

// Runs the forward again in fp32, so that each gradient is rounded once.
op::Results differentiate(const op::Spec& forward, const op::Args& args) {
  const c10::impl::ForceDispatchKeyGuard with_autograd(c10::default_included_set,
                                                       c10::default_excluded_set);
  const c10::AutoGradMode recording(true);
  // A checkpoint's hooks are not to see these steps.
  const auto restore_hooks =
      c10::make_scope_exit([outer = at::SavedTensorDefaultHooks::set_tracing(true)] {
        at::SavedTensorDefaultHooks::set_tracing(outer);
      });
  c10::Stack stack(args.values.begin() + 1, args.values.end());
  variable_list inputs;
  for (c10::IValue& value : stack) {
    if (is_floats(value)) {
      value = inputs.emplace_back(op::widened(value.toTensor()).detach().requires_grad_());
    }
  }
  const op::Args wide(forward, stack, args.card);
  const rules::Steps already_admitted;
  const variable_list grads =
      torch::autograd::grad({forward.kernel(wide)[0].toTensor()}, inputs, {args.wide("grad")},
                            /*retain_graph=*/false, /*create_graph=*/false, /*allow_unused=*/true);
  auto next = grads.begin();
  return for_each_input(args, [&](const Tensor& input) {
    const Tensor& grad = *next++;
    return grad.defined() ? grad.to(input.scalar_type()).contiguous()
                          : input.new_zeros(input.sizes());
  });
}

}  // namespace

std::string derived_name(const c10::FunctionSchema& schema) {
  return "npu_sim" + schema.name().substr(schema.name().find("::")) + "_gradient";
}

void define_derived(const c10::OperatorHandle& forward, const op::Kernel& kernel) {
  std::vector<c10::Argument> arguments = forward.schema().arguments();
  arguments.emplace(arguments.begin(), "grad");
  const c10::OperatorHandle op =
      launch::define_op({derived_name(forward.schema()),
                         forward.schema().overload_name(),
                         std::move(arguments),
                         {c10::Argument("", c10::ListType::ofTensors())}});
  launch::register_kernel(
      op, DispatchKey::PrivateUse1,
      launch::make_entry(op, [spec = op::Spec(forward, kernel)](const op::Args& args) {
        return differentiate(spec, args);
      }));
  launch::register_kernel(
      op, DispatchKey::Meta, launch::make_plain_entry(op, [](const op::Args& args) {
        return for_each_input(args,
                              [](const Tensor& x) { return x.new_empty_symint(x.sym_sizes()); });
      }));
  launch::refuse_gradient(op);
}

}  // namespace npu_sim::npu
