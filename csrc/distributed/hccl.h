#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace npu_sim::distributed {

// The "hccl" backend. `gloo` carries its messages.
c10::intrusive_ptr<c10d::Backend> make_hccl_backend(c10::intrusive_ptr<c10d::Backend> gloo);

// Lets every collective finish, and then stops our threads. Call it before Python shuts down.
void finish_collectives();

}  // namespace npu_sim::distributed
