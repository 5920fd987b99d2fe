#include "host/alias.h"

#include <ATen/EmptyTensor.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/_efficientzerotensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>

#include <span>

#include "runtime/device.h"
#include "runtime/memory/allocator.h"

namespace npu_sim::host {
namespace {

constexpr size_t kScannedSlots = 16;
constexpr size_t kKeptSlots = 4096;
constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

thread_local std::unique_ptr<Aliases> spare_aliases;

c10::StorageImpl& storage_of(const c10::TensorImpl& tensor) {
  return *tensor.unsafe_storage().unsafeGetStorageImpl();
}

c10::Storage empty_cpu_storage() {
  return {c10::Storage::use_byte_size_t(), 0, c10::DataPtr(), c10::GetCPUAllocator(), true};
}

at::Tensor empty_tensor_on(c10::Storage storage, c10::DispatchKeySet keys) {
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                  caffe2::TypeMeta::Make<float>());
}

// Asking for a mutable pointer gives copy-on-write memory its own copy.
void point_at(c10::StorageImpl& alias, c10::StorageImpl& device, bool written) {
  void* data = written ? device.mutable_data() : const_cast<void*>(device.data());
  alias.set_data_ptr_noswap({data, c10::Device(c10::kCPU)});
  alias.set_nbytes(device.nbytes());
  alias.set_resizable(device.resizable());
}

void keep_alive(c10::StorageImpl& alias, const c10::Storage& device) {
  alias.set_data_ptr_noswap({const_cast<void*>(alias.data()), new c10::Storage(device),
                             [](void* held) { delete static_cast<c10::Storage*>(held); },
                             c10::Device(c10::kCPU)});
  alias.set_resizable(false);
}

// Skipping what already matches saves recomputing the contiguity flags.
void copy_geometry(c10::TensorImpl& to, const c10::TensorImpl& from) {
  const at::IntArrayRef sizes = from.sizes();
  const at::IntArrayRef strides = from.strides();
  bool same = to.sizes().size() == sizes.size();
  for (size_t dim = 0; same && dim < sizes.size(); ++dim) {
    same = to.sizes()[dim] == sizes[dim] && to.strides()[dim] == strides[dim];
  }
  if (!same) {
    to.set_sizes_and_strides(sizes, strides);
  }
  if (to.storage_offset() != from.storage_offset()) {
    to.set_storage_offset(from.storage_offset());
  }
}

void copy_view(c10::TensorImpl& to, const c10::TensorImpl& from) {
  if (to.dtype() != from.dtype()) {
    to.set_storage_and_dtype(to.unsafe_storage(), from.dtype());
  }
  copy_geometry(to, from);
  to._set_conj(from.is_conj());
  to._set_neg(from.is_neg());
}

// A ZeroTensor has a size and no memory, so its twin on another device has none either.
at::Tensor zero_tensor_like(const at::Tensor& tensor, c10::Device device) {
  return at::_efficientzerotensor(tensor.sizes(), tensor.options().device(device));
}

// `like`, but on another storage and so perhaps another device.
at::Tensor view_on(const c10::Storage& storage, const at::Tensor& like) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey({}, {}, storage.device()));
  at::Tensor view = empty_tensor_on(storage, keys);
  if (!like.is_nested()) {
    copy_view(*view.unsafeGetTensorImpl(), *like.unsafeGetTensorImpl());
    return view;
  }
  view.unsafeGetTensorImpl()->set_storage_and_dtype(storage, like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_contiguous(
      {static_cast<int64_t>(storage.nbytes() / like.itemsize())});
  const auto* nested = at::native::get_nested_tensor_impl(like);
  return at::detail::make_tensor<at::native::NestedTensorImpl>(view, nested->get_nested_sizes(),
                                                               nested->get_nested_strides(),
                                                               nested->get_storage_offsets());
}

}  // namespace

void check_has_memory(const at::Tensor& tensor) {
  const size_t held = storage_of(*tensor.unsafeGetTensorImpl()).nbytes();
  if (tensor.is_nested() ||
      (tensor.is_contiguous() &&
       (tensor.storage_offset() + tensor.numel()) * tensor.itemsize() <= held)) {
    return;
  }
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(needed <= held || tensor.numel() == 0, "A tensor of shape ", tensor.sizes(),
              " needs ", needed, " bytes, but its storage was resized to ", held, ".");
}

at::Tensor alias(const at::Tensor& tensor, bool written) {
  if (!tensor.defined() || !tensor.is_privateuseone()) {
    return tensor;
  }
  if (tensor._is_zerotensor()) {
    return zero_tensor_like(tensor, c10::kCPU);
  }
  check_has_memory(tensor);
  const c10::Storage storage = empty_cpu_storage();
  point_at(*storage.unsafeGetStorageImpl(), storage_of(*tensor.unsafeGetTensorImpl()), written);
  keep_alive(*storage.unsafeGetStorageImpl(), tensor.storage());
  return view_on(storage, tensor);
}

Aliases::Slot& Aliases::take_slot() {
  if (used_ == slots_.size()) {
    slots_.emplace_back();
  }
  Slot& slot = slots_[used_];
  if (!slot.tensor.defined()) {
    const c10::InferenceMode outside_inference(false);  // Later calls may be outside it.
    slot.storage = empty_cpu_storage();
    slot.tensor = empty_tensor_on(slot.storage, kCpuKeys);
  }
  ++used_;
  return slot;
}

// The first slot whose device tensor or device storage is `impl`.
Aliases::Slot* Aliases::find(const void* impl) {
  for (size_t i = 0; i < std::min(used_, kScannedSlots); ++i) {
    if (slots_[i].source == impl || &storage_of(*slots_[i].source) == impl) {
      return &slots_[i];
    }
  }
  const auto found = used_ > kScannedSlots ? index_.find(impl) : index_.end();
  return found == index_.end() ? nullptr : &slots_[found->second];
}

at::Tensor Aliases::borrow(const at::Tensor& tensor, bool written) {
  if (tensor._is_zerotensor()) [[unlikely]] {
    return zero_tensor_like(tensor, c10::kCPU);
  }
  check_has_memory(tensor);
  c10::TensorImpl* source = tensor.unsafeGetTensorImpl();
  c10::StorageImpl& device_storage = storage_of(*source);
  const bool tracks_sharing = used_ < kScannedSlots || !read_only_;
  const Slot* owner = tracks_sharing ? find(&device_storage) : nullptr;
  c10::Storage shared;
  if (owner != nullptr) {
    point_at(*owner->storage.unsafeGetStorageImpl(), device_storage, written);
    if (Slot* same = find(source)) {
      same->written |= written;
      return same->tensor;
    }
    shared = owner->storage;
  }

  Slot& slot = take_slot();
  slot.source = source;
  slot.written = written;
  if (used_ > kScannedSlots && tracks_sharing) {
    index_.emplace(source, used_ - 1);
    index_.emplace(&device_storage, used_ - 1);
  }
  if (shared) {
    slot.tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(shared));
  } else {
    point_at(*slot.storage.unsafeGetStorageImpl(), device_storage, written);
  }
  if (tensor.is_nested()) {
    slot.tensor = view_on(slot.tensor.storage(), tensor);
  } else {
    copy_view(*slot.tensor.unsafeGetTensorImpl(), *source);
  }
  return slot.tensor;
}

void Aliases::write_back() {
  // All memory is charged first, so that running out of it changes no tensor.
  c10::SmallVector<std::pair<Slot*, c10::DataPtr>, 2> grown;
  for (Slot& slot : std::span(slots_.data(), used_)) {
    c10::StorageImpl& host = storage_of(*slot.tensor.unsafeGetTensorImpl());
    const c10::StorageImpl& device = storage_of(*slot.source);
    const auto shares_host = [&](const auto& other) {
      return other.first->tensor.is_alias_of(slot.tensor);
    };
    if (!slot.written || host.data() == device.data() || std::ranges::any_of(grown, shares_host)) {
      continue;
    }
    // If the kernel gave the alias another storage, that is not ours to take.
    const c10::DeviceIndex card = device.device().index();
    grown.emplace_back(&slot,
                       &host == find(&device)->storage.unsafeGetStorageImpl()
                           ? runtime::move_to_card(host.mutable_data_ptr(), host.nbytes(), card)
                           : runtime::card_allocator(card)->clone(host.data(), host.nbytes()));
  }
  for (auto& [slot, memory] : grown) {
    c10::StorageImpl& device = storage_of(*slot->source);
    device.set_data_ptr(std::move(memory));
    device.set_nbytes(slot->tensor.storage().nbytes());
    point_at(*find(&device)->storage.unsafeGetStorageImpl(), device, /*written=*/true);
  }
  for (const Slot& slot : std::span(slots_.data(), used_)) {
    if (slot.written) {
      copy_geometry(*slot.source, *slot.tensor.unsafeGetTensorImpl());
      slot.source->_set_conj(slot.tensor.is_conj());
    }
  }
}

at::Tensor Aliases::adopt(at::Tensor result, c10::DeviceIndex card) {
  if (!result.defined() || !result.is_cpu()) {
    return result;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      result.layout() == c10::kStrided && !result.is_quantized(),
      "The npu simulator supports only dense (strided) tensors, but this op makes a ",
      result.is_quantized() ? "quantized" : c10::str(result.layout()), " one. Run it on the CPU.");
  if (result._is_zerotensor()) [[unlikely]] {
    return zero_tensor_like(result, {runtime::kNpu, card});
  }
  c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
  c10::StorageImpl& storage = storage_of(impl);
  const size_t bytes = storage.nbytes();
  c10::Allocator* allocator = runtime::card_allocator(card);

  if (result.use_count() == 1 && impl.unsafe_storage().unique() && storage.resizable()) {
    storage.set_data_ptr_noswap(runtime::move_to_card(storage.mutable_data_ptr(), bytes, card));
    storage.set_allocator(allocator);
    impl.set_storage_keep_dtype(impl.unsafe_storage());  // Refreshes the tensor's device.
    impl._change_backend_component_keys(storage.device());
    return result;
  }
  for (size_t i = 0; i < used_; ++i) {
    if (slots_[i].tensor.is_same(result)) {
      return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(
          slots_[i].source));
    }
  }
  for (size_t i = 0; i < used_; ++i) {
    if (slots_[i].storage.unsafeGetStorageImpl() == &storage) {
      return view_on(slots_[i].source->unsafe_storage(), result);
    }
  }
  // Someone else holds this memory as a CPU tensor.
  return view_on({c10::Storage::use_byte_size_t(), bytes, allocator->clone(storage.data(), bytes),
                  allocator, /*resizable=*/true},
                 result);
}

void Aliases::release() {
  // Later slots may share an earlier slot's storage, so they let go first.
  while (used_ != 0) {
    Slot& slot = slots_[--used_];
    if (slot.tensor.use_count() != 1 || slot.tensor.is_nested()) {
      slot.tensor.reset();
    } else if (!slot.tensor.storage().is_alias_of(slot.storage)) {
      slot.tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(slot.storage);
    }
    c10::StorageImpl& storage = *slot.storage.unsafeGetStorageImpl();
    if (slot.storage.use_count() == (slot.tensor.defined() ? 2 : 1)) {
      storage.set_data_ptr_noswap({});
    } else {
      // The kernel kept the alias.
      if (storage.data_ptr().get_context() == nullptr) {
        keep_alive(storage, slot.source->unsafe_storage());
      }
      slot = {};
    }
  }
  read_only_ = false;
  if (!index_.empty()) {
    index_ = decltype(index_)();
  }
  if (slots_.size() > kKeptSlots) {
    slots_.resize(kKeptSlots);
  }
}

AliasLease::AliasLease()
    : aliases_(spare_aliases ? std::move(spare_aliases) : std::make_unique<Aliases>()) {}

AliasLease::~AliasLease() {
  aliases_->release();
  spare_aliases = std::move(aliases_);
}

}  // namespace npu_sim::host
