// Boxing a tensor that Python also holds takes the GIL twice, which would be most of the cost of a
// tiny op. These values hold no reference.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

namespace npu_sim::launch {

template <class Argument>
c10::IValue lend(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, at::Tensor>) {
    return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(
        argument.unsafeGetTensorImpl()));
  } else if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>) {
    return argument ? lend(*argument) : c10::IValue();
  } else {
    return argument;
  }
}

// Before values from lend() are destroyed.
inline void end_loans(std::span<c10::IValue> values) {
  for (c10::IValue& value : values) {
    if (value.isTensor()) {
      value.toTensor().unsafeReleaseTensorImpl();
    }
  }
}

// A typed call's arguments.
template <size_t kCount>
struct Borrowed {
  template <class... Arguments>
  explicit Borrowed(const Arguments&... arguments) : values{lend(arguments)...} {}
  ~Borrowed() { end_loans(values); }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;

  std::array<c10::IValue, kCount> values;
};

}  // namespace npu_sim::launch
