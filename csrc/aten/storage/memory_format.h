#pragma once

#include <c10/core/MemoryFormat.h>

#include <optional>

namespace npu_sim::aten {

void refuse_channels_last(const char* op, std::optional<c10::MemoryFormat> format,
                          const char* reason);

}  // namespace npu_sim::aten
