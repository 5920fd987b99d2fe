#pragma once

#include <torch/csrc/utils/pybind.h>

namespace npu_sim::python {

void bind_graphs(pybind11::module_& module);

}  // namespace npu_sim::python
