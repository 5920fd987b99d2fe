#include "runtime/streams/stream.h"

#include <array>
#include <atomic>
#include <utility>

#include "chip/settings.h"
#include "runtime/device.h"

namespace npu_sim::runtime {
namespace {

// As in torch_npu, new streams come from a pool, in turn. Stream 0 is the default one.
constexpr int kPooledStreams = 32;

constexpr auto kStreams = [] {
  std::array<std::array<Stream, 1 + kPooledStreams>, chip::kMaxCards> streams{};
  for (c10::DeviceIndex card = 0; card < chip::kMaxCards; ++card) {
    for (uint8_t id = 0; id <= kPooledStreams; ++id) {
      streams[card][id] = {card, id};
    }
  }
  return streams;
}();

thread_local std::array<uint8_t, chip::kMaxCards> current_ids{};

}  // namespace

const Stream& Stream::default_of(c10::DeviceIndex card) { return kStreams[card][0]; }

const Stream& Stream::current(c10::DeviceIndex card) { return kStreams[card][current_ids[card]]; }

const Stream& Stream::from_pool(c10::DeviceIndex card) {
  static std::array<std::atomic<unsigned>, chip::kMaxCards> taken{};
  return kStreams[card][1 + taken[card]++ % kPooledStreams];
}

const Stream& Stream::of(c10::Stream handle) {
  TORCH_CHECK(handle.device_type() == kNpu && handle.id() >= 0 && handle.id() <= kPooledStreams,
              "Expected a stream of the npu device, but got ", handle);
  return kStreams[checked_card(handle.device_index())][handle.id()];
}

const Stream& Stream::make_current() const {
  return kStreams[card][std::exchange(current_ids[card], id)];
}

c10::Stream Stream::handle() const {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kNpu, card), id);
}

}  // namespace npu_sim::runtime
