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

// A backend whose options are those of the Gloo backend beneath it.
class BackendOnGloo : public c10d::Backend {
 public:
  explicit BackendOnGloo(c10::intrusive_ptr<Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

#if !NPU_SIM_TORCH_BEFORE(2, 9)
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }
#endif

 protected:
  c10::intrusive_ptr<Backend> gloo_;
};

}  // namespace npu_sim::compat
