// Graph capture. While a stream is captured, an executor saves its launches and runs none.
#pragma once

#include <variant>

#include "graph/saved_launch.h"

namespace npu_sim::graph {

// A flag that a replay can wait for. Each call on a captured stream is saved, and takes effect
// then.
class ExternalEvent : public std::enable_shared_from_this<ExternalEvent> {
 public:
  // Replays that wait for it go on, on the calling thread.
  void record(const runtime::Stream& stream);
  void wait(const runtime::Stream& stream);
  void reset(const runtime::Stream& stream);

  [[nodiscard]] bool is_set() const { return is_set_; }

 private:
  std::atomic<bool> is_set_ = false;
};

// Launches that the program may replace between replays.
using TaskGroup = std::vector<SavedLaunch>;

class Graph : public std::enable_shared_from_this<Graph> {
 public:
  // A call that waits, in each replay, until the program has updated it.
  struct Updatable {
    std::shared_ptr<TaskGroup> call;
    std::shared_ptr<ExternalEvent> updated;
  };

  struct Node {
    using Wait = std::shared_ptr<ExternalEvent>;
    std::variant<SavedLaunch, std::shared_ptr<TaskGroup>, Wait, std::function<void()>> work;
    std::vector<std::shared_ptr<Place>> last_uses;
  };

  // Both are for the current stream. Calls of the named ops become updatable.
  void begin_capture(std::vector<std::string> updatable_ops);
  void end_capture();

  // Returns early if it comes to an event that has not been recorded.
  void replay();

  [[nodiscard]] bool is_captured() const { return is_captured_; }

  std::vector<Node> nodes;
  std::vector<Updatable> updatables;
  const runtime::Stream* origin = nullptr;

 private:
  bool is_captured_ = false;
};

void begin_task_group(const runtime::Stream& stream);
std::shared_ptr<TaskGroup> end_task_group(const runtime::Stream& stream);

// The launches on `stream` between these replace the group's.
void begin_task_update(const runtime::Stream& stream, std::shared_ptr<TaskGroup> group);
void end_task_update(const runtime::Stream& stream);

// For work on a captured stream that has a kernel of its own, or is no launch.
void save(const launch::Launch& launch, op::Kernel kernel);
void save(const runtime::Stream& stream, std::function<void()> work);

}  // namespace npu_sim::graph
