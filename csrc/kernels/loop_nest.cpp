#include "kernels/loop_nest.h"

#include <ATen/TensorIterator.h>

#include <algorithm>
#include <bit>

#include "kernels/join_axes.h"

namespace npu_sim::kernels {
namespace {

char* readable(const void* data) { return static_cast<char*>(const_cast<void*>(data)); }

}  // namespace

void LoopNest::simplify() {
  std::ranges::sort(dims, {}, [](const Dim& dim) { return dim.strides[0]; });
  join_axes(dims, [](const Dim& inner, const Dim& outer) {
    return std::ranges::equal(inner.strides, outer.strides, {},
                              [&](int64_t stride) { return stride * inner.size; });
  });
  dims.resize(std::max<size_t>(dims.size(), 1), Dim{.size = 1, .strides = {1, 1}});
}

LoopNest LoopNest::of(const at::TensorIteratorBase& iterator) {
  LoopNest nest{.inputs = iterator.ninputs(),
                .output_bytes = iterator.element_size(0),
                .input_bytes = iterator.element_size(1)};
  for (int dim = 0; dim < std::max(iterator.ndim(), 1); ++dim) {
    nest.dims.push_back({.size = iterator.ndim() == 0 ? 1 : iterator.shape()[dim], .strides = {}});
  }
  for (int slot = 0; slot <= nest.inputs; ++slot) {
    nest.data[slot] = static_cast<char*>(iterator.data_ptr(slot));
    const int shift = std::countr_zero<uint64_t>(slot == 0 ? nest.output_bytes : nest.input_bytes);
    for (int dim = 0; dim < iterator.ndim(); ++dim) {
      nest.dims[dim].strides[slot] = iterator.strides(slot)[dim] >> shift;
    }
  }
  return nest;
}

LoopNest LoopNest::of(const at::TensorBase& output, Inputs inputs) {
  LoopNest nest{.output_bytes = output.element_size(),
                .input_bytes = inputs[0]->element_size(),
                .data = {static_cast<char*>(output.mutable_data_ptr())}};
  bool flat = true;
  for (const at::TensorBase* input : inputs) {
    nest.data[++nest.inputs] = readable(input->const_data_ptr());
    flat = flat && input->numel() == output.numel() &&
           (output.is_contiguous() ? input->is_contiguous() : input->strides() == output.strides());
  }
  if (flat) {
    nest.dims.push_back({output.numel(), {1, 1, nest.inputs > 1 ? 1 : 0, nest.inputs > 2 ? 1 : 0}});
    return nest;
  }
  const at::IntArrayRef sizes = output.sizes();
  for (size_t from_end = 1; from_end <= sizes.size(); ++from_end) {
    if (sizes.end()[-from_end] == 1) {
      continue;
    }
    Dim& dim = nest.dims.emplace_back();
    dim.size = sizes.end()[-from_end];
    dim.strides[0] = output.strides().end()[-from_end];
    for (size_t i = 0; i < inputs.size(); ++i) {
      const at::IntArrayRef own = inputs[i]->sizes();
      const bool varies = from_end <= own.size() && own.end()[-from_end] != 1;
      dim.strides[i + 1] = varies ? inputs[i]->strides().end()[-from_end] : 0;
    }
  }
  nest.simplify();
  return nest;
}

LoopNest LoopNest::over(const at::TensorBase& tensor, bool in_place) {
  char* data = readable(in_place ? tensor.mutable_data_ptr() : tensor.const_data_ptr());
  LoopNest nest{.inputs = 1,
                .output_bytes = in_place ? tensor.element_size() : 0,
                .input_bytes = tensor.element_size(),
                .data = {in_place ? data : nullptr, data}};
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const int64_t size = tensor.sizes()[dim];
    if (const int64_t stride = tensor.strides()[dim]; size == 0 || (stride != 0 && size > 1)) {
      nest.dims.push_back({.size = size, .strides = {stride, stride}});
    }
  }
  nest.simplify();
  return nest;
}

void LoopNest::add_constant(const void* value) { data[++inputs] = readable(value); }

}  // namespace npu_sim::kernels
