#pragma once

#include <cstddef>

namespace npu_sim::kernels {

// Drops axes of one element, and joins neighbours for which steps_as_one(inner, outer) holds.
template <class Axes, class Test>
void join_axes(Axes& axes, const Test& steps_as_one) {
  size_t count = 0;
  for (const auto axis : axes) {
    if (count != 0 && steps_as_one(axes[count - 1], axis)) {
      axes[count - 1].size *= axis.size;
    } else if (axis.size != 1) {
      axes[count++] = axis;
    }
  }
  axes.resize(count);
}

}  // namespace npu_sim::kernels
