#include "rules/formats.h"

#include "rules/refusal.h"

namespace npu_sim::rules {
namespace {

using op::Fact;

// A composite's own ops are judged when it calls them.
bool takes_any_format(const op::Spec& op) {
  return op.record.has(Fact::kAnyFormat) || op.record.names(Fact::kCube, "matmul") ||
         op.handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

bool copies_to_a_card(const op::Spec& op, op::Values values) {
  return (op.name == "copy_" || op.name == "cast") && values[0].toTensor().is_privateuseone();
}

}  // namespace

bool detail::has_internal_format(op::Values values) {
  return op::any_tensor(values, [](const at::Tensor& tensor) {
    return tensor.has_storage() &&
           runtime::has_internal_format(*tensor.storage().unsafeGetStorageImpl());
  });
}

// An aclnn kernel takes plain formats, so such a call goes to the op's JIT kernel, if there is one.
void detail::check_formats(const op::Spec& op, op::Values values, const chip::Family& family) {
  if (copies_to_a_card(op, values)) {
    if (family.aclnn_only) {
      refuse(op.name, nullptr,
             "The copy_ operator with internal format tensors is not supported on Ascend950, only "
             "device-to-host copies are supported.");
    }
  } else if (op.record.has(Fact::kKernel) && !takes_any_format(op) &&
             (family.aclnn_only || op.record.has(Fact::kNoJit))) {
    refuse(op.name, nullptr,
           c10::str("The current operator ", op.name,
                    " do not support internal format. Cast the tensor back with "
                    "torch_npu.npu_format_cast(tensor, 2)."));
  }
}

}  // namespace npu_sim::rules
