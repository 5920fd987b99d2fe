// Lets native kernels inherit ATen's own checks, type promotion and output strides.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>

#include <array>

namespace npu_sim::ops {

// Where the functional, in-place or out= form of an op puts its one or two results.
struct Outputs {
  Outputs(const c10::OperatorHandle& op, const c10::Stack& stack) {
    const auto& arguments = op.schema().arguments();
    in_place = arguments[0].alias_info() != nullptr;
    size_t count = 0;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].alias_info() != nullptr) {
        tensors.at(count++) = stack[i].toTensor();
      }
    }
    given = count != 0;
  }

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

  void return_on(c10::Stack& stack) {
    stack.clear();
    for (at::Tensor& tensor : tensors) {
      if (tensor.defined()) {
        stack.emplace_back(std::move(tensor));
      }
    }
  }

  std::array<at::Tensor, 2> tensors;
  bool given;
  bool in_place;
};

// `Meta` is one of at::meta::structured_*. Call meta(...) on this, then compute.
template <class Meta>
class Structured final : public Meta {
 public:
  explicit Structured(Outputs& outputs) : outputs_(outputs) {}

  void set_output_raw_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                              at::TensorOptions options) override {
    outputs_.prepare(index, sizes, strides, options);
    if constexpr (std::is_base_of_v<at::TensorIteratorBase, Meta>) {
      Meta::set_output_raw_strided(index, sizes, strides, options);
    }
  }

  const at::Tensor& maybe_get_output(int64_t index) override { return outputs_.tensors[index]; }

 private:
  Outputs& outputs_;
};

}  // namespace npu_sim::ops
