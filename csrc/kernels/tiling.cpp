#include "kernels/tiling.h"

#include <ATen/TensorIterator.h>

#include <algorithm>

#include "kernels/threads.h"
#include "simd/simd.h"

namespace npu_sim::kernels {
namespace {

// Not read from the host: a server reports the cache of all its cores, and a few get only a share.
constexpr int64_t kBeyondCacheBytes = 44 << 20;
constexpr int64_t kShortRowEffort = 128;
constexpr int64_t kLeastTile = 256;  // With fewer elements, moving between tiles dominates.

// The dim along which some input stays within cache lines while dim 0 takes long steps, or 0.
size_t transposed_dim(const LoopNest& nest) {
  const int64_t long_stride = nest.input_bytes >= 4 ? 8 : 3;  // Wide elements are quick to gather.
  size_t chosen = 0;
  int64_t shortest = kCacheLine / nest.input_bytes;
  for (int slot = 1; slot <= nest.inputs; ++slot) {
    const int64_t across = nest.dims[0].strides[slot];
    for (size_t dim = 1; across >= long_stride && dim < nest.dims.size(); ++dim) {
      const int64_t down = nest.dims[dim].strides[slot];
      if (down != 0 && down < std::min(across, shortest) &&
          nest.dims[0].size * nest.dims[dim].size >= kLeastTile) {
        chosen = dim;
        shortest = down;
      }
    }
  }
  return chosen;
}

// The next dim, unless it is so short that tiles would be tiny and another is longer.
size_t dim_for_rows(const LoopNest& nest) {
  size_t chosen = nest.dims.size() > 1 ? 1 : 0;
  for (size_t dim = 2;
       dim < nest.dims.size() && nest.dims[0].size * nest.dims[chosen].size < kLeastTile; ++dim) {
    chosen = nest.dims[dim].size > nest.dims[chosen].size ? dim : chosen;
  }
  return chosen;
}

Tiling largest_tiles(const LoopNest& nest, int64_t longest_step) {
  const auto& [width, strides] = nest.dims[0];
  const int64_t capacity = kBufferBytes / nest.input_bytes;
  if (const size_t dim = transposed_dim(nest); dim != 0) {
    const int64_t line = kCacheLine / nest.input_bytes;
    const int64_t rows = nest.dims[dim].size < 2 * line ? nest.dims[dim].size : line;
    const int64_t columns = std::min(width, capacity / rows);
    return {.row_dim = dim,
            .rows = capacity / columns,
            .columns = columns,
            .joins_rows = width * nest.input_bytes < 16,
            .gathers = true};
  }
  Tiling tiling{.row_dim = dim_for_rows(nest),
                .longest_step = width * nest.input_bytes < 4 * kCacheLine ? 1 : longest_step};
  // Joining short rows pays unless it packs several operands. A broadcast row is packed just once.
  int repacked = 0;
  for (int slot = 0; slot <= nest.inputs; ++slot) {
    const int64_t row_stride = nest.dims[tiling.row_dim].strides[slot];
    repacked += row_stride == 0 || row_stride == width * strides[slot] ? 0 : 1;
    tiling.gathers |= strides[slot] > (slot == 0 ? 1 : tiling.longest_step);
  }
  tiling.joins_rows =
      tiling.row_dim != 0 && width * nest.input_bytes < (repacked > 1 ? 16 : simd::kShortRowBytes);
  const int64_t size = tiling.gathers || tiling.joins_rows ? capacity : 4 * capacity;
  tiling.columns = std::min(width, size);
  tiling.rows = tiling.row_dim == 0 ? 1 : size / tiling.columns;
  return tiling;
}

// The time that the work takes, as the bytes that a plain scan would read in it.
int64_t effort(const LoopNest& nest, const Tiling& tiling) {
  const int64_t traffic = element_traffic(nest);
  // Gathering goes by the element, however small that is.
  const int64_t per_element = tiling.gathers ? 4 * std::max<int64_t>(traffic, 8) : traffic;
  return nest.elements() * per_element + nest.elements() / nest.dims[0].size * kShortRowEffort;
}

// Up to `most` places of a dim for each tile. Threads get equal numbers of tiles, so where a dim
// has few, they are made equal too. Otherwise each starts on a multiple of `unit`.
int64_t even_extent(int64_t size, int64_t most, int64_t unit, int64_t threads) {
  if (most >= size) {
    return size;
  }
  if (threads > 1 && size < 8 * threads * most) {
    return at::divup(size, at::divup(size, most * threads) * threads);
  }
  return most > unit ? most - most % unit : most;
}

}  // namespace

int64_t element_traffic(const LoopNest& nest) {
  int64_t bytes = 2 * nest.output_bytes;  // A line is read before it is written.
  for (int slot = 1; slot <= nest.inputs; ++slot) {
    bytes +=
        std::clamp<int64_t>(nest.dims[0].strides[slot], slot == 1 ? 1 : 0, 2) * nest.input_bytes;
  }
  return bytes;
}

int64_t threads_for(const LoopNest& nest, int64_t effort) {
  // Threads on distant cores take much longer to start. That risk is worth taking only
  // where the CPU's kernels take it too.
  const bool stays = nest.elements() < at::internal::GRAIN_SIZE && effort < 6 * kGrainBytes;
  return stays ? 1 : threads_for(effort);
}

bool exceeds_cache(const LoopNest& nest) {
  int64_t footprint = 0;
  for (int slot = 0; slot <= nest.inputs; ++slot) {
    int64_t bytes = slot == 0 ? nest.output_bytes : nest.input_bytes;
    int64_t spread = 4;  // Skipped elements fill the cache too.
    for (const auto& [size, strides] : nest.dims) {
      if (strides[slot] != 0) {
        bytes *= size;
        spread = std::min(spread, strides[slot]);
      }
    }
    footprint += bytes * spread;
  }
  return footprint > kBeyondCacheBytes && std::ranges::count(nest.data, nest.data[0]) == 1;
}

Tiling choose_tiling(const LoopNest& nest, int64_t longest_step) {
  Tiling tiling = largest_tiles(nest, longest_step);
  tiling.threads = threads_for(nest, effort(nest, tiling));
  const int64_t height = nest.dims[tiling.row_dim].size;
  if (tiling.joins_rows) {
    // Threads must not take turns on short rows, which share cache lines.
    tiling.rows = std::min(tiling.rows, at::divup(height, tiling.threads));
  }
  tiling.rows =
      even_extent(height, tiling.rows, tiling.joins_rows ? kCacheLine : 1, tiling.threads);
  // Skipping the cache pays only on long runs.
  const int64_t run = tiling.columns * (tiling.joins_rows ? tiling.rows : 1);
  tiling.skips_cache = run * nest.output_bytes >= 1024 && exceeds_cache(nest);
  return tiling;
}

}  // namespace npu_sim::kernels
