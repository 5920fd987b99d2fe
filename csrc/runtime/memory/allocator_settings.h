// torch_npu's allocator options. They are checked as on a card, but the ledger has no fragmentation
// for them to tune, so only per_process_memory_fraction has an effect.
#pragma once

#include <string_view>

namespace npu_sim::runtime {

// Reads PYTORCH_NPU_ALLOC_CONF or PYTORCH_ALLOC_CONF.
void read_allocator_settings();

// For torch.npu.memory._set_allocator_settings, which takes only some of the options.
void change_allocator_settings(std::string_view settings);

}  // namespace npu_sim::runtime
