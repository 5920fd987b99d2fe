#include "python/graph.h"

#include <torch/csrc/Exceptions.h>

#include "graph/graph.h"

namespace npu_sim::python {
namespace {

namespace py = pybind11;
using graph::ExternalEvent;
using graph::Graph;
using runtime::Stream;

struct TaskGroupHandle {
  std::shared_ptr<graph::TaskGroup> group;
};

// Replays run without the GIL, since one may wait for other ranks.
template <class Function>
auto unlocked(Function function) {
  return torch::wrap_pybind_function_no_gil(std::move(function));
}

using Lengths = std::variant<at::Tensor, std::vector<int64_t>>;

void update(Graph& self, size_t index, const std::map<std::string, Lengths>& values,
            c10::Stream stream) {
  const Graph::Updatable& updatable = self.updatables.at(index);
  graph::SavedLaunch& call = updatable.call->front();
  for (const auto& [name, lengths] : values) {
    // As in torch_npu, one dict may serve several ops, and each takes the names that it has.
    if (const auto position = call.op().handle.schema().argumentIndexWithName(name)) {
      const bool takes_tensor = call.op().arguments[*position].holds_tensors();
      TORCH_CHECK_TYPE(takes_tensor == std::holds_alternative<at::Tensor>(lengths), name,
                       " must be ", takes_tensor ? "a tensor" : "a list of integers");
      call.replace(*position, std::visit([](const auto& x) { return c10::IValue(x); }, lengths));
    }
  }
  updatable.updated->record(Stream::of(stream));
}

template <void (ExternalEvent::*kMethod)(const Stream&)>
void on_stream(ExternalEvent& event, c10::Stream stream) {
  (event.*kMethod)(Stream::of(stream));
}

}  // namespace

void bind_graphs(py::module_& module) {
  py::class_<Graph, std::shared_ptr<Graph>>(module, "Graph")
      .def(py::init<>())
      .def("begin_capture", unlocked([](Graph& self, const std::vector<std::string>& updatable) {
             self.begin_capture(updatable);
           }))
      .def("end_capture", unlocked([](Graph& self) { self.end_capture(); }))
      .def("replay", unlocked([](Graph& self) { self.replay(); }))
      .def("update", unlocked(update))
      .def_property_readonly("is_captured", &Graph::is_captured)
      .def_property_readonly("updatable_calls",
                             [](const Graph& self) { return self.updatables.size(); });
  py::class_<ExternalEvent, std::shared_ptr<ExternalEvent>>(module, "ExternalEvent")
      .def(py::init<>())
      .def("record", unlocked(on_stream<&ExternalEvent::record>))
      .def("wait", unlocked(on_stream<&ExternalEvent::wait>))
      .def("reset", unlocked(on_stream<&ExternalEvent::reset>));

  const py::class_<TaskGroupHandle> handle(module, "TaskGroup");
  module.def("is_captured", unlocked([](c10::Stream stream) {
               return runtime::capture::on(Stream::of(stream)) != runtime::capture::kNone;
             }));
  module.def("begin_task_group",
             unlocked([](c10::Stream stream) { graph::begin_task_group(Stream::of(stream)); }));
  module.def("end_task_group", unlocked([](c10::Stream stream) {
               return TaskGroupHandle{graph::end_task_group(Stream::of(stream))};
             }));
  module.def("begin_task_update", unlocked([](c10::Stream stream, const TaskGroupHandle& task) {
               graph::begin_task_update(Stream::of(stream), task.group);
             }));
  module.def("end_task_update",
             unlocked([](c10::Stream stream) { graph::end_task_update(Stream::of(stream)); }));
}

}  // namespace npu_sim::python
