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

// A composite op is one kernel on the chip, so it is launched whole: its steps must not be refused
// or saturated one by one. These composites instead need to see the device tensors themselves.
bool must_decompose(const AtenOp& op) {
  const c10::FunctionSchema& schema = op.handle.schema();
  const bool makes_views = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
  const bool returns_no_tensor = std::ranges::none_of(
      schema.returns(),
      [](const c10::Argument& result) { return result.type()->str().starts_with("Tensor"); });
  const bool chooses_device =
      schema.argumentIndexWithName("device") && op::base_name(schema) != "kaiser_window";
  const bool draws_from_default_generator = op.handle.hasTag(at::Tag::nondeterministic_seeded) &&
                                            !schema.argumentIndexWithName("generator");
  return makes_views || returns_no_tensor || chooses_device || draws_from_default_generator ||
         op.handle.hasTag(at::Tag::inplace_view) || op.handle.hasTag(at::Tag::view_copy) ||
         op.handle.hasTag(at::Tag::generated) || op.record.has(Fact::kSteps);
}

bool runs_on_cpu(const AtenOp& op) {
  const auto has = [&](DispatchKey key) { return op.handle.hasKernelForDispatchKey(key); };
  return has(DispatchKey::CPU) || ((has(DispatchKey::CompositeExplicitAutograd) ||
                                    has(DispatchKey::CompositeExplicitAutogradNonFunctional)) &&
                                   !must_decompose(op));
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

// Null if PyTorch is to decompose the op.
op::Kernel kernel_for(const AtenOp& op, const op::Declaration* own) {
  const c10::FunctionSchema& schema = op.handle.schema();
  if (own != nullptr) {
    return delivering(schema, own->kernel);
  }
  if (!runs_on_cpu(op)) {
    return nullptr;
  }
  if (!op.record.has(Fact::kWidens)) {
    return run_on_cpu;
  }
  return delivering(
      schema, [dtypes = op::parse_dtypes(op.record.words(Fact::kWidens)[0])](const op::Args& args) {
        return rules::can_widen(args, dtypes) ? rules::run_widened(args) : args.run_on_cpu();
      });
}

void install_op(const AtenOp& op, const op::Declaration* own) {
  if (op.record.has(Fact::kWhole) && !op.handle.schema().is_mutable()) {
    register_kernel(op.handle, DispatchKey::AutogradPrivateUse1, make_whole_entry(op.handle));
    register_kernel(op.handle, DispatchKey::PrivateUse1, make_whole_entry(op.handle));
  } else if (!op.handle.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) {
    if (op::Kernel kernel = kernel_for(op, own)) {
      register_kernel(op.handle, DispatchKey::PrivateUse1,
                      make_entry(op.handle, std::move(kernel)));
    }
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
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, "The npu simulator supports only dense (strided) tensors, but '", op.operator_name(),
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
    // Its composite would get past the fallback.
    register_kernel(op::find_op("_to_copy"), key, refuse);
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
    if (each.typed) {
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
