// The calling thread's current card.
#pragma once

#include <c10/core/Device.h>

namespace npu_sim::runtime {

inline constexpr c10::DeviceType kNpu = c10::DeviceType::PrivateUse1;

c10::DeviceIndex current_card();

// Returns the previous card.
c10::DeviceIndex exchange_card(c10::DeviceIndex card) noexcept;

// Initialises the device, turns -1 into the current card, and throws if the card does not exist.
c10::DeviceIndex checked_card(int64_t card);

}  // namespace npu_sim::runtime
