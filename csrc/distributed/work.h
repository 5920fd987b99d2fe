#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <functional>

namespace npu_sim::distributed {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// Gloo's work on host aliases, seen as work on `results`. `finish` runs once, after Gloo succeeds
// and before anyone learns that it has.
WorkPtr on_device(WorkPtr host_work, std::vector<at::Tensor> results,
                  std::function<void()> finish = nullptr);

}  // namespace npu_sim::distributed
