// Defines each of torch_npu's ops that has a kernel, with the vendor's schema.
#include "launch/entry.h"
#include "launch/install.h"
#include "npu/gradient.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using c10::DispatchKey;
using launch::register_kernel;

op::Kernel completed(op::Declaration::Function kernel, bool has_steps) {
  return [=](const op::Args& args) {
    op::Results results = kernel(args);
    args.require_unseen_unset();
    if (has_steps) {
      return results;
    }
    for (c10::IValue& result : results) {
      result =
          op::map_tensors(result, [](const at::Tensor& tensor) { return tensor.contiguous(); });
    }
    return results;
  };
}

// torch.compile cannot trace an op that returns the tensor that it writes. It gets the functional
// form, whose name lacks the underscore, and a copy.
void functionalize(const c10::OperatorHandle& op, c10::Stack* stack) {
  const std::string& name = op.schema().name();
  const at::Tensor written = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  op::find_op(name.substr(0, name.size() - 1)).callBoxed(stack);
  stack->back() = written.copy_(stack->back().toTensor());
}

bool has_functional_form(const c10::FunctionSchema& schema) {
  return schema.name().ends_with('_') && schema.returns().size() == 1 &&
         schema.returns()[0].alias_info() != nullptr &&
         std::ranges::count(op::declarations(), op::base_name(schema), &op::Declaration::op) > 0;
}

void define(std::string_view schema, const op::Declaration& declaration) {
  const c10::OperatorHandle op = launch::define_op(schema);
  const bool has_steps = op::record_of(op.schema()).has(op::Fact::kSteps);
  const op::Kernel kernel = completed(declaration.kernel, has_steps);
  // With shapes of its own, an op stays whole in a compiled graph although it runs as steps.
  if (has_steps && declaration.shapes == nullptr) {
    return register_kernel(op, DispatchKey::CompositeImplicitAutograd,
                           launch::make_plain_entry(op, kernel));
  }
  register_kernel(op, DispatchKey::PrivateUse1,
                  (has_steps ? launch::make_plain_entry : launch::make_entry)(op, kernel));
  if (declaration.shapes != nullptr) {
    register_kernel(op, DispatchKey::Meta, launch::make_plain_entry(op, declaration.shapes));
  }
  if (has_functional_form(op.schema())) {
    register_kernel(op, DispatchKey::Functionalize,
                    c10::KernelFunction::makeFromBoxedFunction<&functionalize>());
  }
  define_gradient(op, kernel);
}

// `key` is a name, for all its overloads, or `name.overload`.
bool is_named(std::string_view schema, std::string_view key) {
  const std::string_view name = schema.substr(0, schema.find('('));
  return name == key || name.substr(0, name.find('.')) == key ||
         std::string(name) + ".default" == key;
}

const op::Setup kDefinitionSetup([] {
  const std::vector<std::string_view> schemas = chip::all_npu_schemas();
  for (const op::Declaration& declaration : op::declarations()) {
    if (declaration.op.find("::") == std::string_view::npos) {
      continue;
    }
    bool found = false;
    for (const std::string_view schema : schemas) {
      if (schema.starts_with(declaration.op.substr(0, declaration.op.find('.'))) &&
          is_named(schema, declaration.op)) {
        define(schema, declaration);
        found = true;
      }
    }
    TORCH_CHECK(found, "npu_schemas.txt has no op named ", declaration.op);
  }
});

}  // namespace
}  // namespace npu_sim::npu
