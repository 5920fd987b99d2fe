// Transfers, copies, casts and reads. A blocking transfer that changes dtype casts on the host, as
// in torch_npu, and so does not compute.
#include <ATen/TensorIterator.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/copy_native.h>
#include <torch/csrc/autograd/function.h>

#include <cmath>

#include "aten/storage/memory_format.h"
#include "kernels/dispatch.h"
#include "kernels/elementwise.h"
#include "launch/borrowed.h"
#include "launch/install.h"
#include "launch/launch.h"
#include "op/listener.h"
#include "op/registry.h"
#include "rules/refusal.h"
#include "runtime/options.h"
#include "runtime/streams/capture.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;
using std::optional;

Tensor& target_of(const op::Args& args) {
  return args.values[args.op.position_of("self")].toTensor();
}

op::Results transfer(const op::Args& args) {
  at::native::copy_(target_of(args), args.tensor("src"));
  return {};
}

// Aliasing two small blocks of memory would take longer than copying them.
bool are_small_blocks(const Tensor& to, const Tensor& from) {
  const auto is_block = [](const Tensor& tensor) {
    return (tensor.is_privateuseone() || (tensor.is_cpu() && tensor.has_storage())) &&
           !tensor.is_nested() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
  };
  return is_block(to) && is_block(from) && to.dtype() == from.dtype() &&
         to.sizes() == from.sizes() && to.numel() > 0 && to.numel() < at::internal::GRAIN_SIZE &&
         !to.is_alias_of(from);
}

op::Results copy_block(const op::Args& args) {
  const Tensor& from = args.tensor("src");
  std::memmove(args.tensor("self").mutable_data_ptr(), from.const_data_ptr(), from.nbytes());
  return {};
}

op::Results cast(const op::Args& args) {
  Tensor& to = target_of(args);
  const Tensor& from = args.tensor("src");
  const at::ScalarType dtype = to.scalar_type();
  const double peak = c10::isIntegralType(dtype, /*includeBool=*/false) &&
                              kernels::has_float_loops(from.scalar_type())
                          ? kernels::peak_magnitude(from)
                          : 0;
  // The chip casts NaN to 0 and saturates at int32 and int64, where the host's result is undefined.
  const double end = std::ldexp(1, 8 * static_cast<int>(to.itemsize()) - 1);
  if ((dtype == at::kInt || dtype == at::kLong) && peak >= end) {
    const int64_t largest = dtype == at::kInt ? INT32_MAX : INT64_MAX;
    const Tensor wide = op::widened(from);
    const Tensor too_large = wide.ge(end);
    at::native::copy_(to, wide.nan_to_num(0).clamp_min_(-end).masked_fill_(too_large, 0));
    to.masked_fill_(too_large, largest);
  } else if (std::isinf(peak)) {
    at::native::copy_(to, from.masked_fill(kernels::classify(from, simd::FloatClass::kNan), 0));
  } else {
    at::native::copy_(to, from);
  }
  return {};
}

const op::Spec* transfer_op = nullptr;
const op::Spec* block_op = nullptr;
const op::Spec* cast_op = nullptr;

const op::Setup kCopySetup([] {
  const auto define = [](const char* name, op::Declaration::Function kernel, const char* shown) {
    return new op::Spec(launch::define_op(c10::str(name, "(Tensor(a!) self, Tensor src) -> ()")),
                        kernel, shown);
  };
  transfer_op = define("npu_sim::transfer", transfer, "copy_");
  block_op = define("npu_sim::copy_block", copy_block, "copy_");
  cast_op = define("npu_sim::cast", cast, "cast");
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

bool casts_on_card(const Tensor& to, const Tensor& from, bool non_blocking) {
  constexpr runtime::DtypeSet kCastOnHost = runtime::kFloat8 | runtime::dtype_set(at::kComplexHalf);
  return non_blocking && to.dtype() != from.dtype() && (to.is_cpu() || from.is_cpu()) &&
         (runtime::dtype_set(to.scalar_type(), from.scalar_type()) & kCastOnHost) == 0 &&
         !runtime::uses_jit(*runtime::rules().chip.family);
}

// Only a non-blocking transfer of pinned memory leaves the host free.
void check_host_may_wait(const Tensor& to, const Tensor& from, bool non_blocking) {
  const Tensor& host = to.is_cpu() ? to : from;
  const Tensor& device = to.is_cpu() ? from : to;
  if (host.is_cpu() && device.is_privateuseone() && device.numel() != 0 &&
      !(non_blocking && host.is_pinned())) {
    runtime::capture::check_can_wait(runtime::Stream::current(device.device().index()),
                                     "A transfer that blocks, or whose host memory is not pinned,");
  }
}

Tensor& copy(Tensor& self, const Tensor& source, bool non_blocking) {
  if (self.is_same(source)) {
    return self;
  }
  TORCH_CHECK(!self._is_zerotensor(),
              "ZeroTensors are immutable. Please materialize the tensor using `.clone()`, if you "
              "want a mutable zero tensor.");
  if (source._is_zerotensor()) {
    return self.zero_();
  }
  check_host_may_wait(self, source, non_blocking);
  if (casts_on_card(self, source, non_blocking)) {
    Tensor staged = source.is_cpu() ? self.new_empty(source.sizes(), source.dtype())
                                    : source.new_empty(source.sizes(), self.dtype());
    return copy(self, copy(staged, source, non_blocking), non_blocking);
  }
  const bool casts =
      self.dtype() != source.dtype() && self.is_privateuseone() && source.is_privateuseone();
  if (!casts && source.is_privateuseone()) {
    check_rank(self, source);
  }
  const launch::Borrowed<2> arguments(self, source);
  launch::Launch(casts ? *cast_op : (are_small_blocks(self, source) ? *block_op : *transfer_op),
                 arguments.values)
      .run();
  return self;
}

// The autograd engine casts gradients to their parameter's dtype, and fails if they lack it.
bool float64_becomes_float32() {
  return rules::refusals_apply() && torch::autograd::get_current_node() == nullptr;
}

Tensor to_copy(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
               optional<c10::Device> device, optional<bool> pin_memory, bool non_blocking,
               optional<at::MemoryFormat> format) {
  refuse_channels_last("to", format, "Only contiguous_format or preserve_format is supported.");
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

op::Results read(const op::Args& args) {
  return {at::native::_local_scalar_dense_cpu(args.tensor("self"))};
}

const op::Kernels kCopyKernels{
    {"_local_scalar_dense", read}, op::direct("copy_", copy), op::direct("_to_copy", to_copy)};

}  // namespace
}  // namespace npu_sim::aten
