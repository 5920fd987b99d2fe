// Walks a loop nest on PyTorch's thread pool, handing blocks of contiguous rows to a SIMD loop.
#pragma once

#include <c10/util/FunctionRef.h>

#include "kernels/loop_nest.h"
#include "simd/simd.h"

namespace npu_sim::kernels {

using Visit = c10::function_ref<void(const simd::Block&)>;

// `visit` may be called from several threads at once. Inputs with a longer step than it
// takes are packed for it.
void for_each_block(const LoopNest& nest, Visit visit, int64_t longest_step = 1);

// Copies the one input to the output.
void copy(const LoopNest& nest);

}  // namespace npu_sim::kernels
