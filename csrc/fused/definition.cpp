#include "fused/definition.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "bridge/entry.h"
#include "bridge/registration.h"
#include "policy/refusal.h"

namespace npu_sim::fused {
namespace {

using c10::DispatchKey;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

bool is_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

std::string backward_name(const c10::FunctionSchema& schema) { return schema.name() + "_backward"; }

// Saves an op's arguments and hands them, with the gradient, to its backward op.
struct FusedOp : torch::autograd::Function<FusedOp> {
  static variable_list forward(AutogradContext* context, at::TensorList tensors,
                               const c10::OperatorHandle* op, c10::Stack* stack) {
    c10::Stack saved = *stack;
    {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      op->callBoxed(stack);
    }
    // A result named like an argument, such as the dropout seed, is the value that was used.
    variable_list results;
    for (size_t i = 0; i < stack->size(); ++i) {
      if (const auto position =
              op->schema().argumentIndexWithName(op->schema().returns()[i].name())) {
        saved[*position] = (*stack)[i];
      } else if ((*stack)[i].isTensor()) {
        results.push_back(std::move((*stack)[i]).toTensor());
        (*stack)[i] = Tensor();
      }
    }
    for (c10::IValue& argument : saved) {
      argument = is_tensor(argument) ? Tensor() : (argument.isTensor() ? c10::IValue() : argument);
    }
    context->save_for_backward(tensors.vec());
    context->saved_data["arguments"] = c10::ivalue::Tuple::create(std::move(saved));
    context->saved_data["op"] = backward_name(op->schema());
    context->mark_non_differentiable({results.begin() + 1, results.end()});
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list tensors = context->get_saved_variables();
    c10::Stack stack{grads[0]};
    auto next_tensor = tensors.begin();
    for (const c10::IValue& argument : context->saved_data["arguments"].toTupleRef().elements()) {
      stack.push_back(argument.isTensor() ? *next_tensor++ : argument);
    }
    bridge::find_op(context->saved_data["op"].toStringRef()).callBoxed(stack);
    variable_list input_grads = stack[0].toTensorVector();
    input_grads.resize(tensors.size() + 2);  // `op` and `stack` have none.
    return input_grads;
  }
};

void call_with_autograd(const c10::OperatorHandle& op, c10::Stack* caller_stack) {
  c10::Stack stack = torch::jit::pop(*caller_stack, op.schema().arguments().size());
  variable_list tensors;
  for (const c10::IValue& argument : stack) {
    if (is_tensor(argument)) {
      tensors.push_back(argument.toTensor());
    }
  }
  if (!at::GradMode::is_enabled() || std::ranges::none_of(tensors, &Tensor::requires_grad)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.callBoxed(stack);
    std::ranges::move(stack, std::back_inserter(*caller_stack));
    return;
  }
  const variable_list results = FusedOp::apply(at::TensorList(tensors), &op, &stack);
  auto next_result = results.begin();
  for (const c10::IValue& result : stack) {
    caller_stack->push_back(result.isTensor() ? *next_result++ : result);
  }
}

c10::IValue with_concrete_sizes(const c10::IValue& value) {
  if (value.isTensorList()) {
    std::vector<Tensor> tensors;
    for (const c10::IValue& item : value.toListRef()) {
      tensors.push_back(with_concrete_sizes(item).toTensor());
    }
    return tensors;
  }
  if (!is_tensor(value)) {
    return value;
  }
  const auto concrete = [](c10::SymIntArrayRef symbols) {
    return C10_AS_INTARRAYREF_SLOW_ALLOC(symbols);
  };
  const Tensor& tensor = value.toTensor();
  return Tensor(at::detail::empty_strided_meta(
      concrete(tensor.sym_sizes()), concrete(tensor.sym_strides()), tensor.scalar_type()));
}

// The host function works out shapes on meta tensors as it stands. Under torch.compile that fixes
// them, so a new shape compiles anew.
struct MetaKernel final : c10::OperatorKernel {
  explicit MetaKernel(bridge::HostKernel host_kernel) : kernel(host_kernel) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  c10::Stack* caller_stack) const {
    c10::Stack stack = torch::jit::pop(*caller_stack, op.schema().arguments().size());
    std::ranges::transform(stack, stack.begin(), with_concrete_sizes);
    kernel(op, stack);
    std::ranges::move(stack, std::back_inserter(*caller_stack));
  }

  bridge::HostKernel kernel;
};

void define_op(c10::FunctionSchema schema, bridge::HostKernel kernel, torch::CppFunction autograd) {
  static auto* const library =
      new torch::Library(torch::Library::FRAGMENT, "npu", std::nullopt, __FILE__, __LINE__);
  const std::string name = c10::toString(schema.operator_name());
  library->def(std::move(schema));
  library->impl(name.c_str(), torch::dispatch(DispatchKey::Autograd, std::move(autograd)));
  const c10::OperatorHandle op = bridge::find_op(name);
  bridge::register_kernel(op, DispatchKey::PrivateUse1, bridge::make_entry(op, kernel));
  bridge::register_kernel(
      op, DispatchKey::Meta,
      c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<MetaKernel>(kernel)));
}

}  // namespace

void define_with_kernels(const char* schema_text, bridge::HostKernel forward,
                         bridge::HostKernel backward) {
  const c10::FunctionSchema schema = torch::schema((std::string("npu::") + schema_text).c_str());
  if (backward == nullptr) {
    define_op(schema, forward, torch::autograd::autogradNotImplementedFallback());
    return;
  }
  define_op(schema, forward, torch::CppFunction::makeFromBoxedFunction<call_with_autograd>());
  std::vector<c10::Argument> arguments = schema.arguments();
  arguments.emplace(arguments.begin(), "grad");
  define_op(schema.cloneWithName(backward_name(schema), "")
                .cloneWithArguments(std::move(arguments))
                .cloneWithReturns({c10::Argument("", c10::ListType::ofTensors())}),
            backward, torch::autograd::autogradNotImplementedFallback());
}

const c10::IValue& Arguments::operator[](std::string_view name) const {
  const auto position = op_.schema().argumentIndexWithName(name);
  TORCH_INTERNAL_ASSERT(position.has_value(), "No argument is named ", name);
  return stack_[position.value_or(0)];
}

std::string Arguments::name() const { return op_.schema().name().substr(std::strlen("npu::")); }

Tensor Arguments::floats(std::string_view name) const {
  Tensor found = tensor(name);
  require(found.defined(), name, " must be a tensor, not None");
  const at::ScalarType dtype = found.scalar_type();
  require(dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat, name,
          " must be float16, bfloat16 or float32, but got ", dtype);
  return found;
}

void Arguments::limit(bool holds, const char* message) const {
  if (!holds && policy::refusals_apply()) {
    policy::refuse(op_.schema().name(), nullptr, name() + ": " + message);
  }
}

void Arguments::require_unset(std::initializer_list<std::string_view> options) const {
  for (const std::string_view option : options) {
    const c10::IValue& value = (*this)[option];
    require_simulated(value.isNone() || (value.isList() && value.toListRef().empty()) ||
                          (value.isTensor() && !is_tensor(value)),
                      "the option " + std::string(option));
  }
}

void Arguments::require_simulated(bool holds, const std::string& what) const {
  TORCH_CHECK_NOT_IMPLEMENTED(holds, name(), ": ", what, " is not simulated.");
}

}  // namespace npu_sim::fused
