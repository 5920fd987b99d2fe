#include "runtime/device.h"

#include <utility>

#include "runtime/memory/allocator_settings.h"
#include "runtime/rules.h"

namespace npu_sim::runtime {
namespace {

thread_local c10::DeviceIndex thread_card = 0;

}  // namespace

c10::DeviceIndex current_card() { return thread_card; }

c10::DeviceIndex exchange_card(c10::DeviceIndex card) noexcept {
  return std::exchange(thread_card, card);
}

c10::DeviceIndex checked_card(int64_t card) {
  mark_in_use();
  [[maybe_unused]] static const bool configured = (read_allocator_settings(), true);
  const int64_t chosen = card == -1 ? thread_card : card;
  const int count = card_count();
  TORCH_CHECK(
      chosen >= 0 && chosen < count, "Invalid device id: npu:", chosen, " does not exist. ",
      count == 0 ? "No card is visible" : c10::str("Valid cards are npu:0 to npu:", count - 1),
      "; NPU_SIM_DEVICES sets the number of cards and ASCEND_RT_VISIBLE_DEVICES selects "
      "among them.");
  return static_cast<c10::DeviceIndex>(chosen);
}

}  // namespace npu_sim::runtime
