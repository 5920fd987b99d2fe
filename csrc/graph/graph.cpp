// The messages that a program may match are torch_npu's, from NPUGraph.cpp.
#include "graph/graph.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/overloaded.h>

#include <list>

#include "graph/rehearsal.h"
#include "runtime/device.h"

namespace npu_sim::graph {
namespace {

using runtime::Stream;
namespace capture = runtime::capture;

struct Recording {
  std::shared_ptr<Graph> graph;
  Places places;
  std::vector<std::string> updatable_ops;
  std::shared_ptr<TaskGroup> open_group;
};

struct Update {
  std::shared_ptr<TaskGroup> group;
  TaskGroup launches;
};

struct Replay {
  std::shared_ptr<Graph> graph;
  const Stream* stream;
  size_t next = 0;
};

// It stands in front of the host's executor only while there is anything here.
class Recorder final : public launch::Executor {
 public:
  static Recorder& get() {
    static auto* const recorder = new Recorder;
    return *recorder;
  }

  void run(launch::Launch& launch, launch::KernelRef kernel) override;

  // Holds the lock for the members below, and then installs or removes the executor.
  [[nodiscard]] auto editing() {
    mutex_.lock();
    return c10::make_scope_exit([this] {
      const bool is_needed = !recordings.empty() || !updates.empty() || !paused.empty();
      if (is_needed != is_installed_) {
        launch::Executor& replaced = launch::exchange_executor(is_needed ? *this : *outer_);
        outer_ = is_needed ? &replaced : outer_.load();
        is_installed_ = is_needed;
      }
      mutex_.unlock();
    });
  }

  Recording& recording_of(const Stream& stream) {
    const auto found = recordings.find(capture::on(stream));
    TORCH_CHECK(found != recordings.end(),
                "This needs a stream that is being captured. NPU function error, error code is "
                "107029: stream is not in capture status.");
    return found->second;
  }

  template <class Work>
  void add(const Stream& stream, Work work) {
    const auto lock = editing();
    recording_of(stream).graph->nodes.push_back({std::move(work)});
    capture::count_work(stream);
  }

  void save(const launch::Launch& launch, op::Kernel kernel, bool composed);

  std::map<capture::Id, Recording> recordings;
  std::map<const Stream*, Update> updates;
  std::list<Replay> paused;

 private:
  bool is_updating(const Stream& stream) {
    const auto lock = editing();
    return updates.contains(&stream);
  }

  std::recursive_mutex mutex_;
  std::atomic<launch::Executor*> outer_ = &launch::host_executor();
  bool is_installed_ = false;
};

void Recorder::run(launch::Launch& launch, launch::KernelRef kernel) {
  const op::Spec& op = launch.op;
  const bool updating = is_updating(launch.stream);
  if (!updating && capture::on(launch.stream) == capture::kNone) {
    if (capture::is_paused(launch.stream)) {
      check_capturable(launch);
      TORCH_CHECK_NOT_IMPLEMENTED(false, "Queuing ", op.name,
                                  " behind a replay that waits for an ExternalEvent is not "
                                  "simulated. Record the event first.");
    }
    return outer_.load()->run(launch, kernel);
  }
  const bool composed = !launch.results.empty();
  if (!composed) {
    check_capturable(launch);
    // An update comes with every replay, so it is not worth a second run of its kernel.
    const bool only_writes = std::ranges::count(op.returned, std::optional<size_t>()) == 0;
    if (op.returned.empty() || (only_writes && (updating || op.raw))) {
      launch.results.resize(op.returned.size());
    } else {
      rehearse(launch, kernel);
    }
  }
  save(launch, op.kernel, composed);
}

void Recorder::save(const launch::Launch& launch, op::Kernel kernel, bool composed) {
  const Stream& stream = launch.stream;
  const auto lock = editing();
  if (const auto update = updates.find(&stream); update != updates.end()) {
    Places kept(capture::kNone);
    update->second.launches.emplace_back(launch, std::move(kernel), composed, kept);
    return;
  }
  Recording& recording = recording_of(stream);
  SavedLaunch saved(launch, std::move(kernel), composed, recording.places);
  if (recording.open_group) {
    recording.open_group->push_back(std::move(saved));
  } else if (std::ranges::count(recording.updatable_ops, launch.op.handle.schema().name()) != 0) {
    const Graph::Updatable updatable{std::make_shared<TaskGroup>(1, saved),
                                     std::make_shared<ExternalEvent>()};
    updatable.updated->wait(stream);
    updatable.updated->reset(stream);
    add(stream, updatable.call);
    recording.graph->updatables.push_back(updatable);
  } else {
    add(stream, std::move(saved));
  }
}

// So that a replay frees each intermediate result as early as the program did.
void mark_last_uses(std::vector<Graph::Node>& nodes) {
  std::unordered_map<std::shared_ptr<Place>, Graph::Node*> last;
  for (Graph::Node& node : nodes) {
    const auto mark = [&](const SavedLaunch& launch) {
      for (const auto& place : launch.places()) {
        last[place] = &node;
      }
    };
    if (const auto* launch = std::get_if<SavedLaunch>(&node.work)) {
      mark(*launch);
    } else if (const auto* group = std::get_if<std::shared_ptr<TaskGroup>>(&node.work)) {
      std::ranges::for_each(**group, mark);
    }
  }
  for (const auto& [place, node] : last) {
    if (place->is_graphs()) {
      node->last_uses.push_back(place);
    }
  }
}

void drop_scratch(const Graph::Node& node) {
  std::ranges::for_each(node.last_uses, &Place::drop_scratch);
}

void advance(Replay replay) {
  const c10::StreamGuard on_its_stream(replay.stream->handle());
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<Graph::Node>& nodes = replay.graph->nodes;
  const auto run = c10::overloaded([](const SavedLaunch& launch) { launch.run(); },
                                   [](const std::shared_ptr<TaskGroup>& group) {
                                     std::ranges::for_each(*group, &SavedLaunch::run);
                                   },
                                   [](const Graph::Node::Wait& /*event*/) {},
                                   [](const std::function<void()>& work) { work(); });
  try {
    for (; replay.next < nodes.size(); ++replay.next) {
      const Graph::Node& node = nodes[replay.next];
      if (const auto* event = std::get_if<Graph::Node::Wait>(&node.work)) {
        const auto lock = Recorder::get().editing();
        if (!(*event)->is_set()) {
          capture::set_paused(*replay.stream, true);
          Recorder::get().paused.push_back(std::move(replay));
          return;
        }
      }
      std::visit(run, node.work);
      drop_scratch(node);
    }
  } catch (...) {
    std::ranges::for_each(nodes, drop_scratch);
    throw;
  }
}

std::optional<Replay> take_replay_waiting_for(const ExternalEvent* event) {
  Recorder& recorder = Recorder::get();
  const auto lock = recorder.editing();
  const auto found = std::ranges::find(recorder.paused, event, [](const Replay& replay) {
    return std::get<Graph::Node::Wait>(replay.graph->nodes[replay.next].work).get();
  });
  if (found == recorder.paused.end()) {
    return std::nullopt;
  }
  Replay replay = std::move(*found);
  recorder.paused.erase(found);
  capture::set_paused(*replay.stream, false);
  return replay;
}

const Stream& current_stream() { return Stream::current(runtime::checked_card(-1)); }

}  // namespace

void ExternalEvent::record(const Stream& stream) {
  if (capture::on(stream) != capture::kNone) {
    return save(stream, [self = shared_from_this()] { self->record(current_stream()); });
  }
  is_set_ = true;
  while (std::optional<Replay> replay = is_set_ ? take_replay_waiting_for(this) : std::nullopt) {
    advance(*std::move(replay));
  }
}

void ExternalEvent::wait(const Stream& stream) {
  if (capture::on(stream) != capture::kNone) {
    return Recorder::get().add(stream, shared_from_this());
  }
  TORCH_CHECK_NOT_IMPLEMENTED(is_set_,
                              "Outside a graph, waiting for an ExternalEvent that has not "
                              "been recorded is not simulated.");
}

void ExternalEvent::reset(const Stream& stream) {
  if (capture::on(stream) != capture::kNone) {
    return save(stream, [self = shared_from_this()] { self->is_set_ = false; });
  }
  is_set_ = false;
}

void Graph::begin_capture(std::vector<std::string> updatable_ops) {
  TORCH_CHECK(
      origin == nullptr,
      "This NPUGraph instance already owns a captured graph. To capture a new graph, create "
      "a new instance.");
  const Stream& stream = current_stream();
  TORCH_CHECK(stream.id != 0, "NPU graphs must be captured on a non-default stream.");
  const auto lock = Recorder::get().editing();
  const capture::Id id = capture::begin(stream);
  Recorder::get().recordings.emplace(
      id, Recording{shared_from_this(), Places(id), std::move(updatable_ops)});
  origin = &stream;
}

void Graph::end_capture() {
  TORCH_CHECK(origin != nullptr && !is_captured_, "capture_end() called before capture_begin().");
  TORCH_CHECK(&current_stream() == origin, "Capture must end on the same stream it began on.");
  const auto lock = Recorder::get().editing();
  Recorder::get().recordings.erase(capture::on(*origin));
  is_captured_ = capture::end(*origin);
  if (!is_captured_) {
    origin = nullptr;
    nodes.clear();
    updatables.clear();
  }
  TORCH_CHECK(
      is_captured_,
      "NPU function error, error code is 107025: capture model contains a stream that was "
      "not joined to the original stream. Before the capture ends, have its stream wait for "
      "each that it forked, with wait_stream.");
  mark_last_uses(nodes);
}

void Graph::replay() {
  TORCH_CHECK(is_captured_, "Called NPUGraph::replay without a preceding successful capture.");
  const Stream& stream = Stream::current(origin->card);
  TORCH_CHECK(
      capture::on(stream) == capture::kNone,
      "A graph cannot be replayed on a stream that is being captured: error code is 107027.");
  {
    const auto lock = Recorder::get().editing();
    TORCH_CHECK_NOT_IMPLEMENTED(
        std::ranges::none_of(Recorder::get().paused,
                             [&](const Replay& other) {
                               return other.stream == &stream || other.graph.get() == this;
                             }),
        "Queuing a replay behind one that waits for an ExternalEvent is not simulated. Record the "
        "event first.");
  }
  advance({shared_from_this(), &stream});
}

void begin_task_group(const Stream& stream) {
  const auto lock = Recorder::get().editing();
  Recording& recording = Recorder::get().recording_of(stream);
  TORCH_CHECK(!recording.open_group, "A task group is already open.");
  recording.open_group = std::make_shared<TaskGroup>();
  Recorder::get().add(stream, recording.open_group);
}

std::shared_ptr<TaskGroup> end_task_group(const Stream& stream) {
  const auto lock = Recorder::get().editing();
  Recording& recording = Recorder::get().recording_of(stream);
  TORCH_CHECK(recording.open_group, "graph_task_group_end needs a graph_task_group_begin.");
  return std::exchange(recording.open_group, nullptr);
}

void begin_task_update(const Stream& stream, std::shared_ptr<TaskGroup> group) {
  TORCH_CHECK(group, "graph_task_update_begin needs the handle from graph_task_group_end.");
  TORCH_CHECK(capture::on(stream) == capture::kNone,
              "A task cannot be updated on a stream that is being captured.");
  const auto lock = Recorder::get().editing();
  Recorder::get().updates[&stream] = {std::move(group)};
}

void end_task_update(const Stream& stream) {
  const auto lock = Recorder::get().editing();
  const auto update = Recorder::get().updates.extract(&stream);
  TORCH_CHECK(update, "graph_task_update_end needs a graph_task_update_begin.");
  auto& [group, launches] = update.mapped();
  TORCH_CHECK(launches.size() == group->size(), "An update must launch as many ops as its group, ",
              group->size(), ", but launched ", launches.size(), ".");
  *group = std::move(launches);
}

void save(const launch::Launch& launch, op::Kernel kernel) {
  Recorder::get().save(launch, std::move(kernel), /*composed=*/false);
}

void save(const Stream& stream, std::function<void()> work) {
  Recorder::get().add(stream, std::move(work));
}

}  // namespace npu_sim::graph
