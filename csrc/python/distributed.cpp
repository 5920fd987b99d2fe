// torch_npu._C._distributed_c10d.ProcessGroupHCCL, with the vendor's names.
#include "python/distributed.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "distributed/group.h"
#include "runtime/rules.h"

namespace npu_sim::python {
namespace {

namespace py = pybind11;
using distributed::Hccl;
using distributed::HcclOptions;
using std::chrono::milliseconds;
using Unlocked = py::call_guard<py::gil_scoped_release>;

// Torch ships no headers for Gloo, so Python has to make it.
c10::intrusive_ptr<Hccl> connect(const py::object& store, int rank, int size,
                                 const HcclOptions& options) {
  auto [gloo, sockets] =
      py::module_::import("torch_npu_sim._transport")
          .attr("connect")(store, rank, size, options.timeout)
          .cast<std::pair<c10::intrusive_ptr<c10d::Backend>, std::vector<int>>>();
  auto links = sockets.empty() ? nullptr : std::make_shared<distributed::Links>(std::move(sockets));
  auto group = c10::make_intrusive<Hccl>(std::move(gloo), std::move(links), options);
  distributed::remember_group(group);
  return group;
}

distributed::WorkPtr batch_isend_irecv(Hccl& group, const std::vector<std::string>& kinds,
                                       const distributed::Tensors& tensors,
                                       const std::vector<int>& peers) {
  TORCH_CHECK(kinds.size() == tensors.size() && kinds.size() == peers.size(),
              "batch_isend_irecv needs a tensor and a rank for each operation");
  for (const std::string& kind : kinds) {
    TORCH_CHECK(kind == "isend" || kind == "irecv", "Expected isend or irecv, but got ", kind);
  }
  group.startCoalescing();
  for (size_t i = 0; i < kinds.size(); ++i) {
    distributed::Tensors one{tensors[i]};
    kinds[i] == "isend" ? group.send(one, peers[i], 0) : group.recv(one, peers[i], 0);
  }
  return group.endCoalescing();
}

}  // namespace

void bind_distributed(const py::module_& module) {
  py::module_::import("torch.distributed");  // It binds the base classes.
  py::class_<Hccl, c10d::Backend, c10::intrusive_ptr<Hccl>> group(module, "ProcessGroupHCCL");

  py::class_<HcclOptions, c10d::Backend::Options, c10::intrusive_ptr<HcclOptions>>(group, "Options")
      .def(py::init<>())
      .def_readwrite("op_timeout", &HcclOptions::op_timeout)
      .def_readwrite("is_high_priority_stream", &HcclOptions::is_high_priority_stream)
      .def_readwrite("global_ranks_in_group", &HcclOptions::global_ranks)
      .def_readwrite("hccl_config", &HcclOptions::config)
      .def_readwrite("group_id", &HcclOptions::group_id);

  group.def(py::init(&connect))
      .def(py::init([](const py::object& store, int rank, int size, milliseconds timeout) {
             HcclOptions options;
             options.timeout = timeout;
             return connect(store, rank, size, options);
           }),
           py::arg("store"), py::arg("rank"), py::arg("size"),
           py::arg("timeout") = kBackendDefaultTimeout)
      .def_property_readonly("options",
                             [](const Hccl& self) {
                               return c10::static_intrusive_pointer_cast<HcclOptions>(self.options);
                             })
      .def(
          "_set_default_timeout",
          [](Hccl& self, milliseconds timeout) { self.options->timeout = timeout; },
          py::arg("timeout"))
      .def(
          "get_hccl_comm_name",
          [](Hccl& self, int rank, bool makes) {
            TORCH_CHECK(rank >= 0, "Invalid rank ", rank);
            return self.communicators().name(makes);
          },
          py::arg("rankid"), py::arg("init_comm") = true)
      .def("_set_hccl_comm_name",
           [](Hccl& self, const std::string& name) { self.communicators().choose_name(name); })
      .def("abort_hccl_comm",
           [](Hccl& self, const py::object& /*reason*/) { self.communicators().clear(); })
      .def("batch_isend_irecv", batch_isend_irecv, Unlocked())
      .def("all_gather_into_tensor_uneven", &Hccl::all_gather_uneven, py::arg("output"),
           py::arg("input"), py::arg("output_split_sizes") = Hccl::Sizes(),
           py::arg("opts") = c10d::AllgatherOptions(), Unlocked())
      .def("reduce_scatter_tensor_uneven", &Hccl::reduce_scatter_uneven, py::arg("output"),
           py::arg("input"), py::arg("input_split_sizes") = Hccl::Sizes(),
           py::arg("opts") = c10d::ReduceScatterOptions(), Unlocked());

  py::module_::import("atexit").attr("register")(py::cpp_function([] {
    const py::gil_scoped_release unlocked;
    if (!runtime::in_bad_fork()) {
      distributed::finish_collectives();
    }
  }));
}

}  // namespace npu_sim::python
