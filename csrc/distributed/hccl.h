#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace npu_sim::distributed {

// The "hccl" backend: it hands host aliases of device tensors to `gloo`.
c10::intrusive_ptr<c10d::Backend> make_hccl_backend(c10::intrusive_ptr<c10d::Backend> gloo);

}  // namespace npu_sim::distributed
