#include "npu/derived_gradient.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <map>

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

auto& differentiable_results() {
  static std::map<std::string_view, std::vector<size_t>> by_op;
  return by_op;
}

// One item for each tensor argument of the forward op. They start at `first`.
template <class Gradient>
op::Results for_each_input(const op::Args& args, size_t first, const Gradient& gradient) {
  variable_list grads;
  for (size_t i = first; i < args.values.size(); ++i) {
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
  const std::vector<size_t>& positions = DifferentiableResults::of(forward.handle.schema());
  c10::Stack stack(args.values.begin() + std::ssize(positions), args.values.end());
  variable_list inputs;
  for (c10::IValue& value : stack) {
    if (is_floats(value)) {
      value = inputs.emplace_back(op::widened(value.toTensor()).detach().requires_grad_());
    }
  }
  const op::Args wide(forward, stack, args.card);
  const rules::Steps already_admitted;
  const op::Results results = forward.kernel(wide);
  variable_list outputs;
  variable_list output_grads;
  for (size_t i = 0; i < positions.size(); ++i) {
    if (const Tensor& output = results[positions[i]].toTensor();
        output.defined() && output.requires_grad()) {
      outputs.push_back(output);
      output_grads.push_back(op::widened(args.values[i].toTensor()));
    }
  }
  const variable_list grads =
      torch::autograd::grad(outputs, inputs, output_grads,
                            /*retain_graph=*/false, /*create_graph=*/false, /*allow_unused=*/true);
  auto next = grads.begin();
  return for_each_input(args, positions.size(), [&](const Tensor& input) {
    const Tensor& grad = *next++;
    return grad.defined() ? grad.to(input.scalar_type()).contiguous()
                          : input.new_zeros(input.sizes());
  });
}

}  // namespace

DifferentiableResults::DifferentiableResults(std::string_view op, std::vector<size_t> positions) {
  differentiable_results().emplace(op, std::move(positions));
}

const std::vector<size_t>& DifferentiableResults::of(const c10::FunctionSchema& schema) {
  static const std::vector<size_t> first_alone{0};
  const auto found = differentiable_results().find(schema.name());
  return found == differentiable_results().end() ? first_alone : found->second;
}

std::string derived_name(const c10::FunctionSchema& schema) {
  return "npu_sim" + schema.name().substr(schema.name().find("::")) + "_gradient";
}

void define_derived(const c10::OperatorHandle& forward, const op::Kernel& kernel) {
  std::vector<c10::Argument> arguments = forward.schema().arguments();
  const size_t grads = DifferentiableResults::of(forward.schema()).size();
  for (size_t i = grads - 1; i > 0; --i) {
    arguments.emplace(arguments.begin(), c10::str("grad", i), c10::OptionalType::ofTensor());
  }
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
      op, DispatchKey::Meta, launch::make_plain_entry(op, [grads](const op::Args& args) {
        return for_each_input(args, grads,
                              [](const Tensor& x) { return x.new_empty_symint(x.sym_sizes()); });
      }));
  launch::refuse_gradient(op);
}

}  // namespace npu_sim::npu
