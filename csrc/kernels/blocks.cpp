#include "kernels/blocks.h"

#include <algorithm>

#include "kernels/dispatch.h"
#include "kernels/threads.h"
#include "kernels/tiling.h"

namespace npu_sim::kernels {
namespace {

constexpr int kSlots = LoopNest::kSlots;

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
                      .skips_cache = tiling_.skips_cache && direct};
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

  void copy_tile() const { patch(0).copy_from(patch(1)); }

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

// The common cases need no tiles: one block in all, or one row for each thread.
bool visit_without_tiles(const LoopNest& nest, Visit visit) {
  const LoopNest::Dim& across = nest.dims[0];
  const LoopNest::Dim down = nest.dims.size() == 2 ? nest.dims[1] : LoopNest::Dim{1, {}};
  const int64_t traffic = across.size * down.size * element_traffic(nest);
  const bool small = traffic < (down.size == 1 ? 2 * kGrainBytes : 2 * kBufferBytes);
  if (nest.dims.size() > 2 ||
      (down.size > 1 && (!small || (across.size * nest.input_bytes < 16 && down.size > 32))) ||
      std::ranges::any_of(across.strides, [](int64_t stride) { return stride > 1; })) {
    return false;
  }
  const bool skips_cache = !small && exceeds_cache(nest);
  const auto visit_columns = [&](int64_t begin, int64_t end) {
    simd::Block block{.rows = down.size,
                      .columns = end - begin,
                      .out = nest.data[0] + begin * nest.output_bytes,
                      .out_row_stride = down.strides[0],
                      .skips_cache = skips_cache};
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
    share(at::divup(across.size, kCacheLine), threads_for(nest, traffic),
          [&](int64_t begin, int64_t end) {
            visit_columns(begin * kCacheLine, std::min(end * kCacheLine, across.size));
            loops().publish_stores(skips_cache);
          });
  }
  return true;
}

template <class Action>
void for_each_tile(const LoopNest& nest, int64_t longest_step, const Action& action) {
  const Tiling tiling = choose_tiling(nest, longest_step);
  int64_t tiles = 1;
  for (size_t dim = 0; dim < nest.dims.size(); ++dim) {
    tiles *= at::divup(nest.dims[dim].size, tiling.extent(dim));
  }
  share(tiles, tiling.threads, [&](int64_t begin, int64_t end) {
    TileWalker walker(nest, tiling, begin);
    for (int64_t tile = begin; tile < end; ++tile, walker.advance()) {
      action(walker);
    }
    loops().publish_stores(tiling.skips_cache);
  });
}

}  // namespace

void for_each_block(const LoopNest& nest, Visit visit, int64_t longest_step) {
  if (nest.elements() != 0 && !visit_without_tiles(nest, visit)) {
    for_each_tile(nest, longest_step, [&](TileWalker& walker) { walker.visit_tile(visit); });
  }
}

void copy(const LoopNest& nest) {
  for_each_tile(nest, /*longest_step=*/1, [](const TileWalker& walker) { walker.copy_tile(); });
}

}  // namespace npu_sim::kernels
