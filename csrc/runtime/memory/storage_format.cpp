#include "runtime/memory/storage_format.h"

#include <atomic>

#include "runtime/rules.h"

namespace npu_sim::runtime {
namespace {

enum class Choice : uint8_t { kDefault, kAllowed, kForbidden };

std::atomic<Choice> choice = Choice::kDefault;

// Without the checks, which would raise for a fake tensor and copy a copy-on-write one.
Block* block_of(const c10::StorageImpl& storage) {
  return Block::of(const_cast<c10::StorageImpl&>(storage)._mutable_data_ptr_no_checks());
}

Block* block_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage ? block_of(*storage.unsafeGetStorageImpl()) : nullptr;
}

}  // namespace

std::vector<int64_t> known_sizes(const at::Tensor& tensor) {
  std::vector<int64_t> sizes;
  for (const c10::SymInt& size : tensor.sym_sizes()) {
    sizes.push_back(size.maybe_as_int().value_or(2));
  }
  return sizes;
}

StorageFormat storage_format(const at::Tensor& tensor) {
  const Block* block = block_of(tensor);
  if (block != nullptr && block->format) {
    return *block->format;
  }
  const at::Tensor owner = tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
  return {chip::default_format(owner.dim()), known_sizes(owner)};
}

void set_storage_format(const at::Tensor& tensor, StorageFormat format) {
  if (Block* block = block_of(tensor)) {
    if (chip::is_internal(format.format)) {
      detail::any_internal_format = true;
    }
    block->format = std::make_unique<StorageFormat>(std::move(format));
  }
}

bool has_internal_format(const c10::StorageImpl& storage) {
  const Block* block = block_of(storage);
  return block != nullptr && block->format && chip::is_internal(block->format->format);
}

bool internal_formats_allowed() {
  const chip::Formats formats = rules().chip.family->formats;
  return formats != chip::Formats::kWeightsOnly &&
         (choice == Choice::kDefault ? formats == chip::Formats::kOn : choice == Choice::kAllowed);
}

void allow_internal_formats(bool allowed) {
  if (allowed && is_initialized() && rules().chip.family->formats == chip::Formats::kWeightsOnly) {
    TORCH_WARN_ONCE(
        "Current device only support allow_internal_format=False, the requested value True is "
        "invalid and has been reverted to False.");
  }
  choice = allowed ? Choice::kAllowed : Choice::kForbidden;
}

}  // namespace npu_sim::runtime
