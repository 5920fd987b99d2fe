// The format of a tensor's storage. It is a label: the values always stay in PyTorch's layout.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>

#include "runtime/memory/block.h"

namespace npu_sim::runtime {

// A symbolic size counts as 2, its least value.
std::vector<int64_t> known_sizes(const at::Tensor& tensor);

// For a storage with no label, that of the tensor for which it was allocated.
StorageFormat storage_format(const at::Tensor& tensor);

// Does nothing for a tensor with no memory of its own on a card, such as a fake or an empty one.
void set_storage_format(const at::Tensor& tensor, StorageFormat format);

bool has_internal_format(const c10::StorageImpl& storage);

namespace detail {
inline std::atomic<bool> any_internal_format = false;
}

// False until some storage gets one, so that most programs never look for them.
inline bool internal_formats_in_use() {
  return detail::any_internal_format.load(std::memory_order_relaxed);
}

// torch.npu.config.allow_internal_format, or else the chip's default.
bool internal_formats_allowed();
void allow_internal_formats(bool allowed);

}  // namespace npu_sim::runtime
