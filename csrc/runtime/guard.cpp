// Devices, streams and events for c10. Every op finishes before it returns, so a stream is only a
// name and an event is only a time.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <chrono>

#include "chip/settings.h"
#include "runtime/device.h"
#include "runtime/dtype_support.h"
#include "runtime/rules.h"

namespace npu_sim::runtime {
namespace {

using EventTime = std::chrono::steady_clock::time_point;

thread_local std::array<c10::StreamId, chip::kMaxCards> current_streams{};

c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kNpu, checked_card(device.index())), id);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return kNpu; }
  [[nodiscard]] c10::Device getDevice() const override { return {kNpu, current_card()}; }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    return {kNpu, exchange_card(checked_card(device.index()))};
  }
  void setDevice(c10::Device device) const override { exchange_card(checked_card(device.index())); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    exchange_card(device.index());
  }

  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    try {
      return static_cast<c10::DeviceIndex>(card_count());
    } catch (const c10::Error&) {
      return 0;  // The bad setting is reported when the device is first used.
    }
  }

  [[nodiscard]] c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits &=
        ~lacked_dtypes(*rules().chip.family) & ~kQuantized;
    return capability;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return stream_on(device, current_streams[checked_card(device.index())]);
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_on(device, 0);
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last_id = 0;
    return stream_on(device, ++last_id);
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device,
                                                    bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    auto& current = current_streams[checked_card(stream.device_index())];
    return stream_on(stream.device(), std::exchange(current, stream.id()));
  }
  [[nodiscard]] bool queryStream(const c10::Stream& /*stream*/) const override { return true; }
  void synchronizeStream(const c10::Stream& /*stream*/) const override {}
  void synchronizeDevice(c10::DeviceIndex card) const override { checked_card(card); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex card,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(card == -1 || card == stream.device_index(), "Event device index ", int{card},
                " does not match recording stream's device index ", int{stream.device_index()});
    if (*event == nullptr) {
      *event = new EventTime;
    }
    *static_cast<EventTime*>(*event) = std::chrono::steady_clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*card*/) const noexcept override {
    delete static_cast<EventTime*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override {}
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*card*/) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<EventTime*>(end) -
                                                     *static_cast<EventTime*>(start))
        .count();
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace
}  // namespace npu_sim::runtime
