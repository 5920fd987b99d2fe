// Puts a device storage on host memory that other processes can map.
#pragma once

#include <c10/core/Storage.h>

namespace npu_sim::runtime {

// Copies the bytes over. The storage stays charged to its card.
void move_into_host_memory(const c10::Storage& device, const c10::Storage& host);

// For the receiver, whose card is not charged.
void borrow_host_memory(const c10::Storage& device, const c10::Storage& host);

}  // namespace npu_sim::runtime
