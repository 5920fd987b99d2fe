#include "bridge/plan.h"

#include <ATen/ops/zeros.h>

#include <atomic>

namespace npu_sim::bridge {
namespace {

using Kind = Plan::Kind;
using Arguments = c10::ArrayRef<c10::IValue>;

std::atomic<int64_t> cpu_kernel_count = 0;

Kind kind_of(c10::TypePtr type) {
  if (const auto optional = type->cast<c10::OptionalType>()) {
    type = optional->getElementType();
  }
  switch (type->kind()) {
    case c10::TypeKind::TensorType:
      return Kind::kTensor;
    case c10::TypeKind::ListType:
      return kind_of(type->containedType(0)) == Kind::kTensor ? Kind::kTensors : Kind::kOther;
    case c10::TypeKind::NumberType:
    case c10::TypeKind::FloatType:
      return Kind::kNumber;
    case c10::TypeKind::ScalarTypeType:
      return Kind::kDtype;
    case c10::TypeKind::DeviceObjType:
      return Kind::kDevice;
    case c10::TypeKind::GeneratorType:
      return Kind::kGenerator;
    default:
      return Kind::kOther;
  }
}

at::Tensor nothing_written(Arguments arguments) {
  return at::zeros(arguments[0].toTensor().sizes(), at::kBool);
}

WrittenMask written_mask_of(const c10::FunctionSchema& schema, std::string_view base) {
  if (!schema.name().ends_with('_')) {
    return nullptr;
  }
  if (base == "index_add" || base == "index_reduce") {
    return [](Arguments a) {
      return nothing_written(a).index_fill_(a[1].toInt(), a[2].toTensor().to(at::kLong), true);
    };
  }
  if (base == "scatter" || base == "scatter_add" || base == "scatter_reduce") {
    return [](Arguments a) {
      return nothing_written(a).scatter_(a[1].toInt(), a[2].toTensor(), true);
    };
  }
  if (base == "index_put" || base == "_index_put_impl") {
    return [](Arguments a) {
      return nothing_written(a).index_put_(a[1].toOptionalTensorList(),
                                           at::zeros({}, at::kBool).logical_not_());
    };
  }
  if (base == "put") {
    return [](Arguments a) {
      const at::Tensor& index = a[1].toTensor();
      return nothing_written(a).put_(index, at::zeros(index.sizes(), at::kBool).logical_not_());
    };
  }
  if (base == "embedding_renorm") {
    return [](Arguments a) {
      return nothing_written(a).index_fill_(0, a[1].toTensor().flatten().to(at::kLong), true);
    };
  }
  return nullptr;
}

}  // namespace

void run_cpu_kernel(const c10::OperatorHandle& op, c10::Stack& stack) {
  cpu_kernel_count.fetch_add(1, std::memory_order_relaxed);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

int64_t cpu_kernel_calls() { return cpu_kernel_count; }

Plan::Plan(const c10::OperatorHandle& handle, HostKernel host_kernel)
    : op(handle),
      kernel(host_kernel),
      traits(c10::toString(handle.operator_name()), handle.hasTag(at::Tag::pointwise)),
      returns(handle.schema().returns().size()),
      read_only(!handle.schema().is_mutable()),
      written_mask(written_mask_of(handle.schema(), traits.base)) {
  const c10::FunctionSchema& schema = handle.schema();
  const bool batch_norm = traits.base == "native_batch_norm" ||
                          traits.base == "batch_norm_update_stats" ||
                          traits.base == "batch_norm_gather_stats_with_counts";
  const bool random_fill =
      handle.hasTag(at::Tag::nondeterministic_seeded) && traits.base != "rrelu_with_noise";
  for (const c10::Argument& argument : schema.arguments()) {
    const std::string& name = argument.name();
    const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    const Kind kind = kind_of(argument.real_type());
    arguments.push_back({
        .kind = kind,
        .written = written,
        .read = !(written && (argument.kwarg_only() || random_fill)),
        .selector =
            policy::is_selector(name) || (name == "target" && traits.base.starts_with("nll_loss")),
        .may_be_on_cpu = (kind == Kind::kTensors && name == "indices") ||
                         (traits.base.starts_with("_ctc_loss") && name.ends_with("_lengths")),
        .running_statistic = batch_norm && name.starts_with("running_"),
    });
  }
  if (schema.name().starts_with("aten::")) {
    accumulate = schema.argumentIndexWithName("accumulate");
    training = schema.argumentIndexWithName("training");
    found_inf = traits.base.starts_with("_fused_") ? schema.argumentIndexWithName("found_inf")
                                                   : std::nullopt;
    beta = traits.base.find("add") != std::string::npos ? schema.argumentIndexWithName("beta")
                                                        : std::nullopt;
  }
}

}  // namespace npu_sim::bridge
