// Messages between ranks, of which every collective is made.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/links.h"
#include "distributed/seat.h"

namespace npu_sim::distributed {

inline constexpr int kAnyRank = -1;

// Each message says what it is for, so that ranks which disagree get an error and not garbage.
struct Exchange {
  std::string purpose;
  std::vector<int> peers;
  int tag;
  std::chrono::milliseconds timeout;
  Seat seat;
  std::shared_ptr<const Links> links;  // They carry the bytes. If null, Gloo does.

  // Each list is empty or has a host tensor for each peer. Returns the last sender.
  [[nodiscard]] int run(c10d::Backend& gloo, at::TensorList sent, at::TensorList received) const;
};

}  // namespace npu_sim::distributed
