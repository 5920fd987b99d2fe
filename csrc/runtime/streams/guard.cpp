// Shows cards, streams and events to c10.
#include "compat/guard.h"

#include "runtime/device.h"
#include "runtime/dtype_support.h"
#include "runtime/rules.h"
#include "runtime/streams/capture.h"
#include "runtime/streams/queue.h"

namespace npu_sim::runtime {
namespace {

struct RecordedEvent : Event {
  capture::Position position;
};

RecordedEvent& event_at(void* handle) { return *static_cast<RecordedEvent*>(handle); }

struct Guard final : compat::Guard {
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

  [[nodiscard]] DtypeSet unsupported_dtypes() const override {
    return lacked_dtypes(*rules().chip.family) | kQuantized;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return Stream::current(checked_card(device.index())).handle();
  }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    return Stream::default_of(checked_card(device.index())).handle();
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return Stream::from_pool(checked_card(device.index())).handle();
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device,
                                                    bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    return Stream::of(stream).make_current().handle();
  }

  // Work on a stream has finished by the time that its launch returns.
  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override {
    return !capture::is_paused(Stream::of(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    capture::check_can_wait(Stream::of(stream), "Synchronizing a stream");
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) {
      capture::wait_for(Stream::of(stream), event_at(event).position);
    }
  }
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      capture::check_can_wait(event_at(event).position);
    }
  }

  void synchronizeDevice(c10::DeviceIndex card) const override {
    capture::check_can_wait(checked_card(card), "Synchronizing the device");
    Queue::synchronize_all();
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex card,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(card == -1 || card == stream.device_index(), "Event device index ", int{card},
                " does not match recording stream's device index ", int{stream.device_index()});
    if (*event == nullptr) {
      *event = new RecordedEvent;
    }
    event_at(*event).record(Stream::of(stream));
    event_at(*event).position = capture::position_of(Stream::of(stream));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*card*/) const noexcept override {
    delete static_cast<RecordedEvent*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*card*/) const override {
    return event_at(start).milliseconds_until(event_at(end));
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace
}  // namespace npu_sim::runtime
