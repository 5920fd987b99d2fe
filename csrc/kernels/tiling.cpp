#include "kernels/tiling.h"

#include <algorithm>

#include "kernels/dispatch.h"
#include "kernels/threads.h"

namespace npu_sim::kernels {
namespace {

constexpr int kSlots = LoopNest::kSlots;
constexpr int64_t kBufferBytes = 8192;
constexpr int64_t kCacheLine = 64;
// Not read from the host: a server reports the cache of all its cores, and a few get only a share.
constexpr int64_t kBeyondCacheBytes = 44 << 20;
constexpr int64_t kRowEffort = 128;
constexpr int64_t kLeastTile = 256;  // With fewer elements, moving between tiles dominates.

// A tile is `columns` along dim 0 by `rows` along `row_dim`, and becomes one block.
struct Tiling {
  size_t row_dim = 0;
  int64_t rows = 1;
  int64_t columns = 1;
  bool joins_rows = false;  // The block is one long row.
  bool gathers = false;     // Some operand is packed element by element.
  bool streams = false;
  int64_t longest_step = 1;  // Of an input that needs no packing.

  [[nodiscard]] int64_t extent(size_t dim) const {
    return dim == 0 ? columns : (dim == row_dim ? rows : 1);
  }
};

// A dim along which some input is contiguous while dim 0 jumps whole cache lines in it, or 0.
size_t transposed_dim(const LoopNest& nest) {
  for (int slot = 1; slot <= nest.inputs; ++slot) {
    for (size_t dim = 1; dim < nest.dims.size(); ++dim) {
      if (nest.dims[0].strides[slot] * nest.input_bytes >= kCacheLine &&
          nest.dims[dim].strides[slot] == 1 &&
          nest.dims[0].size * nest.dims[dim].size >= kLeastTile) {
        return dim;
      }
    }
  }
  return 0;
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

Tiling choose_tiling(const LoopNest& nest, int64_t longest_step) {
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
  if (tiling.joins_rows && tiling.rows > kCacheLine) {
    tiling.rows -= tiling.rows % kCacheLine;  // So that each tile starts on a cache line.
  }
  return tiling;
}

// One operand's part of a tile.
struct Patch {
  char* data = nullptr;
  int64_t bytes = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  bool operator==(const Patch&) const = default;

  [[nodiscard]] bool usable(bool as_one_row, int64_t longest_step) const {
    return column_stride <= longest_step && (!as_one_row || row_stride == columns * column_stride);
  }
  [[nodiscard]] Patch packed_in(char* buffer) const {
    return {buffer, bytes, rows, columns, columns, 1};
  }

  void copy_from(const Patch& from) const {
    loops().copy(bytes, data, {row_stride, column_stride}, from.data,
                 {from.row_stride, from.column_stride}, rows, columns);
  }
};

class TileWalker {
 public:
  TileWalker(const LoopNest& nest, const Tiling& tiling, int64_t first_tile)
      : nest_(nest), tiling_(tiling), data_(nest.data) {
    for (size_t dim = 0; dim < nest.dims.size(); ++dim) {
      position_.push_back(0);
      if (first_tile != 0) {
        const int64_t tiles = at::divup(nest.dims[dim].size, tiling.extent(dim));
        move(dim, first_tile % tiles * tiling.extent(dim));
        first_tile /= tiles;
      }
    }
  }

  void visit_tile(Visit visit) {
    const Patch output = patch(0);
    const bool direct = output.data == nullptr || output.usable(tiling_.joins_rows, 1);
    const Patch target = direct ? output : output.packed_in(buffers_[0].data());
    simd::Block block{.rows = tiling_.joins_rows ? 1 : output.rows,
                      .columns = output.columns * (tiling_.joins_rows ? output.rows : 1),
                      .out = target.data,
                      .out_row_stride = target.row_stride,
                      .streams = tiling_.streams && direct};
    for (int slot = 1; slot <= nest_.inputs; ++slot) {
      Patch input = patch(slot);
      if (!input.usable(tiling_.joins_rows, tiling_.longest_step)) {
        const Patch buffer = input.packed_in(buffers_[slot].data());
        if (std::exchange(packed_[slot], input) != input) {
          buffer.copy_from(input);
        }
        input = buffer;
      }
      block.inputs[slot - 1] = {input.data, input.row_stride, input.column_stride};
    }
    visit(block);
    if (!direct) {
      output.copy_from(target);
    }
  }

  void advance() {
    for (size_t dim = 0; dim < position_.size(); ++dim) {
      if (position_[dim] + tiling_.extent(dim) < nest_.dims[dim].size) {
        move(dim, tiling_.extent(dim));
        return;
      }
      move(dim, -position_[dim]);
    }
  }

 private:
  [[nodiscard]] int64_t bytes(int slot) const {
    return slot == 0 ? nest_.output_bytes : nest_.input_bytes;
  }

  void move(size_t dim, int64_t steps) {
    position_[dim] += steps;
    for (int slot = 0; slot <= nest_.inputs; ++slot) {
      data_[slot] += steps * nest_.dims[dim].strides[slot] * bytes(slot);
    }
  }

  [[nodiscard]] Patch patch(int slot) const {
    const auto& across = nest_.dims[0];
    const auto& down = nest_.dims[tiling_.row_dim];
    return {.data = data_[slot],
            .bytes = bytes(slot),
            .rows = std::min(tiling_.rows, down.size - position_[tiling_.row_dim]),
            .columns = std::min(tiling_.columns, across.size - position_[0]),
            .row_stride = down.strides[slot],
            .column_stride = across.strides[slot]};
  }

  const LoopNest& nest_;
  const Tiling& tiling_;
  std::array<char*, kSlots> data_;
  c10::SmallVector<int64_t, 4> position_;
  std::array<Patch, kSlots> packed_;
  alignas(kCacheLine) std::array<std::array<char, kBufferBytes>, kSlots> buffers_;
};

// Whether the output would be evicted before anyone reads it. In place, it is in the cache anyway.
bool exceeds_cache(const LoopNest& nest) {
  int64_t footprint = 0;
  for (int slot = 0; slot <= nest.inputs; ++slot) {
    int64_t bytes = slot == 0 ? nest.output_bytes : nest.input_bytes;
    for (const auto& [size, strides] : nest.dims) {
      bytes *= strides[slot] == 0 ? 1 : size;
    }
    footprint += bytes * std::clamp<int64_t>(nest.dims[0].strides[slot], 1, 4);
  }
  return footprint > kBeyondCacheBytes && std::ranges::count(nest.data, nest.data[0]) == 1;
}

// The time that the work takes, as the bytes that a plain scan would read in it.
int64_t effort(const LoopNest& nest, const Tiling& tiling, int64_t elements,
               int64_t element_traffic) {
  // Gathering goes by the element, however small that is.
  const int64_t per_element =
      tiling.gathers ? 4 * std::max<int64_t>(element_traffic, 8) : element_traffic;
  return elements * per_element + elements / nest.dims[0].size * kRowEffort;
}

// The common cases need no tiles: one block in all, or one row for each thread.
bool visit_without_tiles(const LoopNest& nest, int64_t element_traffic, Visit visit) {
  const LoopNest::Dim& across = nest.dims[0];
  const LoopNest::Dim down = nest.dims.size() == 2 ? nest.dims[1] : LoopNest::Dim{1, {}};
  const int64_t traffic = across.size * down.size * element_traffic;
  const bool small = traffic < (down.size == 1 ? 2 * kGrainBytes : 2 * kBufferBytes);
  if (nest.dims.size() > 2 ||
      (down.size > 1 && (!small || (across.size * nest.input_bytes < 16 && down.size > 32))) ||
      std::ranges::any_of(across.strides, [](int64_t stride) { return stride > 1; })) {
    return false;
  }
  const bool streams = !small && exceeds_cache(nest);
  const auto visit_columns = [&](int64_t begin, int64_t end) {
    simd::Block block{.rows = down.size,
                      .columns = end - begin,
                      .out = nest.data[0] + begin * nest.output_bytes,
                      .out_row_stride = down.strides[0],
                      .streams = streams};
    for (int slot = 1; slot <= nest.inputs; ++slot) {
      block.inputs[slot - 1] = {nest.data[slot] + begin * across.strides[slot] * nest.input_bytes,
                                down.strides[slot], across.strides[slot]};
    }
    visit(block);
  };
  if (small) {
    visit_columns(0, across.size);
  } else {
    // Threads start on whole cache lines of every operand.
    share(at::divup(across.size, kCacheLine), threads_for(traffic),
          [&](int64_t begin, int64_t end) {
            visit_columns(begin * kCacheLine, std::min(end * kCacheLine, across.size));
            loops().finish_streaming(streams);
          });
  }
  return true;
}

}  // namespace

void for_each_block(const LoopNest& nest, Visit visit, int64_t longest_step) {
  int64_t elements = 1;
  for (const LoopNest::Dim& dim : nest.dims) {
    elements *= dim.size;
  }
  if (elements == 0) {
    return;
  }
  int64_t element_traffic = 2 * nest.output_bytes;  // A line is read before it is written.
  for (int slot = 1; slot <= nest.inputs; ++slot) {
    element_traffic +=
        std::clamp<int64_t>(nest.dims[0].strides[slot], slot == 1 ? 1 : 0, 2) * nest.input_bytes;
  }
  if (visit_without_tiles(nest, element_traffic, visit)) {
    return;
  }
  Tiling tiling = choose_tiling(nest, longest_step);
  const int64_t threads = threads_for(effort(nest, tiling, elements, element_traffic));
  if (tiling.joins_rows) {
    // Threads must not take turns on short rows, which share cache lines.
    tiling.rows = std::min(tiling.rows, at::divup(nest.dims[tiling.row_dim].size, threads));
  }
  // Streaming pays only on long runs.
  const int64_t run = tiling.columns * (tiling.joins_rows ? tiling.rows : 1);
  tiling.streams = run * nest.output_bytes >= 1024 && exceeds_cache(nest);
  int64_t tiles = 1;
  for (size_t dim = 0; dim < nest.dims.size(); ++dim) {
    tiles *= at::divup(nest.dims[dim].size, tiling.extent(dim));
  }
  share(tiles, threads, [&](int64_t begin, int64_t end) {
    TileWalker walker(nest, tiling, begin);
    for (int64_t tile = begin; tile < end; ++tile, walker.advance()) {
      walker.visit_tile(visit);
    }
    loops().finish_streaming(tiling.streams);
  });
}

}  // namespace npu_sim::kernels
