// Walks strided operands on PyTorch's thread pool, handing contiguous runs to a SIMD loop.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <array>

#include "simd/simd.h"

namespace at {
struct TensorIteratorBase;
}

namespace npu_sim::kernels {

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

  // Operands that are all contiguous, and of one shape.
  static LoopNest flat(const at::TensorBase& output, c10::ArrayRef<const at::TensorBase*> inputs);

  // One tensor in memory order, as the input and, if `in_place`, as the output too.
  static LoopNest over(const at::TensorBase& tensor, bool in_place);

  // Appends an input with one value for every element.
  void add_constant(const void* value);
};

// Runs may be called from several threads at once.
using Run = c10::function_ref<void(void* out, const simd::Operand* inputs, int64_t count)>;

void for_each_run(const LoopNest& nest, Run run);

}  // namespace npu_sim::kernels
