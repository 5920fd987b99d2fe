// The host memory behind device tensors.
#pragma once

#include <c10/core/Allocator.h>

namespace npu_sim::runtime {

// A CPU pointer that is its own context, as oneDNN's raw_allocate needs.
c10::DataPtr allocate_host_memory(size_t bytes);

// Frees a pointer that was released from its DataPtr. False if it is the default allocator's.
bool free_pooled_memory(void* data);

void release_cached_host_memory();
size_t cached_host_bytes();
size_t physical_host_bytes();

}  // namespace npu_sim::runtime
