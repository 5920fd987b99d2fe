// The step that all rotary embeddings share.
#pragma once

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

namespace npu_sim::npu {

enum class Mode : uint8_t { kHalf, kInterleave, kQuarter, kInterleaveHalf };

// Each pair (a, b) becomes (-b, a). Its transpose is its negative.
inline at::Tensor rotated(Mode mode, const at::Tensor& x) {
  if (mode == Mode::kInterleave) {
    const auto pair = x.unflatten(-1, {-1, 2}).unbind(-1);
    return at::stack({pair[1].neg(), pair[0]}, -1).flatten(-2);
  }
  if (mode == Mode::kQuarter) {
    return rotated(Mode::kHalf, x.unflatten(-1, {2, -1})).flatten(-2);
  }
  const auto pair = x.chunk(2, -1);
  return at::cat({pair[1].neg(), pair[0]}, -1);
}

}  // namespace npu_sim::npu
