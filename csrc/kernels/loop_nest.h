// The operands of an element-wise loop, as pointers and strides.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/SmallVector.h>

#include <array>

namespace at {
struct TensorIteratorBase;
}

namespace npu_sim::kernels {

using Inputs = c10::ArrayRef<const at::TensorBase*>;

struct LoopNest {
  // Slot 0 is the output, and null if there is none. The inputs follow.
  static constexpr int kSlots = 4;

  struct Dim {
    int64_t size;
    std::array<int64_t, kSlots> strides;  // In elements.
  };

  int inputs = 0;
  int64_t output_bytes = 0;  // Per element.
  int64_t input_bytes = 0;
  std::array<char*, kSlots> data{};
  c10::SmallVector<Dim, 4> dims;  // Fastest first. Never empty.

  static LoopNest of(const at::TensorIteratorBase& iterator);

  // The inputs broadcast to the output, which is dense.
  static LoopNest of(const at::TensorBase& output, Inputs inputs);

  // One tensor in memory order, as the input and, if `in_place`, as the output too.
  static LoopNest over(const at::TensorBase& tensor, bool in_place);

  [[nodiscard]] int64_t elements() const {
    int64_t count = 1;
    for (const Dim& dim : dims) {
      count *= dim.size;
    }
    return count;
  }

  // Puts the dims in the memory order of slot 0, and joins neighbours that step as one in every
  // slot.
  void simplify();

  // Appends an input with one value for every element.
  void add_constant(const void* value);
};

}  // namespace npu_sim::kernels
