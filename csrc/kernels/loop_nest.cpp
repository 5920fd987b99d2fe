#include "kernels/loop_nest.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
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

// Whether the strides put all dims in one strict order, which no other operand can then change.
bool decides_layout(const at::TensorBase& tensor) {
  const at::IntArrayRef strides = tensor.strides();
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (tensor.sizes()[dim] == 0 || strides[dim] == 0 ||
        std::ranges::count(strides, strides[dim]) > 1) {
      return false;
    }
  }
  return true;
}

// Dense strides in the order that the tensor decides.
at::DimVector closed_up_strides(const at::TensorBase& tensor) {
  const at::IntArrayRef strides = tensor.strides();
  at::DimVector dense(strides.size(), 1);
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    for (size_t other = 0; other < strides.size(); ++other) {
      dense[dim] *= strides[other] < strides[dim] ? tensor.sizes()[other] : 1;
    }
  }
  return dense;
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

bool all_fit_first(Inputs inputs) {
  return std::ranges::all_of(inputs, [&](const at::TensorBase* input) {
    return input->dtype() == inputs[0]->dtype() &&
           !input->unsafeGetTensorImpl()->is_wrapped_number() &&
           (input == inputs[0] || at::is_expandable_to(input->sizes(), inputs[0]->sizes()));
  });
}

at::TensorBase empty_like(const at::TensorBase& tensor, c10::ScalarType dtype) {
  if (tensor.is_non_overlapping_and_dense()) {
    return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), dtype);
  }
  if (decides_layout(tensor)) {
    return at::detail::empty_strided_cpu(tensor.sizes(), closed_up_strides(tensor), dtype);
  }
  return at::detail::empty_strided_cpu(
      tensor.sizes(), at::infer_dense_strides(tensor.sizes(), tensor.strides()), dtype);
}

std::optional<at::TensorBase> obvious_output(Inputs inputs, c10::ScalarType dtype) {
  const at::TensorBase& first = *inputs[0];
  const auto all_alike = [&](auto holds) {
    return std::ranges::all_of(inputs, [&](const at::TensorBase* input) {
      return (input == &first || input->sizes() == first.sizes()) && holds(*input);
    });
  };
  if (all_alike([](const at::TensorBase& input) { return input.is_contiguous(); })) {
    return at::detail::empty_cpu(first.sizes(), dtype);
  }
  constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;
  if (all_alike([](const at::TensorBase& input) { return input.is_contiguous(kChannelsLast); })) {
    return at::detail::empty_cpu(first.sizes(), dtype, /*pin_memory=*/false, kChannelsLast);
  }
  if (all_alike([&](const at::TensorBase& input) {
        return input.is_non_overlapping_and_dense() && input.strides() == first.strides();
      })) {
    return at::detail::empty_strided_cpu(first.sizes(), first.strides(), dtype);
  }
  if (decides_layout(first)) {
    return at::detail::empty_strided_cpu(first.sizes(), closed_up_strides(first), dtype);
  }
  return std::nullopt;
}

}  // namespace npu_sim::kernels
