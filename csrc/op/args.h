// What a kernel is given: one call's arguments, by the names in the op's schema.
#pragma once

#include <ATen/core/Tensor.h>

#include "op/spec.h"

namespace npu_sim::op {

using at::Tensor;

// A 16-bit float tensor in fp32. Undefined tensors and other dtypes pass through.
inline Tensor widened(const Tensor& tensor) {
  const bool narrow = tensor.defined() && c10::isReducedFloatingType(tensor.scalar_type());
  return narrow ? tensor.to(at::kFloat) : tensor;
}

class Args {
 public:
  Args(const Spec& spec, c10::Stack& stack, c10::DeviceIndex index)
      : op(spec), values(stack), card(index) {}

  const c10::IValue& operator[](std::string_view name) const {
    const size_t position = op.position_of(name);
    seen_ |= uint64_t{1} << position % 64;
    return values[position];
  }

  // Undefined for None.
  [[nodiscard]] const Tensor& tensor(std::string_view name) const {
    const c10::IValue& value = (*this)[name];
    return value.isTensor() ? value.toTensor() : kNone;
  }
  [[nodiscard]] Tensor wide(std::string_view name) const { return widened(tensor(name)); }

  // Also checks that it is fp16, bf16 or fp32.
  [[nodiscard]] const Tensor& floats(std::string_view name) const;

  // And that it has this shape.
  [[nodiscard]] const Tensor& shaped(std::string_view name, at::IntArrayRef shape) const {
    require(floats(name).sizes() == shape, name, " must have the shape ", shape, ", but has ",
            tensor(name).sizes());
    return tensor(name);
  }

  [[nodiscard]] int64_t integer(std::string_view name) const { return (*this)[name].toInt(); }
  [[nodiscard]] double real(std::string_view name) const { return (*this)[name].toDouble(); }
  [[nodiscard]] bool flag(std::string_view name) const { return (*this)[name].toBool(); }

  // The vendor passes some dtypes as integers, and has more of them than PyTorch.
  [[nodiscard]] std::optional<at::ScalarType> dtype(std::string_view name) const;

  // `result`, rounded to the dtype of an argument. An undefined one passes through.
  [[nodiscard]] Tensor like(std::string_view name, const Tensor& result) const {
    return result.defined() ? result.to(tensor(name).scalar_type()) : result;
  }

  // For a `shapes` function: an empty result with the shape and dtype of an argument.
  [[nodiscard]] Tensor empty_like(std::string_view name) const {
    return tensor(name).new_empty_symint(tensor(name).sym_sizes());
  }

  // Where an in-place or out= form puts a result. Undefined for the functional form.
  [[nodiscard]] Tensor destination(size_t result = 0) const {
    const auto position = result < op.returned.size() ? op.returned[result] : std::nullopt;
    return position ? values[*position].toTensor() : Tensor();
  }

  // PyTorch's CPU kernel for this call. It uses up the arguments.
  Results run_on_cpu(c10::DispatchKey key = c10::DispatchKey::CPU) const;

  // How often that has run, for tests that an op is native.
  static int64_t cpu_kernel_calls();

  // For a call that makes no sense.
  template <class... Message>
  void require(bool holds, const Message&... message) const {
    TORCH_CHECK(holds, short_name(), ": ", message...);
  }
  void require_simulated(bool holds, const std::string& what) const;

  // An option that the kernel has not looked at must have its default, unless it is ignored here.
  void require_unseen_unset() const;
  void ignore(std::initializer_list<std::string_view> options) const;

  [[nodiscard]] std::string_view short_name() const;

  const Spec& op;
  c10::Stack& values;
  const c10::DeviceIndex card;

  // A kernel whose record says `selects` must saturate results of these dtypes as it writes them.
  runtime::DtypeSet saturates = 0;

  // A kernel clears this if it knows that it has written no Inf or NaN.
  mutable bool may_overflow = true;

 private:
  static inline const Tensor kNone;
  mutable uint64_t seen_ = 0;
};

}  // namespace npu_sim::op
