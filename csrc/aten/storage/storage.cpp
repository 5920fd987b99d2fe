// Ops that allocate, resize or re-point storage, and the views that have no composite kernel.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>

#include "aten/storage/memory_format.h"
#include "op/registry.h"
#include "rules/refusal.h"
#include "rules/steps.h"
#include "runtime/device.h"
#include "runtime/memory/allocator.h"
#include "runtime/memory/block.h"
#include "runtime/options.h"

namespace npu_sim::aten {
namespace {

using at::IntArrayRef;
using at::Tensor;
using runtime::fills_fresh_memory;
using std::optional;

constexpr c10::DispatchKeySet kNpuKeys(c10::DispatchKey::PrivateUse1);

c10::Allocator* allocator_for(optional<c10::Device> device, optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return runtime::card_allocator(runtime::checked_card(device ? device->index() : -1));
}

at::ScalarType checked_dtype(optional<at::ScalarType> dtype) {
  const at::ScalarType chosen = c10::dtype_or_default(dtype);
  if (c10::isComplexType(chosen) && runtime::uses_jit(*runtime::rules().chip.family)) {
    rules::refuse("empty", nullptr,
                  "Current settings do not support Complex dtype. Please try again with "
                  "jit_compile=False.");
  }
  return chosen;
}

Tensor filled_if_deterministic(Tensor tensor) {
  if (fills_fresh_memory()) {
    const rules::Steps allocation_is_never_refused;
    at::native::fill_empty_deterministic_(tensor);
  }
  return tensor;
}

Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout> /*layout*/,
             optional<c10::Device> device, optional<bool> pin_memory,
             optional<at::MemoryFormat> format) {
  refuse_channels_last("empty", format,
                       "Only c10::MemoryFormat::Contiguous is supported for creating a npu tensor");
  return filled_if_deterministic(at::detail::empty_generic(size, allocator_for(device, pin_memory),
                                                           kNpuKeys, checked_dtype(dtype), format));
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout> /*layout*/, optional<c10::Device> device,
                     optional<bool> pin_memory) {
  return filled_if_deterministic(at::detail::empty_strided_generic(
      size, stride, allocator_for(device, pin_memory), kNpuKeys, checked_dtype(dtype)));
}

Tensor efficient_zeros(IntArrayRef size, optional<at::ScalarType> dtype,
                       optional<at::Layout> /*layout*/, optional<c10::Device> device,
                       optional<bool> /*pin_memory*/) {
  at::native::ZeroTensorAllocator allocator(
      c10::Device(runtime::kNpu, runtime::checked_card(device ? device->index() : -1)));
  Tensor zeros =
      at::detail::empty_generic(size, &allocator, kNpuKeys.add(c10::DispatchKey::ZeroTensor),
                                c10::dtype_or_default(dtype), std::nullopt);
  c10::StorageImpl& storage = *zeros.storage().unsafeGetStorageImpl();
  storage.set_allocator(runtime::card_allocator(zeros.device().index()));
  return zeros;
}

// Memory comes first, so that running out of it leaves the tensor as it was.
void reserve(const c10::Storage& storage, size_t item_bytes, int64_t offset, IntArrayRef size,
             IntArrayRef stride) {
  at::detail::check_size_nonnegative(size);
  const size_t bytes = stride.data() == nullptr
                           ? at::detail::computeStorageNbytesContiguous(size, item_bytes, offset)
                           : at::detail::computeStorageNbytes(size, stride, item_bytes, offset);
  if (bytes > storage.nbytes() && c10::multiply_integers(size) != 0) {
    runtime::resize_storage(*storage.unsafeGetStorageImpl(), bytes);
  }
}

const Tensor& resize(const Tensor& self, IntArrayRef size, optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
  const auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
  // As on the CPU, an unchanged size keeps its strides. It may still need memory, as FSDP's do.
  const bool keeps_strides = size == self.sizes() && !format;
  reserve(self.storage(), self.itemsize(), self.storage_offset(), size,
          keeps_strides ? self.strides() : IntArrayRef());
  if (!keeps_strides) {
    self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    self.unsafeGetTensorImpl()->empty_tensor_restride(
        format.value_or(at::MemoryFormat::Contiguous));
  }
  if (fills_fresh_memory()) {
    const rules::Steps allocation_is_never_refused;
    at::native::fill_resize_deterministic_(self, old_bytes);
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the op's signature.
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef size,
                    IntArrayRef stride) {
  if (storage.device() == self.device() && offset >= 0 &&
      (stride.data() == nullptr || stride.size() == size.size()) && size != self.sizes()) {
    reserve(storage, self.itemsize(), offset, size, stride);
  }
  at::native::checkSetStorage(self, std::move(storage), offset, size, stride);
  reserve(self.storage(), self.itemsize(), offset, size, stride);
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  if (stride.data() == nullptr) {
    impl.set_sizes_contiguous(size);
  } else {
    impl.set_sizes_and_strides(size, stride);
  }
  return self;
}

Tensor& set_empty(Tensor& self) {
  return set_storage(self,
                     {c10::Storage::use_byte_size_t(), 0,
                      runtime::card_allocator(self.device().index()), /*resizable=*/true},
                     0, {0}, {});
}

// PyTorch's list of dense backends lacks ours, and Module.to would untie shared weights.
bool has_compatible_shallow_copy_type(const Tensor& self, const Tensor& from) {
  const auto is_dense = [](const Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) && !tensor.is_meta();
  };
  return self.key_set() == from.key_set() || (is_dense(self) && is_dense(from));
}

void record_stream(Tensor& self, c10::Stream stream) {
  if (runtime::Block* block = runtime::Block::of(self.storage().data_ptr())) {
    block->record_use(runtime::Stream::of(stream));
  }
}

using op::direct;

const op::Kernels kStorageKernels{
    direct("empty.memory_format", empty),
    direct("empty_strided", empty_strided),
    direct("_efficientzerotensor", efficient_zeros),
    direct("resize_", resize),
    direct("set_", set_empty),
    direct("set_.source_Storage_storage_offset", set_storage),
    direct("record_stream", record_stream),
    direct("_has_compatible_shallow_copy_type", has_compatible_shallow_copy_type),
    direct("_has_compatible_shallow_copy_type", has_compatible_shallow_copy_type,
           c10::DispatchKey::AutogradPrivateUse1),

    // These touch only metadata, so the CPU's own functions serve.
    direct("set_.source_Storage", at::native::set_),
    direct("set_.source_Tensor", at::native::set_tensor_),
    direct("is_set_to", at::native::is_set_to),
    direct("as_strided", at::native::as_strided_tensorimpl),
    direct("view", at::native::view),
    direct("_reshape_alias", at::native::_reshape_alias),
    direct("unfold", at::native::unfold),
    direct("view_as_real", at::native::view_as_real),
    direct("view_as_complex", at::native::view_as_complex),
};

}  // namespace
}  // namespace npu_sim::aten
