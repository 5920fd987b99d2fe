// Transfers, copies and casts. A transfer that changes dtype casts on the host, as in torch_npu, so
// only a cast between two device tensors computes.
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/copy_native.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include <cmath>

#include "host/alias.h"
#include "host/scope.h"
#include "kernels/dispatch.h"
#include "kernels/elementwise.h"
#include "policy/refusal.h"
#include "policy/result_rule.h"

namespace npu_sim::ops {
namespace {

using at::Tensor;
using std::optional;

void check_refusal(const Tensor& to, const Tensor& from, const policy::OpTraits& cast) {
  if (to.dtype() != from.dtype() && to.is_privateuseone() && from.is_privateuseone()) {
    policy::Inspection inspection;
    inspection.add_device_tensor(from, /*selector=*/false);
    inspection.add_device_tensor(to, /*selector=*/false);
    inspection.enforce(cast, runtime::rules());
    return;
  }
  // Copying contiguous memory needs no kernel, so only strided device tensors have a rank limit.
  for (const Tensor* side : {&from, &to}) {
    if (side->dim() > policy::Inspection::kMaxDims && side->is_privateuseone() &&
        !side->is_contiguous() && from.is_privateuseone() && policy::refusals_apply()) {
      policy::refuse(
          "copy_", side->unsafeGetTensorImpl(),
          "call aclnnInplaceCopy failed, detail:EZ1001: The self tensor cannot be larger "
          "than 8 dimensions.");
      return;
    }
  }
}

void cast_on_device(Tensor& to, const Tensor& from, const policy::OpTraits& cast,
                    c10::DeviceIndex card) {
  const runtime::Rules& rules = runtime::rules();
  if (c10::isIntegralType(to.scalar_type(), /*includeBool=*/false) &&
      kernels::has_float_loops(from.scalar_type()) && std::isinf(kernels::peak_magnitude(from))) {
    // The chip casts NaN to 0, where the host's result is undefined.
    at::native::copy_(to, from.masked_fill(kernels::classify(from, simd::FloatClass::kNan), 0));
  } else if (policy::ResultRule::needed(rules)) {
    policy::ResultRule rule(cast, rules, card);
    rule.add_operand(from, from.is_alias_of(to));
    at::native::copy_(to, from);
    rule.apply(to);
  } else {
    at::native::copy_(to, from);
  }
}

Tensor& copy(Tensor& self, const Tensor& source, bool /*non_blocking*/) {
  if (self.is_same(source)) {
    return self;
  }
  TORCH_CHECK(!self._is_zerotensor(),
              "ZeroTensors are immutable. Please materialize the tensor using `.clone()`, if you "
              "want a mutable zero tensor.");
  if (source._is_zerotensor()) {
    return self.zero_();
  }
  static const policy::OpTraits cast("cast", /*is_pointwise=*/true);
  check_refusal(self, source, cast);
  if (policy::Observer* observer = policy::active_observer.load(std::memory_order_relaxed)) {
    observer->on_op();
  }

  const bool to_card = self.is_privateuseone();
  const bool from_card = source.is_privateuseone();
  const c10::DeviceIndex card = (to_card ? self : source).device().index();
  const host::Scope scope(card);
  const host::AliasLease aliases;
  Tensor to = to_card ? aliases->borrow(self, /*written=*/true) : self;
  const Tensor from = from_card ? aliases->borrow(source, /*written=*/false) : source;
  if (to_card && from_card && to.dtype() != from.dtype()) {
    cast_on_device(to, from, cast, card);
  } else {
    at::native::copy_(to, from);
  }
  return self;
}

// The autograd engine casts gradients to their parameter's dtype, and fails if they lack it.
bool float64_becomes_float32() {
  return policy::refusals_apply() && torch::autograd::get_current_node() == nullptr;
}

Tensor to_copy(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
               optional<c10::Device> device, optional<bool> pin_memory, bool non_blocking,
               optional<at::MemoryFormat> format) {
  if ((format == at::MemoryFormat::ChannelsLast || format == at::MemoryFormat::ChannelsLast3d) &&
      policy::refusals_apply()) {
    policy::refuse("to", self.unsafeGetTensorImpl(),
                   "Only contiguous_format or preserve_format is supported.");
  }
  if (dtype == at::kDouble && !device && self.scalar_type() != at::kDouble &&
      float64_becomes_float32()) {
    TORCH_WARN_ONCE("Device do not support double dtype now, dtype cast replace with float.");
    policy::report({.kind = policy::Event::Kind::kDowncast,
                    .op = "to",
                    .dtype = self.scalar_type(),
                    .shape = self.sizes().vec()});
    dtype = at::kFloat;
  }
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("copy_", copy);
  m.impl("_to_copy", to_copy);
}

}  // namespace
}  // namespace npu_sim::ops
