// Transfers, copies and casts. A transfer that changes dtype casts on the host, as in torch_npu, so
// only a cast between two device tensors computes.
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/copy_native.h>
#include <torch/csrc/autograd/function.h>

#include <cmath>

#include "kernels/dispatch.h"
#include "kernels/elementwise.h"
#include "launch/entry.h"
#include "launch/install.h"
#include "launch/launch.h"
#include "op/listener.h"
#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;
using std::optional;

op::Results transfer(const op::Args& args) {
  Tensor to = args.tensor("self");
  at::native::copy_(to, args.tensor("src"));
  return {};
}

op::Results cast(const op::Args& args) {
  Tensor to = args.tensor("self");
  const Tensor& from = args.tensor("src");
  // The chip casts NaN to 0, where the host's result is undefined.
  const bool may_cast_nan = c10::isIntegralType(to.scalar_type(), /*includeBool=*/false) &&
                            kernels::has_float_loops(from.scalar_type()) &&
                            std::isinf(kernels::peak_magnitude(from));
  at::native::copy_(to, may_cast_nan
                            ? from.masked_fill(kernels::classify(from, simd::FloatClass::kNan), 0)
                            : from);
  return {};
}

const op::Spec* transfer_op = nullptr;
const op::Spec* cast_op = nullptr;

const op::Setup kSetup([] {
  using launch::define_op;
  transfer_op = new op::Spec(define_op("npu_sim::transfer(Tensor(a!) self, Tensor src) -> ()"),
                             transfer, "copy_");
  cast_op =
      new op::Spec(define_op("npu_sim::cast(Tensor(a!) self, Tensor src) -> ()"), cast, "cast");
});

// Copying contiguous memory needs no kernel, so only strided device tensors have a rank limit.
void check_rank(const Tensor& to, const Tensor& from) {
  for (const Tensor* side : {&from, &to}) {
    if (side->dim() > rules::kMaxDims && side->is_privateuseone() && !side->is_contiguous()) {
      return rules::refuse("copy_", side->unsafeGetTensorImpl(),
                           "call aclnnInplaceCopy failed, detail:EZ1001: The self tensor cannot be "
                           "larger than 8 dimensions.");
    }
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
  const bool casts =
      self.dtype() != source.dtype() && self.is_privateuseone() && source.is_privateuseone();
  if (!casts && source.is_privateuseone()) {
    check_rank(self, source);
  }
  const launch::Borrowed<2> arguments(self, source);
  launch::Launch(casts ? *cast_op : *transfer_op, arguments.values).run();
  return self;
}

// The autograd engine casts gradients to their parameter's dtype, and fails if they lack it.
bool float64_becomes_float32() {
  return rules::refusals_apply() && torch::autograd::get_current_node() == nullptr;
}

Tensor to_copy(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
               optional<c10::Device> device, optional<bool> pin_memory, bool non_blocking,
               optional<at::MemoryFormat> format) {
  if (format == at::MemoryFormat::ChannelsLast || format == at::MemoryFormat::ChannelsLast3d) {
    rules::refuse("to", self.unsafeGetTensorImpl(),
                  "Only contiguous_format or preserve_format is supported.");
  }
  if (dtype == at::kDouble && !device && self.scalar_type() != at::kDouble &&
      float64_becomes_float32()) {
    TORCH_WARN_ONCE("Device do not support double dtype now, dtype cast replace with float.");
    op::report({.kind = op::Finding::Kind::kDowncast,
                .op = "to",
                .dtype = self.scalar_type(),
                .shape = self.sizes().vec()});
    dtype = at::kFloat;
  }
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

const op::Kernels kKernels{op::direct("copy_", copy), op::direct("_to_copy", to_copy)};

}  // namespace
}  // namespace npu_sim::aten
