#pragma once

#include <pybind11/pybind11.h>

namespace npu_sim::python {

void bind_distributed(const pybind11::module_& module);

}  // namespace npu_sim::python
