#pragma once

#include <pybind11/pybind11.h>

namespace npu_sim::python {

// What only our own tests use.
void bind_testing(pybind11::module_& module);

}  // namespace npu_sim::python
