// Chooses how to cut a loop nest into tiles. The choices change its speed, and never its result.
#pragma once

#include "kernels/loop_nest.h"

namespace npu_sim::kernels {

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kBufferBytes = 8192;  // Holds one operand's part of a tile, if packed.

// A tile is `columns` along dim 0 by `rows` along `row_dim`, and becomes one block.
struct Tiling {
  size_t row_dim = 0;
  int64_t rows = 1;
  int64_t columns = 1;
  bool joins_rows = false;  // The block is one long row.
  bool gathers = false;     // Some operand is packed element by element.
  bool skips_cache = false;
  int64_t longest_step = 1;  // Of an input that needs no packing.
  int64_t threads = 1;

  [[nodiscard]] int64_t extent(size_t dim) const {
    return dim == 0 ? columns : (dim == row_dim ? rows : 1);
  }
};

// The bytes that one element of the output moves, in all operands.
int64_t element_traffic(const LoopNest& nest);

int64_t threads_for(const LoopNest& nest, int64_t effort);

// Whether the output would be evicted before anyone reads it. In place, it is in the cache anyway.
bool exceeds_cache(const LoopNest& nest);

Tiling choose_tiling(const LoopNest& nest, int64_t longest_step);

}  // namespace npu_sim::kernels
