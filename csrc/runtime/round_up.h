#pragma once

#include <cstddef>

namespace npu_sim::runtime {

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace npu_sim::runtime
