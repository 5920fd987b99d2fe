// The codes are those of CANN's rt_error_codes.h, and the phrases are from public logs.
#include "runtime/streams/capture.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <set>

#include "runtime/fork_safe_mutex.h"

namespace npu_sim::runtime::capture {
namespace {

struct Streams {
  std::map<const Stream*, Position> captured;
  std::set<const Stream*> paused;
  Id last = kNone;
};

auto* const all_streams = new Streams;  // Never destroyed, as tensors may outlive static objects.

// Every allocation asks, so the usual answer takes no lock.
std::atomic<bool> any_is_special = false;

template <class Use>
auto with_streams(const Use& use) {
  const std::scoped_lock lock(fork_safe_mutex<Streams>());
  const auto publish = c10::make_scope_exit(
      [] { any_is_special = !all_streams->captured.empty() || !all_streams->paused.empty(); });
  return use(*all_streams);
}

bool is_open(const Streams& streams, Id id) {
  return std::ranges::any_of(streams.captured,
                             [&](const auto& each) { return each.second.id == id; });
}

template <class Chosen>
void check_none(const Chosen& chosen, std::string_view cause) {
  if (!any_is_special) {
    return;
  }
  const auto [captured, paused] = with_streams([&](const Streams& streams) {
    return std::pair(
        std::ranges::any_of(streams.captured, [&](const auto& each) { return chosen(each.first); }),
        std::ranges::any_of(streams.paused, chosen));
  });
  TORCH_CHECK(!captured, cause,
              " makes the host wait for the card, which it cannot during graph capture. NPU "
              "function error, error code is 107027: stream is captured. Not allow to synchronize "
              "captured-stream.");
  TORCH_CHECK(!paused, cause,
              " would wait forever: a replay is waiting for an ExternalEvent that has not been "
              "recorded, or for NPUGraph.update().");
}

}  // namespace

Id on(const Stream& stream) {
  return any_is_special.load(std::memory_order_relaxed) ? position_of(stream).id : kNone;
}

Id begin(const Stream& origin) {
  return with_streams([&](Streams& streams) {
    TORCH_CHECK(!streams.captured.contains(&origin),
                "This stream is already being captured: error code is 107027.");
    return streams.captured[&origin].id = ++streams.last;
  });
}

bool end(const Stream& origin) {
  return with_streams([&](Streams& streams) {
    Position last = streams.captured.at(&origin);
    bool joined = true;
    for (auto& [stream, own] : streams.captured) {
      joined &= own.id != last.id || own.work[stream] == last.work[stream];
    }
    std::erase_if(streams.captured, [&](const auto& each) { return each.second.id == last.id; });
    return joined;
  });
}

void count_work(const Stream& stream) {
  with_streams([&](Streams& streams) { return ++streams.captured.at(&stream).work[&stream]; });
}

Position position_of(const Stream& stream) {
  if (!any_is_special) {
    return {};
  }
  return with_streams([&](const Streams& streams) {
    const auto found = streams.captured.find(&stream);
    return found == streams.captured.end() ? Position() : found->second;
  });
}

void wait_for(const Stream& stream, const Position& position) {
  if (position.id == kNone) {
    return;
  }
  with_streams([&](Streams& streams) {
    if (!is_open(streams, position.id)) {
      return false;
    }
    Position& own = streams.captured.try_emplace(&stream, Position{position.id}).first->second;
    TORCH_CHECK(own.id == position.id,
                "A captured stream cannot wait for an event of another capture: error code is "
                "107024.");
    for (const auto& [other, count] : position.work) {
      own.work[other] = std::max(own.work[other], count);
    }
    return true;
  });
}

void set_paused(const Stream& stream, bool paused) {
  with_streams([&](Streams& streams) {
    return paused ? streams.paused.insert(&stream).second : streams.paused.erase(&stream) != 0;
  });
}

bool is_paused(const Stream& stream) {
  return with_streams([&](const Streams& streams) { return streams.paused.contains(&stream); });
}

void check_can_wait(const Stream& stream, std::string_view cause) {
  check_none([&](const Stream* each) { return each == &stream; }, cause);
}

void check_can_wait(c10::DeviceIndex card, std::string_view cause) {
  check_none([&](const Stream* each) { return each->card == card; }, cause);
}

void check_can_wait(const Position& event) {
  TORCH_CHECK(event.id == kNone ||
                  !with_streams([&](const Streams& streams) { return is_open(streams, event.id); }),
              "The host cannot wait for an event during its graph's capture. NPU function error, "
              "error code is 107028: event is captured.");
}

}  // namespace npu_sim::runtime::capture
