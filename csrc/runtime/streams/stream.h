// A card's streams and events. They live as long as the process, so a pointer names one.
#pragma once

#include <c10/core/Stream.h>

#include <chrono>

namespace npu_sim::runtime {

struct Stream {
  static const Stream& default_of(c10::DeviceIndex card);
  static const Stream& current(c10::DeviceIndex card);  // Of the calling thread.
  static const Stream& from_pool(c10::DeviceIndex card);
  static const Stream& of(c10::Stream handle);

  // Returns the one that it replaces.
  [[nodiscard]] const Stream& make_current() const;
  [[nodiscard]] c10::Stream handle() const;

  c10::DeviceIndex card;
  uint8_t id;
};

// A point in a stream's work.
struct Event {
  void record(const Stream& on) {
    stream = &on;
    time = std::chrono::steady_clock::now();
  }

  // Host time: we have no other.
  [[nodiscard]] double milliseconds_until(const Event& end) const {
    return std::chrono::duration<double, std::milli>(end.time - time).count();
  }

  const Stream* stream = nullptr;
  std::chrono::steady_clock::time_point time;
};

}  // namespace npu_sim::runtime
