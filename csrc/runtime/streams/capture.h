// Which streams are being captured into a graph, and which wait inside a replay. The host cannot
// wait for either.
#pragma once

#include <map>

#include "runtime/streams/stream.h"

namespace npu_sim::runtime::capture {

using Id = uint64_t;
inline constexpr Id kNone = 0;

// How much of each captured stream's work comes before a point. An event carries it to another
// stream, which so joins the capture.
struct Position {
  Id id = kNone;
  std::map<const Stream*, uint64_t> work;
};

Id on(const Stream& stream);
Id begin(const Stream& origin);

// Returns whether `origin` has waited for all the work of the streams that joined it.
bool end(const Stream& origin);

void count_work(const Stream& stream);
Position position_of(const Stream& stream);
void wait_for(const Stream& stream, const Position& position);

void set_paused(const Stream& stream, bool paused);
bool is_paused(const Stream& stream);

// These throw unless the host can wait. `cause` says what needs that.
void check_can_wait(const Stream& stream, std::string_view cause);
void check_can_wait(c10::DeviceIndex card, std::string_view cause);
void check_can_wait(const Position& event);

}  // namespace npu_sim::runtime::capture
