// Lets native kernels inherit ATen's own checks, type promotion and output strides.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/Resize.h>

#include <array>

#include "compat/structured.h"
#include "kernels/loop_nest.h"
#include "op/registry.h"

namespace npu_sim::aten {

// Spares a tiny op the copy that a braced list would make.
inline op::Results only(at::Tensor result) {
  op::Results results;
  results.emplace_back(std::move(result));
  return results;
}

// Whether TensorIterator would write to `output` as it is, with nothing to resize or complain of.
// Building one is half the time of a tiny op.
inline bool is_obviously_writable(const at::TensorBase& output, kernels::Inputs inputs) {
  const auto fills = [&](const at::TensorBase* input) { return input->sizes() == output.sizes(); };
  const auto fits = [&](const at::TensorBase* input) {
    return input->is_same(output) ||
           (!input->is_alias_of(output) && at::is_expandable_to(input->sizes(), output.sizes()));
  };
  return output.is_non_overlapping_and_dense() && std::ranges::any_of(inputs, fills) &&
         std::ranges::all_of(inputs, fits);
}

// Where the functional, in-place or out= form of an op puts its one or two results.
struct Outputs {
  explicit Outputs(const op::Args& args)
      : tensors{args.destination(0), args.destination(1)},
        given(tensors[0].defined()),
        in_place(args.op.arguments[0].written) {}

  // Allocates, resizes or checks one output, with the errors of ATen's generated wrappers.
  void prepare(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
               const at::TensorOptions& options) {
    at::Tensor& tensor = tensors[index];
    if (!given) {
      tensor = strides.empty() ? at::detail::empty_cpu(sizes, options)
                               : at::detail::empty_strided_cpu(sizes, strides, options);
    } else if (in_place) {
      TORCH_CHECK(options.dtype() == tensor.dtype(), "Bad in-place call: input tensor dtype ",
                  tensor.dtype(), " and output tensor dtype ", options.dtype(), " should match");
      TORCH_CHECK(sizes == tensor.sizes(), "Bad in-place call: input tensor size ", tensor.sizes(),
                  " and output tensor size ", sizes, " should match");
    } else {
      TORCH_CHECK(options.dtype() == tensor.dtype(), "Expected out tensor to have dtype ",
                  options.dtype(), ", but got ", tensor.dtype(), " instead");
      if (!at::native::resize_output(tensor, sizes)) {
        return;
      }
      if (!strides.empty()) {
        tensor.as_strided_(sizes, strides);
      } else if (const auto format = options.memory_format_opt()) {
        tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
      }
    }
  }

  op::Results take() {
    op::Results results;
    for (at::Tensor& tensor : tensors) {
      if (tensor.defined()) {
        results.emplace_back(std::move(tensor));
      }
    }
    return results;
  }

  std::array<at::Tensor, 2> tensors;
  bool given;
  bool in_place;
};

// `Meta` is one of at::meta::structured_*. Call meta(...) on this, then compute.
template <class Meta>
class Structured final : public compat::Structured<Meta> {
 public:
  explicit Structured(Outputs& outputs) : outputs_(outputs) {}

  void prepare_output(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                      const at::TensorOptions& options) override {
    outputs_.prepare(index, sizes, strides, options);
  }

  const at::Tensor& maybe_get_output(int64_t index) override { return outputs_.tensors[index]; }

 private:
  Outputs& outputs_;
};

}  // namespace npu_sim::aten
