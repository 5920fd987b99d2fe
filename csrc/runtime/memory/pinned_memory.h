// Pinned memory is ordinary host memory that we remember handing out.
#pragma once

#include <c10/core/Allocator.h>

namespace npu_sim::runtime {

c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

}  // namespace npu_sim::runtime
