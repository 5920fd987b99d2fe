#include "kernels/loop_nest.h"

#include <ATen/TensorIterator.h>

#include <algorithm>
#include <bit>

namespace npu_sim::kernels {
namespace {

using Dim = LoopNest::Dim;

char* readable(const void* data) { return static_cast<char*>(const_cast<void*>(data)); }

// Puts the dims in the memory order of slot 0, and joins neighbours that step as one in every slot.
void sort_and_coalesce(c10::SmallVector<Dim, 4>& dims) {
  std::ranges::sort(dims, {}, [](const Dim& dim) { return dim.strides[0]; });
  size_t count = 0;
  for (const Dim dim : dims) {
    const auto continues = [&](int64_t inner, int64_t outer) {
      return inner * dims[count - 1].size == outer;
    };
    if (count != 0 && std::ranges::equal(dims[count - 1].strides, dim.strides, continues)) {
      dims[count - 1].size *= dim.size;
    } else {
      dims[count++] = dim;
    }
  }
  dims.resize(std::max<size_t>(count, 1), Dim{.size = 1, .strides = {1, 1}});
}

}  // namespace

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
  bool flat = output.is_contiguous();
  for (const at::TensorBase* input : inputs) {
    nest.data[++nest.inputs] = readable(input->const_data_ptr());
    flat = flat && input->is_contiguous() && input->numel() == output.numel();
  }
  if (flat) {
    nest.dims.push_back({output.numel(), {1, 1, nest.inputs > 1 ? 1 : 0, nest.inputs > 2 ? 1 : 0}});
    return nest;
  }
  const at::IntArrayRef sizes = output.sizes();
  for (size_t from_end = 1; from_end <= sizes.size(); ++from_end) {
    Dim dim{.size = sizes.end()[-from_end], .strides = {output.strides().end()[-from_end]}};
    for (size_t i = 0; i < inputs.size(); ++i) {
      const at::IntArrayRef own = inputs[i]->sizes();
      const bool varies = from_end <= own.size() && own.end()[-from_end] != 1;
      dim.strides[i + 1] = varies ? inputs[i]->strides().end()[-from_end] : 0;
    }
    if (dim.size != 1) {
      nest.dims.push_back(dim);
    }
  }
  sort_and_coalesce(nest.dims);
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
  sort_and_coalesce(nest.dims);
  return nest;
}

void LoopNest::add_constant(const void* value) { data[++inputs] = readable(value); }

}  // namespace npu_sim::kernels
