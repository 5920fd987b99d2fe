// The listener behind torch_npu_sim.trace(). It adds to each finding where in the program it arose.
#include "python/trace.h"

#include <ATen/SequenceNumber.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/utils/pybind.h>

#include <unordered_map>

#include "op/listener.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/memory/allocator.h"
#include "trace/masked_steps.h"

namespace npu_sim::python {
namespace {

namespace py = pybind11;

// Whose code a source file is.
enum class Owner : uint8_t { kUser, kLibrary, kTorch, kSimulator };

struct Line {
  PyObject* file = nullptr;  // Kept alive by Tracer::owners_.
  int number = 0;

  [[nodiscard]] py::object to_python() const {
    return file == nullptr ? py::object(py::none()) : py::make_tuple(py::handle(file), number);
  }
};

struct Site {
  Line user;
  Line library;
  int module = -1;
};

// Where the work that this thread runs for another was launched.
thread_local std::optional<std::pair<Site, bool>> handed_over;
thread_local int current_module = -1;
thread_local uint64_t next_unseen_node = 0;

// Members are guarded by the GIL, except the peaks.
class Tracer final : public op::Listener {
 public:
  static Tracer& instance() {
    static auto* const tracer = new Tracer;
    return *tracer;
  }

  void start(py::function sink, py::function owner_of) {
    sink_ = std::move(sink);
    owner_of_ = std::move(owner_of);
    forward_sites_.resize(kForwardSites);
    next_unseen_node = at::sequence_number::peek();
    seen_fp16_ = false;
    op::add_listener(this);
  }

  // Autograd makes a node just before its op's kernel runs. Two lines are noted for each, in a ring
  // so that memory stays flat.
  void on_launch(const launch::Launch& /*launch*/) override {
    ++launches_;
    trace::settle_finished_formula();
    const uint64_t end = at::sequence_number::peek();
    const uint64_t begin = std::exchange(next_unseen_node, end);
    if (begin >= end) {
      return;
    }
    const py::gil_scoped_acquire gil;
    const Site site = locate();
    const uint64_t thread = at::RecordFunction::currentThreadId();
    for (uint64_t node = end - std::min<uint64_t>(end - begin, kForwardSites); node < end; ++node) {
      forward_site(node, thread) = {node, thread, site};
    }
  }

  void on_finish(const launch::Launch& launch) override { trace::follow_non_finite_values(launch); }

  bool on_finding(const op::Finding& finding) override {
    const auto [site, backward] = handed_over ? *handed_over : origin();
    const auto stops = [this, finding, site, backward] {
      const py::gil_scoped_acquire gil;
      return sink_(finding, site.user.to_python(), site.library.to_python(), site.module, backward)
          .is(py::bool_(true));
    };
    const bool may_be_masked = finding.kind == op::Finding::Kind::kOverflow && !finding.saturated;
    return (may_be_masked && trace::hold_for_formula(stops)) || !stops();
  }

  std::function<std::shared_ptr<void>()> on_hand_over() override {
    return [from = origin()] {
      handed_over = from;
      return std::shared_ptr<void>(nullptr, [](void*) { handed_over.reset(); });
    };
  }

  // Once a model computes in fp16, its wider results are wide on purpose and no longer count.
  void on_peak(double magnitude, c10::ScalarType dtype) override {
    if (current_module == -1) {
      return;
    }
    const std::scoped_lock lock(runtime::fork_safe_mutex<Tracer>());
    if (dtype == c10::kHalf && !seen_fp16_.exchange(true)) {
      peaks_.clear();
    }
    if (dtype == c10::kHalf || !seen_fp16_) {
      double& peak = peaks_[current_module];
      peak = std::max(peak, magnitude);
    }
  }

  [[nodiscard]] int64_t launches() const { return launches_; }

  std::unordered_map<int, double> take_peaks() {
    const std::scoped_lock lock(runtime::fork_safe_mutex<Tracer>());
    return std::exchange(peaks_, {});
  }

 private:
  static constexpr size_t kForwardSites = size_t{1} << 16;

  struct ForwardSite {
    uint64_t node = 0;
    uint64_t thread = 0;
    Site site;
  };

  ForwardSite& forward_site(uint64_t node, uint64_t thread) {
    return forward_sites_[(node + thread * 4099) % kForwardSites];
  }

  // And whether that is in a backward pass, for which the forward's line is given.
  std::pair<Site, bool> origin() {
    const py::gil_scoped_acquire gil;
    const auto node = torch::autograd::get_current_node();
    const bool recomputing = c10::GradMode::is_enabled() && current_module != -1;
    if (node != nullptr && !recomputing) {
      const ForwardSite& forward = forward_site(node->sequence_nr(), node->thread_id());
      if (forward.node == node->sequence_nr() && forward.thread == node->thread_id()) {
        return {forward.site, true};
      }
    }
    return {locate(), node != nullptr};
  }

  Owner owner_of(PyObject* file) {
    if (const auto known = owners_.find(file); known != owners_.end()) {
      return known->second;
    }
    const auto owner = owner_of_(py::handle(file)).cast<Owner>();
    return owners_[py::handle(file).inc_ref().ptr()] = owner;
  }

  // The innermost line of the user's, and of a library below it. Torch's own is a last resort.
  Site locate() {
    Site site{.module = current_module};
    Line in_torch;
    auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (held && site.user.file == nullptr) {
      auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
      PyCodeObject* code = PyFrame_GetCode(frame);
      PyObject* file = code->co_filename;
      Py_DECREF(code);
      const Owner owner = owner_of(file);
      Line& line =
          owner == Owner::kUser ? site.user : (owner == Owner::kLibrary ? site.library : in_torch);
      if (owner != Owner::kSimulator && line.file == nullptr) {
        line = {file, PyFrame_GetLineNumber(frame)};
      }
      held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
    }
    site.library = site.library.file != nullptr ? site.library : in_torch;
    return site;
  }

  py::function sink_;
  py::function owner_of_;
  std::unordered_map<PyObject*, Owner> owners_;
  std::vector<ForwardSite> forward_sites_;
  std::unordered_map<int, double> peaks_;
  std::atomic<bool> seen_fp16_ = false;
  std::atomic<int64_t> launches_ = 0;
};

}  // namespace

void bind_trace(py::module_& module) {
  using Event = op::Finding;
  py::enum_<Owner>(module, "Owner")
      .value("USER", Owner::kUser)
      .value("LIBRARY", Owner::kLibrary)
      .value("TORCH", Owner::kTorch)
      .value("SIMULATOR", Owner::kSimulator);
  py::enum_<Event::Kind>(module, "EventKind")
      .value("OVERFLOW", Event::Kind::kOverflow)
      .value("SATURATED", Event::Kind::kSaturated)
      .value("REFUSED", Event::Kind::kRefused)
      .value("DOWNCAST", Event::Kind::kDowncast)
      .value("OUT_OF_MEMORY", Event::Kind::kOutOfMemory)
      .value("NON_FINITE_GRADIENTS", Event::Kind::kNonFiniteGradients)
      .value("SCALE_UPDATED", Event::Kind::kScaleUpdated);
  py::class_<Event>(module, "Event")
      .def_readonly("kind", &Event::kind)
      .def_readonly("op", &Event::op)
      .def_readonly("dtype", &Event::dtype)
      .def_readonly("shape", &Event::shape)
      .def_readonly("count", &Event::count)
      .def_readonly("saturated", &Event::saturated)
      .def_readonly("message", &Event::message)
      .def_property_readonly("input_range", [](const Event& event) {
        return event.input_range
                   ? std::optional(std::pair(event.input_range->low, event.input_range->high))
                   : std::nullopt;
      });

  module.def("start_tracing", [](py::function sink, py::function owner_of) {
    Tracer::instance().start(std::move(sink), std::move(owner_of));
  });
  module.def("traced_launches", [] { return Tracer::instance().launches(); });
  module.def("stop_tracing", [] { op::remove_listener(&Tracer::instance()); });
  module.def("set_current_module", [](int id) { current_module = id; });
  module.def("take_peaks", [] { return Tracer::instance().take_peaks(); });
  runtime::set_out_of_memory_listener([](const std::string& message) {
    op::report({.kind = Event::Kind::kOutOfMemory, .op = "allocation", .message = message});
  });
}

}  // namespace npu_sim::python
