// Where a rank works, as the other ranks see it. Two of them cannot share a card.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <span>

namespace npu_sim::distributed {

struct Seat {
  static Seat of(int rank, c10::DeviceIndex card);

  uint64_t node = 0;
  int physical_card = 0;  // Before ASCEND_RT_VISIBLE_DEVICES renumbers it.
  int rank = 0;
  bool has_own_port = false;
};

// Refuses the call if two ranks would bind the same card's port. Reorders `seats`.
void check_seats(std::span<Seat> seats);

}  // namespace npu_sim::distributed
