// The chip has no channels_last. Some ops refuse it, and the others give a row-major result.
#include "aten/storage/memory_format.h"

#include <ATen/ops/contiguous_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/resize_as_native.h>

#include "op/registry.h"
#include "rules/refusal.h"
#include "rules/steps.h"

namespace npu_sim::aten {
namespace {

using at::MemoryFormat;
using at::Tensor;
using std::optional;

bool is_channels_last(optional<MemoryFormat> format) {
  return format == MemoryFormat::ChannelsLast || format == MemoryFormat::ChannelsLast3d;
}

Tensor contiguous(const Tensor& self, MemoryFormat format) {
  if (!is_channels_last(format) || self.is_contiguous(format)) {
    return at::native::contiguous(self, format);
  }
  refuse_channels_last("contiguous", format,
                       "NPU contiguous operator only supported contiguous memory format.");
  const rules::Steps reported_already;
  return self.to(self.scalar_type(), /*non_blocking=*/false, /*copy=*/true, format);
}

// clone and the other *_like ops come through here.
Tensor empty_like(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                  optional<c10::Device> device, optional<bool> pin_memory,
                  optional<MemoryFormat> format) {
  const bool on_card = device.value_or(self.device()).is_privateuseone();
  return at::native::empty_like(
      self, dtype, layout, device, pin_memory,
      on_card && is_channels_last(format) ? MemoryFormat::Contiguous : format);
}

const Tensor& resize_as(const Tensor& self, const Tensor& other, optional<MemoryFormat> format) {
  refuse_channels_last("resize_as_", format,
                       "NPU only support format is contiguous_format or preserve_format.");
  return at::native::resize_as_(self, other, format);
}

const op::Kernels kMemoryFormatKernels{op::composite("contiguous", contiguous),
                                       op::direct("empty_like", empty_like),
                                       op::direct("resize_as_", resize_as)};

}  // namespace

void refuse_channels_last(const char* op, optional<MemoryFormat> format, const char* reason) {
  if (is_channels_last(format)) {
    rules::refuse(op, nullptr, reason);
  }
}

}  // namespace npu_sim::aten
