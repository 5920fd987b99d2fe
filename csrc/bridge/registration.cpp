#include "bridge/registration.h"

#include <torch/library.h>

#include "bridge/call.h"
#include "bridge/entry.h"

namespace npu_sim::bridge {
namespace {

using c10::DispatchKey;

// A composite op is one kernel on the chip, so it is bridged whole: its steps must not be refused
// or saturated one by one. These composites instead need to see the device tensors themselves.
bool must_decompose(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view name = std::string_view(schema.name()).substr(6);
  const bool makes_views = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
  const bool returns_no_tensor = std::ranges::none_of(
      schema.returns(),
      [](const c10::Argument& result) { return result.type()->str().starts_with("Tensor"); });
  const bool chooses_device = schema.argumentIndexWithName("device") && name != "kaiser_window";
  const bool draws_from_default_generator =
      op.hasTag(at::Tag::nondeterministic_seeded) && !schema.argumentIndexWithName("generator");
  if (makes_views || returns_no_tensor || chooses_device || draws_from_default_generator ||
      op.hasTag(at::Tag::inplace_view) || op.hasTag(at::Tag::view_copy) ||
      op.hasTag(at::Tag::generated)) {
    return true;
  }
  // clang-format off
  constexpr std::array kPrefixes{
      // Storage and metadata
      "_unsafe_view", "unsafe_split", "_reshape_copy", "clone", "copy", "_lazy_clone", "_pin_memory",
      "resize", "_resize", "set", "lift", "_new_zeros_with_same_feature_meta", "_test_",
      // Lists that may span cards, and lengths that stay on the CPU
      "_foreach_", "_pack_padded_sequence",
      // Other layouts and backends
      "_sparse", "sparse_", "_nested_", "convolution_overrideable",
      "convolution_backward_overrideable", "_scaled_dot_product_fused_attention_overrideable",
  };
  // clang-format on
  return std::ranges::any_of(kPrefixes, [&](const char* start) { return name.starts_with(start); });
}

bool is_bridged(const c10::OperatorHandle& op) {
  if (op.hasKernelForDispatchKey(DispatchKey::CPU)) {
    return true;
  }
  return (op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
          op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional)) &&
         !must_decompose(op);
}

// Other libraries' ops come and go, so their plans are not kept.
void call_custom_op(const c10::OperatorHandle& op, c10::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(DispatchKey::CPU), "Could not run '",
                              op.operator_name(),
                              "' on the simulated npu: it has neither an npu nor a CPU kernel.");
  call_boxed(Plan(op, run_cpu_kernel), *stack);
}

void refuse_layout(const c10::OperatorHandle& op, c10::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, "The npu simulator supports only dense (strided) tensors, but '", op.operator_name(),
      "' uses a sparse, quantized or nested one. Run it on the CPU.");
}

void run_nested_cpu_kernel(const c10::OperatorHandle& op, c10::Stack& stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::NestedTensorCPU), &stack);
}

void keep_registered(c10::RegistrationHandleRAII handle) {
  static auto* const handles = new std::vector<c10::RegistrationHandleRAII>;
  handles->push_back(std::move(handle));
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<call_custom_op>());
}

}  // namespace

c10::OperatorHandle find_op(const std::string& name) {
  const std::string qualified = name.find("::") == std::string::npos ? "aten::" + name : name;
  const size_t dot = std::min(qualified.find('.'), qualified.size());
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      qualified.substr(0, dot).c_str(),
      qualified.substr(std::min(dot + 1, qualified.size())).c_str());
}

void register_kernel(const c10::OperatorHandle& op, DispatchKey key, c10::KernelFunction kernel) {
  keep_registered(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key, std::move(kernel), std::nullopt, nullptr, "torch_npu_sim"));
}

void register_host_kernel(std::initializer_list<const char*> names, HostKernel kernel) {
  for (const char* name : names) {
    const c10::OperatorHandle op = find_op(name);
    register_kernel(op, DispatchKey::PrivateUse1, make_entry(op, kernel));
  }
}

void register_remaining_ops() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && !op->hasKernelForDispatchKey(DispatchKey::PrivateUse1) && is_bridged(*op)) {
      register_kernel(*op, DispatchKey::PrivateUse1, make_entry(*op, run_cpu_kernel));
    }
  }
  // nn.TransformerEncoder packs padded batches into nested tensors by itself, in inference.
  for (const char* name : {"_transformer_encoder_layer_fwd", "to_padded_tensor"}) {
    const c10::OperatorHandle op = find_op(name);
    register_kernel(op, DispatchKey::NestedTensorPrivateUse1,
                    make_entry(op, run_nested_cpu_kernel));
  }
  for (const DispatchKey key :
       {DispatchKey::SparsePrivateUse1, DispatchKey::SparseCsrPrivateUse1,
        DispatchKey::QuantizedPrivateUse1, DispatchKey::NestedTensorPrivateUse1}) {
    const auto refuse = c10::KernelFunction::makeFromBoxedFunction<refuse_layout>();
    keep_registered(dispatcher.registerFallback(key, refuse, "torch_npu_sim"));
    // Its composite would get past the fallback.
    register_kernel(find_op("_to_copy"), key, refuse);
  }
}

}  // namespace npu_sim::bridge
