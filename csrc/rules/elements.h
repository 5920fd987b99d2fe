// Looking at the elements of host tensors, without using memory in proportion to them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cmath>

#include "kernels/reduce.h"

namespace npu_sim::rules {

inline bool is_finite(kernels::Range range) {
  return std::isfinite(range.low) && std::isfinite(range.high);
}

// A tensor as the real, dense values that it holds. Undefined unless those are floats.
at::Tensor float_values(const at::Tensor& tensor);

bool has_non_finite(const at::Tensor& tensor);

// Of the finite elements. Not finite itself if there are none.
kernels::Range finite_range(const at::Tensor& values);

// Values at or below this are an intended mask.
double mask_ceiling(c10::ScalarType dtype);

// Sets of elements are uint8 tensors of 0 and 1, which ATen vectorises and bool it does not.
at::Tensor where_class(const at::Tensor& values, simd::FloatClass wanted);

// Calls visit(part) for pieces of `shape` that fit the cache. part(t) is t's share of that piece,
// for any tensor that broadcasts to `shape`.
using Part = c10::function_ref<at::Tensor(const at::Tensor&)>;
void for_each_piece(at::IntArrayRef shape, c10::function_ref<void(Part)> visit);

}  // namespace npu_sim::rules
