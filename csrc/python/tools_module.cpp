// npu_sim_tools._native: the tables and parsers, for code that must not import torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "chip/op_records.h"
#include "chip/settings.h"

namespace py = pybind11;
namespace chip = npu_sim::chip;

PYBIND11_MODULE(_native, module) {
  module.attr("BUILT_FOR_TORCH") = NPU_SIM_TORCH_VERSION;
  module.attr("MAX_CARDS") = chip::kMaxCards;

  py::class_<chip::Family>(module, "Family")
      .def_readonly("name", &chip::Family::name)
      .def_property_readonly(
          "has_saturation_mode",
          [](const chip::Family& f) { return f.modes != chip::Modes::kInfNanOnly; })
      .def_property_readonly(
          "has_inf_nan_mode",
          [](const chip::Family& f) { return f.modes != chip::Modes::kSaturationOnly; })
      .def_readonly("saturates_fp32", &chip::Family::saturates_fp32)
      .def_readonly("bf16", &chip::Family::bf16)
      .def_readonly("fp8", &chip::Family::fp8)
      .def_readonly("foreach_default", &chip::Family::foreach_default)
      .def_readonly("aclnn_only", &chip::Family::aclnn_only)
      .def_readonly("hf32_bits", &chip::Family::hf32_bits)
      .def_readonly("jit_compile_default", &chip::Family::jit_compile_default);

  py::class_<chip::Chip>(module, "Chip")
      .def_readonly("name", &chip::Chip::name)
      .def_readonly("soc_version", &chip::Chip::soc_version)
      .def_readonly("family", &chip::Chip::family)
      .def_readonly("cube_cores", &chip::Chip::cube_cores)
      .def_readonly("vector_cores", &chip::Chip::vector_cores)
      .def_readonly("l2_mib", &chip::Chip::l2_mib)
      .def_property_readonly("memory", &chip::Chip::memory_or_assumed)
      .def_property_readonly("memory_is_assumed", [](const chip::Chip& c) { return !c.memory; });

  const auto to_list = [](auto rows) { return std::vector(rows.begin(), rows.end()); };
  module.def("all_chips", [=] { return to_list(chip::all_chips()); });
  module.def("all_op_records", [] {
    py::dict records;
    for (const chip::OpRecord& record : chip::all_op_records()) {
      py::list facts;
      for (const auto& [fact, words] : record.entries) {
        facts.append(py::make_tuple(chip::name_of(fact), words));
      }
      records[py::cast(record.op)] = facts;
    }
    return records;
  });
  module.def("dtypes_in", chip::dtypes_in);
  module.def("find_chip", chip::find_chip);
  module.def("parse_card_count", chip::parse_card_count);
  module.def("parse_memory", chip::parse_memory);
}
