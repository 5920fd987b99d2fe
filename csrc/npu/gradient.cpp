#include "npu/gradient.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

#include "launch/entry.h"
#include "launch/install.h"
#include "launch/launch.h"
#include "npu/derived_gradient.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;
using c10::DispatchKey;
using op::Fact;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool is_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

// A call of a backward op, whose `grad` is still to come.
struct BackwardCall {
  BackwardCall(const op::Spec& forward, op::Values arguments, op::Values results)
      : op(choose(forward, arguments)) {
    const chip::Words renames = forward.record.words(Fact::kBackward);
    for (const c10::Argument& argument : op.schema().arguments()) {
      std::string_view source = argument.name();
      for (const std::string_view rename : renames) {
        source = rename.starts_with(argument.name() + "=")
                     ? rename.substr(argument.name().size() + 1)
                     : source;
      }
      if (source == "grad") {
        grad_position = stack.size();
        stack.emplace_back();
      } else if (source.starts_with("result")) {
        stack.push_back(results[source.back() - '0']);
      } else if (const auto position = forward.handle.schema().argumentIndexWithName(source)) {
        stack.push_back(arguments[*position]);
      } else {
        stack.push_back(argument.default_value().value_or(c10::IValue()));
      }
    }
  }

  // The vendor's, unless this call has a tensor that it does not take.
  static c10::OperatorHandle choose(const op::Spec& forward, op::Values arguments) {
    const c10::FunctionSchema& schema = forward.handle.schema();
    std::optional<c10::OperatorHandle> own;
    if (forward.record.has(Fact::kBackward)) {
      own = op::find_op(c10::str("npu::", forward.record.words(Fact::kBackward)[0]));
    }
    for (size_t i = 0; own && i < arguments.size(); ++i) {
      if (is_tensor(arguments[i]) &&
          !own->schema().argumentIndexWithName(forward.arguments[i].name)) {
        own.reset();
      }
    }
    return own ? *own : op::find_op(derived_name(schema));
  }

  c10::OperatorHandle op;
  c10::Stack stack;
  size_t grad_position = 0;
};

struct NpuOp : torch::autograd::Function<NpuOp> {
  // `tensors` are those among the arguments on `stack`. The results that are no tensors stay there.
  static variable_list forward(AutogradContext* context, at::TensorList /*tensors*/,
                               const op::Spec* op, c10::Stack* stack) {
    const c10::Stack arguments = *stack;
    {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      op->handle.callBoxed(stack);
    }
    BackwardCall call(*op, arguments, *stack);
    // For each tensor given, which of the backward op's results is its gradient. The vendor's have
    // none for selectors.
    const bool skips_selectors = call.op.schema().name().starts_with("npu::");
    std::vector<int64_t> given;
    int64_t next = 0;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (op->arguments[i].kind == op::Spec::Kind::kTensor) {
        const int64_t result = skips_selectors && op->arguments[i].selector ? -1 : next++;
        if (is_tensor(arguments[i])) {
          given.push_back(result);
        }
      }
    }
    context->save_for_backward(take_tensors(call.stack));
    context->saved_data["call"] = c10::ivalue::Tuple::create(
        {c10::toString(call.op.operator_name()), c10::ivalue::Tuple::create(std::move(call.stack)),
         static_cast<int64_t>(call.grad_position), given});
    return take_results(context, DifferentiableResults::of(op->handle.schema()), *stack);
  }

  // Autograd cannot be given an undefined result, so that becomes None and stays on the stack.
  static variable_list take_results(AutogradContext* context,
                                    const std::vector<size_t>& differentiable, c10::Stack& stack) {
    variable_list constants;
    std::vector<int64_t> outputs(differentiable.size(), -1);  // The number of each for autograd.
    int64_t taken = 0;
    for (size_t i = 0; i < stack.size(); ++i) {
      if (!is_tensor(stack[i])) {
        stack[i] = stack[i].isTensor() ? c10::IValue() : stack[i];
        continue;
      }
      if (const auto found = std::ranges::find(differentiable, i); found != differentiable.end()) {
        outputs[found - differentiable.begin()] = taken;
      } else {
        constants.push_back(stack[i].toTensor());
      }
      ++taken;
    }
    context->saved_data["outputs"] = outputs;
    context->mark_non_differentiable(constants);
    return take_tensors(stack);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto& call = context->saved_data["call"].toTupleRef().elements();
    c10::Stack stack = call[1].toTupleRef().elements().vec();
    put_tensors(context->get_saved_variables(), stack);
    int64_t position = call[2].toInt();
    for (const int64_t output : context->saved_data["outputs"].toIntVector()) {
      stack[position++] = output < 0 ? c10::IValue() : grads[output];
    }
    op::find_op(call[0].toStringRef()).callBoxed(stack);
    const variable_list all = stack[0].isTensor() ? take_tensors(stack) : stack[0].toTensorVector();
    variable_list wanted;
    for (const int64_t result : call[3].toIntVector()) {
      const bool exists = result >= 0 && result < std::ssize(all);
      wanted.push_back(exists && context->needs_input_grad(wanted.size()) ? all[result] : Tensor());
    }
    wanted.resize(wanted.size() + 2);  // `op` and `stack` have none.
    return wanted;
  }

  // Leaves an undefined tensor in the place of each.
  static variable_list take_tensors(c10::Stack& stack) {
    variable_list tensors;
    for (c10::IValue& value : stack) {
      if (value.isTensor()) {
        tensors.push_back(std::exchange(value, Tensor()).toTensor());
      }
    }
    return tensors;
  }

  static void put_tensors(const variable_list& tensors, c10::Stack& stack) {
    auto next = tensors.begin();
    for (c10::IValue& value : stack) {
      value = value.isTensor() ? *next++ : value;
    }
  }
};

// torch.func and forward mode cannot see into a backward op, but can follow the kernel's steps.
bool needs_steps(const Tensor& tensor) {
  return tensor.is_privateuseone() &&
         (tensor.key_set().has_any(at::kFunctorchWrappedTensors) || tensor._fw_grad(0).defined());
}

struct AutogradEntry final : launch::Entry {
  using Entry::Entry;

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, c10::Stack* stack) {
    const op::Spec& op = spec();
    const op::Values arguments = torch::jit::last(*stack, op.arguments.size());
    if (op::any_tensor(arguments, needs_steps)) {
      const launch::Launch admitted(op, arguments);
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      return launch::call_plainly(op, op.kernel, *stack);
    }
    if (!at::GradMode::is_enabled() ||
        !op::any_tensor(arguments, std::mem_fn(&Tensor::requires_grad))) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      return handle.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    variable_list tensors;
    op::any_tensor(arguments,
                   [&](const Tensor& tensor) { return tensors.push_back(tensor), false; });
    c10::Stack own = torch::jit::pop(*stack, op.arguments.size());
    NpuOp::put_tensors(NpuOp::apply(at::TensorList(tensors), &op, &own), own);
    std::ranges::move(own, std::back_inserter(*stack));
  }
};

}  // namespace

void define_gradient(const c10::OperatorHandle& op, const op::Kernel& kernel) {
  if (op::record_of(op.schema()).has(Fact::kNoGradient)) {
    return launch::refuse_gradient(op);
  }
  define_derived(op, kernel);
  launch::register_kernel(
      op, DispatchKey::Autograd,
      c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<AutogradEntry>(op, kernel)));
}

}  // namespace npu_sim::npu
