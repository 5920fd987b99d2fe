#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "compat/version.h"

// Torch 2.14 renamed these methods of c10d::Backend. Inline the new names once 2.13 is dropped.
#if NPU_SIM_TORCH_BEFORE(2, 14)
#define NPU_SIM_ALL_GATHER_SINGLE _allgather_base
#define NPU_SIM_ALL_GATHER_SINGLE_COALESCED allgather_into_tensor_coalesced
#define NPU_SIM_REDUCE_SCATTER_SINGLE _reduce_scatter_base
#define NPU_SIM_REDUCE_SCATTER_SINGLE_COALESCED reduce_scatter_tensor_coalesced
#define NPU_SIM_ALL_TO_ALL_SINGLE alltoall_base
#else
#define NPU_SIM_ALL_GATHER_SINGLE all_gather_single
#define NPU_SIM_ALL_GATHER_SINGLE_COALESCED all_gather_single_coalesced
#define NPU_SIM_REDUCE_SCATTER_SINGLE reduce_scatter_single
#define NPU_SIM_REDUCE_SCATTER_SINGLE_COALESCED reduce_scatter_single_coalesced
#define NPU_SIM_ALL_TO_ALL_SINGLE all_to_all_single
#endif

namespace npu_sim::compat {

// Before torch 2.8, not every collective says whether its caller waits.
bool is_async(const auto& options) {
  if constexpr (requires { options.asyncOp; }) {
    return options.asyncOp;
  }
  return true;
}

// Before torch 2.9, a process group cannot ask its backend for these.
class BackendWithOptions : public c10d::Backend {
 public:
  BackendWithOptions(int rank, int size, c10::intrusive_ptr<Options> own)
      : Backend(rank, size), options(std::move(own)) {}

#if !NPU_SIM_TORCH_BEFORE(2, 9)
  c10::intrusive_ptr<Options> getBackendOptions() override { return options; }
  void setTimeout(std::chrono::milliseconds timeout) override { options->timeout = timeout; }
#endif

  const c10::intrusive_ptr<Options> options;
};

}  // namespace npu_sim::compat
