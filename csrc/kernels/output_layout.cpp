#include "kernels/output_layout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include <algorithm>

namespace npu_sim::kernels {
namespace {

using at::IntArrayRef;
using at::TensorBase;

// Whether the strides put all dims in one strict order, which no other operand can then change.
bool decides_layout(const TensorBase& tensor) {
  const IntArrayRef strides = tensor.strides();
  return tensor.numel() != 0 && std::ranges::all_of(strides, [&](int64_t stride) {
           return stride != 0 && std::ranges::count(strides, stride) == 1;
         });
}

// A dense tensor with its dims in the order that `tensor` decides.
TensorBase empty_in_order_of(const TensorBase& tensor, c10::ScalarType dtype) {
  const IntArrayRef strides = tensor.strides();
  at::DimVector dense(strides.size(), 1);
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    for (size_t other = 0; other < strides.size(); ++other) {
      dense[dim] *= strides[other] < strides[dim] ? tensor.sizes()[other] : 1;
    }
  }
  return at::detail::empty_strided_cpu(tensor.sizes(), dense, dtype);
}

// Whether the tensor, broadcast to `shape`, gives no reason to reorder any two dims.
bool is_row_major(const TensorBase& tensor, IntArrayRef shape) {
  std::pair<int64_t, int64_t> faster{0, 0};
  for (int64_t from_end = 1; from_end <= tensor.dim(); ++from_end) {
    const std::pair dim(tensor.strides().end()[-from_end], tensor.sizes().end()[-from_end]);
    if (dim.first != 0 && dim.second == shape.end()[-from_end] &&
        dim < std::exchange(faster, dim)) {
      return false;
    }
  }
  return true;
}

}  // namespace

TensorBase empty_like(const TensorBase& tensor, c10::ScalarType dtype) {
  if (tensor.is_non_overlapping_and_dense()) {
    return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), dtype);
  }
  if (decides_layout(tensor)) {
    return empty_in_order_of(tensor, dtype);
  }
  return at::detail::empty_strided_cpu(
      tensor.sizes(), at::infer_dense_strides(tensor.sizes(), tensor.strides()), dtype);
}

std::optional<TensorBase> obvious_output(Inputs inputs, c10::ScalarType dtype) {
  const TensorBase& first = *inputs[0];
  const auto all = [&](auto holds) {
    return std::ranges::all_of(inputs, [&](const TensorBase* input) { return holds(*input); });
  };
  const auto like_first = [&](const TensorBase& x) {
    return &x == &first || x.sizes() == first.sizes();
  };
  if (all(like_first)) {
    constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;
    if (all([](const TensorBase& x) { return x.is_contiguous(); })) {
      return at::detail::empty_cpu(first.sizes(), dtype);
    }
    if (all([](const TensorBase& x) { return x.is_contiguous(kChannelsLast); })) {
      return at::detail::empty_cpu(first.sizes(), dtype, /*pin_memory=*/false, kChannelsLast);
    }
    if (first.is_non_overlapping_and_dense() &&
        all([&](const TensorBase& x) { return x.strides() == first.strides(); })) {
      return empty_like(first, dtype);
    }
  }
  at::DimVector shape(first.sizes());
  for (const TensorBase* input : inputs.slice(1)) {
    if (!at::is_expandable_to(input->sizes(), shape)) {
      shape = at::infer_size_dimvector(shape, input->sizes());
    }
  }
  if (all([&](const TensorBase& x) { return x.numel() != 0 && is_row_major(x, shape); })) {
    return at::detail::empty_cpu(shape, dtype);
  }
  if (first.sizes() == IntArrayRef(shape) && decides_layout(first)) {
    return empty_in_order_of(first, dtype);
  }
  return std::nullopt;
}

bool is_obviously_writable(const TensorBase& output, Inputs inputs) {
  const auto fills = [&](const TensorBase* input) { return input->sizes() == output.sizes(); };
  const auto fits = [&](const TensorBase* input) {
    return input->is_same(output) ||
           (!input->is_alias_of(output) && at::is_expandable_to(input->sizes(), output.sizes()));
  };
  return output.is_non_overlapping_and_dense() && std::ranges::any_of(inputs, fills) &&
         std::ranges::all_of(inputs, fits);
}

}  // namespace npu_sim::kernels
