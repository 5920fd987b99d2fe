#include "kernels/loop_nest.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <algorithm>

#include "kernels/dispatch.h"

namespace npu_sim::kernels {
namespace {

constexpr int kSlots = LoopNest::kSlots;
constexpr int64_t kBufferBytes = 8192;
constexpr int64_t kLongRowBytes = 768;  // From here, one call per row beats packing rows together.
constexpr int64_t kCacheLine = 64;

// A tile is `columns` along dim 0 by `rows` along `row_dim`, and becomes one contiguous run.
struct Tiling {
  size_t row_dim = 0;
  int64_t rows = 1;
  int64_t columns = 1;

  [[nodiscard]] int64_t extent(size_t dim) const {
    return dim == 0 ? columns : (dim == row_dim ? rows : 1);
  }
};

// A dim along which some input is contiguous while dim 0 jumps whole cache lines in it, or 0.
size_t transposed_dim(const LoopNest& nest) {
  for (int slot = 1; slot <= nest.inputs; ++slot) {
    for (size_t dim = 1; dim < nest.dims.size(); ++dim) {
      if (nest.dims[0].strides[slot] * nest.input_bytes >= kCacheLine &&
          nest.dims[dim].strides[slot] == 1) {
        return dim;
      }
    }
  }
  return 0;
}

Tiling choose_tiling(const LoopNest& nest) {
  const auto& [width, strides] = nest.dims[0];
  const int64_t capacity = kBufferBytes / nest.input_bytes;
  if (const size_t dim = transposed_dim(nest); dim != 0) {
    const int64_t columns = std::min<int64_t>(width, 64);
    return {.row_dim = dim, .rows = capacity / columns, .columns = columns};
  }
  if (nest.dims.size() == 1 || width * nest.input_bytes >= kLongRowBytes) {
    const bool packs = std::ranges::any_of(strides, [](int64_t stride) { return stride > 1; });
    return {.columns = std::min(width, packs ? capacity : 4 * capacity)};
  }
  size_t row_dim = 1;
  for (size_t dim = 2; dim < nest.dims.size() && width * nest.dims[row_dim].size < 128; ++dim) {
    row_dim = nest.dims[dim].size > nest.dims[row_dim].size ? dim : row_dim;
  }
  return {.row_dim = row_dim, .rows = capacity / width, .columns = width};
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

  [[nodiscard]] bool contiguous() const {
    return (columns == 1 || column_stride == 1) && (rows == 1 || row_stride == columns);
  }
  [[nodiscard]] bool repeated() const {
    return column_stride == 0 && (rows == 1 || row_stride == 0);
  }
  [[nodiscard]] Patch packed_in(char* buffer) const {
    return {buffer, bytes, rows, columns, columns, 1};
  }

  void copy_from(const Patch& from) const {
    const auto copy = loops().copy;
    const bool down_columns =
        rows > 1 && (columns < 8 || (from.row_stride == 1 && from.column_stride > 1));
    for (int64_t line = 0; line < (down_columns ? columns : rows); ++line) {
      if (down_columns) {
        copy(bytes, data + line * column_stride * bytes, row_stride,
             from.data + line * from.column_stride * bytes, from.row_stride, rows);
      } else {
        copy(bytes, data + line * row_stride * bytes, column_stride,
             from.data + line * from.row_stride * bytes, from.column_stride, columns);
      }
    }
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

  void visit(Run run) {
    std::array<simd::Operand, kSlots - 1> inputs{};
    for (int slot = 1; slot <= nest_.inputs; ++slot) {
      const Patch input = patch(slot);
      if (input.contiguous() || input.repeated()) {
        inputs[slot - 1] = {.data = input.data, .repeated = !input.contiguous()};
        continue;
      }
      // A broadcast row is the same in every tile.
      if (input != packed_[slot]) {
        input.packed_in(buffers_[slot].data()).copy_from(input);
        packed_[slot] = input;
      }
      inputs[slot - 1] = {.data = buffers_[slot].data(), .repeated = false};
    }
    const Patch output = patch(0);
    const bool direct = output.data == nullptr || output.contiguous();
    run(direct ? output.data : buffers_[0].data(), inputs.data(), output.rows * output.columns);
    if (!direct) {
      output.copy_from(output.packed_in(buffers_[0].data()));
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

// The common case needs no tiles: one run per thread.
bool run_if_flat(const LoopNest& nest, int64_t grain, Run run) {
  const LoopNest::Dim& dim = nest.dims[0];
  if (nest.dims.size() > 1 || std::ranges::any_of(dim.strides, [](int64_t s) { return s > 1; })) {
    return false;
  }
  const auto run_range = [&](int64_t begin, int64_t end) {
    std::array<simd::Operand, kSlots - 1> inputs{};
    for (int slot = 1; slot <= nest.inputs; ++slot) {
      inputs[slot - 1] = {.data = nest.data[slot] + begin * dim.strides[slot] * nest.input_bytes,
                          .repeated = dim.strides[slot] == 0};
    }
    run(nest.data[0] + begin * nest.output_bytes, inputs.data(), end - begin);
  };
  if (dim.size < 2 * grain) {
    run_range(0, dim.size);
  } else {
    // Threads start on whole cache lines of every operand.
    at::parallel_for(0, at::divup(dim.size, kCacheLine), grain / kCacheLine,
                     [&](int64_t begin, int64_t end) {
                       run_range(begin * kCacheLine, std::min(end * kCacheLine, dim.size));
                     });
  }
  return true;
}

char* readable(const void* data) { return static_cast<char*>(const_cast<void*>(data)); }

}  // namespace

LoopNest LoopNest::of(const at::TensorIteratorBase& iterator) {
  LoopNest nest{.inputs = iterator.ninputs(),
                .output_bytes = iterator.element_size(0),
                .input_bytes = iterator.element_size(1)};
  for (int dim = 0; dim < std::max(iterator.ndim(), 1); ++dim) {
    nest.dims.push_back({.size = iterator.ndim() == 0 ? 1 : iterator.shape()[dim], .strides = {}});
  }
  for (int slot = 0; slot <= nest.inputs; ++slot) {
    nest.data[slot] = static_cast<char*>(iterator.data_ptr(slot));
    for (int dim = 0; dim < iterator.ndim(); ++dim) {
      nest.dims[dim].strides[slot] =
          iterator.strides(slot)[dim] / (slot == 0 ? nest.output_bytes : nest.input_bytes);
    }
  }
  return nest;
}

LoopNest LoopNest::flat(const at::TensorBase& output, c10::ArrayRef<const at::TensorBase*> inputs) {
  LoopNest nest{.output_bytes = output.element_size(),
                .input_bytes = inputs[0]->element_size(),
                .data = {static_cast<char*>(output.mutable_data_ptr())},
                .dims = {{.size = output.numel(), .strides = {1}}}};
  for (const at::TensorBase* input : inputs) {
    nest.data[++nest.inputs] = readable(input->const_data_ptr());
    nest.dims[0].strides[nest.inputs] = 1;
  }
  return nest;
}

LoopNest LoopNest::over(const at::TensorBase& tensor, bool in_place) {
  char* data = readable(in_place ? tensor.mutable_data_ptr() : tensor.const_data_ptr());
  LoopNest nest{.inputs = 1,
                .output_bytes = in_place ? tensor.element_size() : 0,
                .input_bytes = tensor.element_size(),
                .data = {in_place ? data : nullptr, data}};
  if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) {
    nest.dims.push_back({.size = tensor.numel(), .strides = {1, 1}});
    return nest;
  }
  c10::SmallVector<Dim, 4> dims;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (const int64_t stride = tensor.stride(dim); stride != 0 && tensor.size(dim) > 1) {
      dims.push_back({.size = tensor.size(dim), .strides = {stride, stride}});
    }
  }
  std::ranges::sort(dims, {}, &Dim::strides);
  nest.dims.push_back(dims.empty() ? Dim{.size = 1, .strides = {1, 1}} : dims[0]);
  for (size_t dim = 1; dim < dims.size(); ++dim) {
    if (Dim& last = nest.dims.back(); last.size * last.strides[1] == dims[dim].strides[1]) {
      last.size *= dims[dim].size;
    } else {
      nest.dims.push_back(dims[dim]);
    }
  }
  return nest;
}

void LoopNest::add_constant(const void* value) { data[++inputs] = readable(value); }

void for_each_run(const LoopNest& nest, Run run) {
  if (std::ranges::any_of(nest.dims, [](const auto& dim) { return dim.size == 0; })) {
    return;
  }
  const int64_t grain = kGrainBytes / (nest.output_bytes + nest.inputs * nest.input_bytes);
  if (run_if_flat(nest, grain, run)) {
    return;
  }
  const Tiling tiling = choose_tiling(nest);
  int64_t tiles = 1;
  int64_t tile_size = 1;
  for (size_t dim = 0; dim < nest.dims.size(); ++dim) {
    tiles *= at::divup(nest.dims[dim].size, tiling.extent(dim));
    tile_size *= std::min(nest.dims[dim].size, tiling.extent(dim));
  }
  at::parallel_for(0, tiles, at::divup(grain, tile_size), [&](int64_t begin, int64_t end) {
    TileWalker walker(nest, tiling, begin);
    for (int64_t tile = begin; tile < end; ++tile, walker.advance()) {
      walker.visit(run);
    }
  });
}

}  // namespace npu_sim::kernels
