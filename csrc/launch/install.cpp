#include "launch/install.h"

#include <ATen/native/Resize.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <map>
#include <set>

#include "compat/ops.h"
#include "launch/entry.h"
#include "launch/launch.h"
#include "op/registry.h"
#include "rules/precision.h"
#include "rules/steps.h"

namespace npu_sim::launch {
namespace {

using c10::DispatchKey;
using op::Fact;

constexpr const char* kOwner = "torch_npu_sim";

void keep(c10::RegistrationHandleRAII handle) {
  static auto* const handles = new std::vector<c10::RegistrationHandleRAII>;
  handles->push_back(std::move(handle));
}

void register_typed(const std::string& name, DispatchKey key, torch::CppFunction kernel) {
  const size_t colons = name.find("::");
  auto* library = new torch::Library(torch::Library::IMPL,
                                     colons == std::string::npos ? "aten" : name.substr(0, colons),
                                     key, kOwner, 0);
  static auto* const kept = new std::vector<torch::Library*>;
  kept->push_back(&library->impl(name.c_str(), std::move(kernel)));
}

op::Results run_on_cpu(const op::Args& args) { return args.run_on_cpu(); }

template <DispatchKey kKey>
op::Results decompose(const op::Args& args) {
  args.op.handle.callBoxedForDispatchKey(kKey, args.values);
  return {args.values.begin(), args.values.end()};
}

op::Results refuse_or_decompose(const op::Args& args) {
  std::optional<rules::Steps> reported_already;
  if (rules::Inspection(args.op, args.values).enforce(args.op, args.values, runtime::rules())) {
    reported_already.emplace();
  }
  return decompose<DispatchKey::CompositeExplicitAutograd>(args);
}

// A composite that the chip has a kernel for is launched whole: its steps must not be refused or
// saturated one by one. Factories must allocate on the card, and so decompose even then.
bool runs_on_cpu(const AtenOp& op) {
  const auto has = [&](DispatchKey key) { return op.handle.hasKernelForDispatchKey(key); };
  return has(DispatchKey::CPU) || ((has(DispatchKey::CompositeExplicitAutograd) ||
                                    has(DispatchKey::CompositeExplicitAutogradNonFunctional)) &&
                                   op.record.has(Fact::kKernel) && !op.record.has(Fact::kSteps) &&
                                   !op.handle.hasTag(at::Tag::generated) &&
                                   (!op.handle.schema().argumentIndexWithName("device") ||
                                    op::base_name(op.handle.schema()) == "kaiser_window"));
}

// Lets a kernel that returns fresh results serve an in-place or out= form.
op::Kernel delivering(const c10::FunctionSchema& schema, op::Kernel kernel) {
  if (!schema.is_mutable()) {
    return kernel;
  }
  return [kernel = std::move(kernel)](const op::Args& args) {
    c10::SmallVector<at::Tensor, 2> destinations;
    for (size_t i = 0; i < args.op.returned.size(); ++i) {
      destinations.push_back(args.destination(i));
    }
    op::Results results = kernel(args);
    for (size_t i = 0; i < results.size(); ++i) {
      if (destinations[i].defined() && !destinations[i].is_same(results[i].toTensor())) {
        at::native::resize_output(destinations[i], results[i].toTensor().sizes());
        results[i] = destinations[i].copy_(results[i].toTensor());
      }
    }
    return results;
  };
}

using Declared = std::multimap<std::string_view, const op::Declaration*>;

const op::Declaration* declaration_for(const AtenOp& op, const Declared& declared) {
  const c10::FunctionSchema& schema = op.handle.schema();
  for (auto [each, end] = declared.equal_range(op::base_name(schema)); each != end; ++each) {
    if (!op.handle.hasTag(at::Tag::generated) && op::is_form_of(schema, each->second->op)) {
      return each->second;
    }
  }
  return nullptr;
}

void install_op(const AtenOp& op, const op::Declaration* own) {
  const auto has = [&](DispatchKey key) { return op.handle.hasKernelForDispatchKey(key); };
  const auto complete = [&](op::Kernel kernel) {
    const bool converts = op.record.has(Fact::kWidens) || op.record.has(Fact::kPromotes);
    kernel = rules::with_conversions(op.record, std::move(kernel));
    return own != nullptr || converts ? delivering(op.handle.schema(), std::move(kernel)) : kernel;
  };
  const bool above_autograd = has(DispatchKey::CompositeImplicitAutograd) && !has(DispatchKey::CPU);
  if (has(DispatchKey::PrivateUse1)) {
    return;
  }
  if (op.record.has(Fact::kWhole) && above_autograd) {
    const op::Kernel kernel = complete(decompose<DispatchKey::CompositeImplicitAutograd>);
    register_kernel(op.handle, DispatchKey::AutogradPrivateUse1,
                    make_whole_entry(op.handle, kernel));
    register_kernel(op.handle, DispatchKey::PrivateUse1, make_whole_entry(op.handle, kernel));
  } else if (own != nullptr || runs_on_cpu(op)) {
    register_kernel(op.handle, DispatchKey::PrivateUse1,
                    make_entry(op.handle, complete(own != nullptr ? own->kernel : run_on_cpu)));
    if (above_autograd) {
      // It has no autograd kernel of its own, and our kernels for such ops give no floats.
      register_kernel(op.handle, DispatchKey::AutogradPrivateUse1,
                      c10::KernelFunction::makeFallthrough());
    }
  } else if (op.record.has(Fact::kTakes) && has(DispatchKey::CompositeExplicitAutograd) &&
             !op.handle.hasTag(at::Tag::generated)) {
    register_kernel(op.handle, DispatchKey::PrivateUse1,
                    make_plain_entry(op.handle, refuse_or_decompose));
  }
  if (op.record.has(Fact::kNested) && !op.handle.schema().is_mutable()) {
    register_kernel(op.handle, DispatchKey::NestedTensorPrivateUse1,
                    make_entry(op.handle, [](const op::Args& args) {
                      return args.run_on_cpu(DispatchKey::NestedTensorCPU);
                    }));
  }
}

// Other libraries' ops come and go, so their specs are not kept.
void call_custom_op(const c10::OperatorHandle& op, c10::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(DispatchKey::CPU), "Could not run '",
                              op.operator_name(),
                              "' on the simulated npu: it has neither an npu nor a CPU kernel.");
  run_boxed(op::Spec(op, run_on_cpu), *stack);
}

void refuse_layout(const c10::OperatorHandle& op, c10::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false,
                              "The npu simulator supports only dense (strided) tensors, and a few "
                              "ops on sparse COO ones, but '",
                              op.operator_name(),
                              "' uses a sparse, quantized or nested one. Run it on the CPU.");
}

void install_fallbacks() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  keep(dispatcher.registerFallback(DispatchKey::PrivateUse1,
                                   c10::KernelFunction::makeFromBoxedFunction<call_custom_op>(),
                                   kOwner));
  keep(dispatcher.registerFallback(DispatchKey::AutocastPrivateUse1,
                                   c10::KernelFunction::makeFallthrough(), kOwner));
  // Ops with no autograd kernel, such as collectives, need this. Torch 2.7 leaves it to the
  // backend.
  if (!dispatcher.hasBackendFallbackForDispatchKey(DispatchKey::AutogradPrivateUse1)) {
    static auto* const library =
        new torch::Library(torch::Library::IMPL, "_", DispatchKey::AutogradPrivateUse1, kOwner, 0);
    library->fallback(torch::autograd::basicAutogradNotImplementedFallback());
  }
  for (const DispatchKey key :
       {DispatchKey::SparsePrivateUse1, DispatchKey::SparseCsrPrivateUse1,
        DispatchKey::QuantizedPrivateUse1, DispatchKey::NestedTensorPrivateUse1}) {
    const auto refuse = c10::KernelFunction::makeFromBoxedFunction<refuse_layout>();
    keep(dispatcher.registerFallback(key, refuse, kOwner));
    if (key != DispatchKey::SparsePrivateUse1) {
      register_kernel(op::find_op("_to_copy"), key, refuse);  // Its composite would get past.
    }
  }
}

}  // namespace

c10::OperatorHandle define_op(c10::FunctionSchema schema) {
  const c10::OperatorName name = schema.operator_name();
  schema.setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
  keep(c10::Dispatcher::singleton().registerDef(std::move(schema), kOwner,
                                                {at::Tag::pt2_compliant_tag}));
  return *c10::Dispatcher::singleton().findSchema(name);
}

c10::OperatorHandle define_op(std::string_view schema) {
  return define_op(torch::schema(std::string(schema).c_str()));
}

void register_kernel(const c10::OperatorHandle& op, DispatchKey key, c10::KernelFunction kernel) {
  keep(c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(kernel),
                                                 std::nullopt, nullptr, kOwner));
}

void refuse_gradient(const c10::OperatorHandle& op) {
  register_typed(c10::toString(op.operator_name()), DispatchKey::Autograd,
                 torch::autograd::autogradNotImplementedFallback());
}

const std::vector<AtenOp>& all_aten_ops() {
  static const auto* const ops = [] {
    auto* all = new std::vector<AtenOp>;
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      if (const auto op =
              name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt) {
        all->push_back({*op, op::record_of(op->schema())});
      }
    }
    return all;
  }();
  return *ops;
}

void install() {
  Declared declared;
  for (const op::Declaration& each : op::declarations()) {
    if (each.typed && each.key == DispatchKey::CompositeImplicitAutograd) {
      register_typed(std::string(each.op), DispatchKey::AutogradPrivateUse1, each.typed());
      register_typed(std::string(each.op), DispatchKey::PrivateUse1, each.typed());
    } else if (each.typed) {
      register_typed(std::string(each.op), each.key, each.typed());
    } else if (each.op.find("::") == std::string_view::npos) {
      declared.emplace(each.op.substr(0, each.op.find('.')), &each);
    }
  }
  std::set<const op::Declaration*> used;
  for (const AtenOp& op : all_aten_ops()) {
    const op::Declaration* own = declaration_for(op, declared);
    used.insert(own);
    install_op(op, own);
  }
  for (const auto& [name, each] : declared) {
    TORCH_CHECK(used.contains(each) || compat::lacks_op(each->op),
                "A kernel is declared for the unknown op ", each->op);
  }
  install_fallbacks();
  for (const auto setup : op::Setup::all()) {
    setup();
  }
}

}  // namespace npu_sim::launch
