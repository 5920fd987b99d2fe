// The SIMD loops reduce one axis. Everything else (several axes, a long axis shared between
// threads, an axis too long for a loop's buffer) is two stages through a small scratch tensor.
#include "kernels/reduce.h"

#include <ATen/Dispatch.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstring>

#include "kernels/dispatch.h"
#include "kernels/threads.h"

namespace npu_sim::kernels {
namespace {

using simd::Axis;
using simd::Fold;
using Axes = c10::SmallVector<Axis, 6>;

constexpr Axis kSingle{.size = 1, .in_stride = 0, .out_stride = 0};
constexpr int64_t kNanProbe = 16;
constexpr int64_t kLongRunBytes = 4096;
constexpr int64_t kShortAxis = 32;  // Shorter axes do not repay packing.

struct Problem {
  simd::Type type;
  Fold fold;
  simd::Extreme extreme;
  int64_t bytes;
  const char* input;
  char* first;
  char* second;
  Axes kept;
  Axes reduced;  // Fastest-counting first.
  bool writes_scratch = false;

  [[nodiscard]] int64_t second_bytes() const {
    return fold == Fold::kIndexed ? 8 : (fold == Fold::kBoth ? bytes : 0);
  }

  void offset_by(int64_t in, int64_t out) {
    input += in * bytes;
    first += out * bytes;
    second += out * second_bytes();
  }
};

int64_t volume(c10::ArrayRef<Axis> axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) {
    count *= axis.size;
  }
  return count;
}

// Drops axes of one element and joins neighbours that step as one.
void coalesce(Axes& axes, bool may_reorder) {
  if (may_reorder) {
    std::ranges::sort(axes, {}, &Axis::in_stride);
  }
  size_t count = 0;
  for (const Axis axis : axes) {
    Axis* last = count == 0 ? nullptr : &axes[count - 1];
    if (last != nullptr && last->size * last->in_stride == axis.in_stride &&
        last->size * last->out_stride == axis.out_stride) {
      last->size *= axis.size;
    } else if (axis.size > 1) {
      axes[count++] = axis;
    }
  }
  axes.resize(count);
}

// Calls visit(input offset, output offset) for every position along the axes.
template <class Visit>
void for_each_offset(c10::ArrayRef<Axis> axes, const Visit& visit, int64_t in = 0,
                     int64_t out = 0) {
  if (axes.empty()) {
    visit(in, out);
    return;
  }
  const Axis& slowest = axes.back();
  for (int64_t i = 0; i < slowest.size; ++i, in += slowest.in_stride, out += slowest.out_stride) {
    if (axes.size() == 1) {
      visit(in, out);
    } else {
      for_each_offset(axes.slice(0, axes.size() - 1), visit, in, out);
    }
  }
}

void solve(Problem problem);

// Reduces `near` into scratch and then `far` from there. One place along `far` is `index_step`
// elements. A `tail` shorter than `near` is what is left of a split axis, and takes the last place.
void solve_in_two_stages(const Problem& problem, Axis near, const Axes& far, int64_t index_step,
                         int64_t tail = 0) {
  Problem stage = problem;
  stage.reduced = {near};
  stage.writes_scratch = true;
  stage.kept.append(far);
  c10::SmallVector<Axis*, 6> in_memory_order;
  for (Axis& axis : stage.kept) {
    in_memory_order.push_back(&axis);
  }
  std::ranges::sort(in_memory_order, {}, [](const Axis* axis) { return axis->in_stride; });
  int64_t count = 1;
  for (Axis* axis : in_memory_order) {
    axis->out_stride = std::exchange(count, count * axis->size);
  }
  const c10::DataPtr scratch =
      c10::GetCPUAllocator()->allocate(count * (problem.bytes + problem.second_bytes()));
  stage.second = static_cast<char*>(scratch.get());
  stage.first = stage.second + count * problem.second_bytes();

  Problem last = problem;
  last.input = stage.first;
  last.reduced = far;
  for (size_t i = 0; i < stage.kept.size(); ++i) {
    (i < last.kept.size() ? last.kept[i] : last.reduced[i - last.kept.size()]).in_stride =
        stage.kept[i].out_stride;
  }

  if (tail != 0) {
    Problem rest = stage;
    const Axis chunks = rest.kept.pop_back_val();
    rest.offset_by((chunks.size - 1) * chunks.in_stride, (chunks.size - 1) * chunks.out_stride);
    rest.reduced[0].size = tail;
    solve(rest);
    stage.kept.back().size -= 1;
  }
  solve(stage);

  if (problem.fold == Fold::kBoth) {
    last.fold = Fold::kValue;
    last.extreme = simd::Extreme::kMin;
    solve(last);
    last.input = stage.second;
    last.first = problem.second;
    last.extreme = simd::Extreme::kMax;
  }
  solve(last);
  if (problem.fold == Fold::kIndexed) {
    const auto* near_indices = reinterpret_cast<const int64_t*>(stage.second);
    auto* indices = reinterpret_cast<int64_t*>(problem.second);
    for_each_offset(last.kept, [&](int64_t in, int64_t out) {
      int64_t winner = indices[out];
      for (size_t i = 0; i + 1 < far.size(); ++i) {
        in += winner % far[i].size * last.reduced[i].in_stride;
        winner /= far[i].size;
      }
      in += winner * last.reduced.back().in_stride;
      indices[out] = indices[out] * index_step + near_indices[in];
    });
  }
}

void solve_in_chunks(const Problem& problem, int64_t chunk) {
  const Axis whole = problem.reduced[0];
  solve_in_two_stages(problem, {chunk, whole.in_stride, 0},
                      {{at::divup(whole.size, chunk), chunk * whole.in_stride, 0}}, chunk,
                      whole.size % chunk);
}

// Whether only the order of the output keeps two short kept axes from being one long one. Scratch
// in the input's order then pays for the copy out of it.
bool splits_short_columns(const Problem& problem) {
  const Axes& kept = problem.kept;
  return !problem.writes_scratch && kept.size() > 1 && problem.reduced[0].size >= 4 &&
         kept[0].in_stride == 1 && kept[0].size < kShortAxis && kept[1].in_stride == kept[0].size;
}

// Which kept axis the vectors run along, or nothing for the reduced axis.
std::optional<size_t> choose_column_axis(const Problem& problem) {
  const Axis reduced = problem.reduced[0];
  const auto fills_vectors = [&](const Axis& axis, int64_t contiguous_least) {
    const int64_t strided_least = axis.in_stride <= 4 ? kShortAxis / 2 + 1 : kShortAxis;
    return axis.size >= (axis.in_stride == 1 ? contiguous_least : strided_least);
  };
  // A few long columns are quicker to pack into rows than to reduce with the narrowest vectors.
  const bool few_long_columns = reduced.size >= 256 && problem.bytes > 1 && reduced.in_stride > 1 &&
                                reduced.in_stride * problem.bytes < 32;
  const int64_t least_lanes = std::max<int64_t>((few_long_columns ? 32 : 16) / problem.bytes, 4);
  // Short rows are quicker to transpose than to reduce one by one, above all with indices.
  const bool searches = problem.fold == Fold::kIndexed && problem.bytes > 1;
  const bool rows_fill = fills_vectors(
      reduced, searches ? (problem.bytes < 8 ? 56 : 24) : (problem.bytes < 8 ? 16 : 12));
  size_t longest = 0;
  for (size_t i = 0; i < problem.kept.size(); ++i) {
    const Axis& axis = problem.kept[i];
    if (fills_vectors(axis, least_lanes) && (axis.in_stride != 0 || !rows_fill)) {
      return rows_fill && reduced.in_stride <= axis.in_stride ? std::nullopt : std::optional(i);
    }
    longest = axis.size > problem.kept[longest].size ? i : longest;
  }
  const bool rows = rows_fill || problem.kept.empty() || reduced.size >= problem.kept[longest].size;
  return rows ? std::nullopt : std::optional(longest);
}

// The time that a problem takes, as the bytes that a plain scan would read in it.
int64_t effort(const Problem& problem, bool columns) {
  const bool indexed = problem.fold == Fold::kIndexed;
  const Axis& along = columns ? problem.kept[0] : problem.reduced[0];
  const int64_t lines = volume(problem.kept) * problem.reduced[0].size / along.size;
  const int64_t half_scans = (indexed ? 4 : 2) + (columns ? 1 : 0) + (along.in_stride == 1 ? 0 : 6);
  const int64_t per_line = columns ? 128 : (indexed ? 1024 : 384);
  return lines * (along.size * problem.bytes * half_scans / 2 + per_line) +
         volume(problem.kept) * problem.second_bytes();
}

// kept[0] and kept[1] go to the SIMD loop.
void run_serially(const Problem& problem, bool columns) {
  const auto loop = columns ? loops().reduce_columns : loops().reduce_rows;
  for_each_offset(c10::ArrayRef<Axis>(problem.kept).slice(2), [&](int64_t in, int64_t out) {
    loop({.type = problem.type,
          .fold = problem.fold,
          .extreme = problem.extreme,
          .input = problem.input + in * problem.bytes,
          .first_output = problem.first + out * problem.bytes,
          .second_output = problem.second + out * problem.second_bytes(),
          .reduced = problem.reduced[0],
          .inner = problem.kept[0],
          .outer = problem.kept[1]});
  });
}

void run_on_threads(const Problem& problem, bool columns, int64_t threads) {
  // The axis with the longest stride gives each thread its own stretch of memory.
  const auto& kept = problem.kept;
  const auto merit = [&](const Axis& axis) {
    const bool shares_evenly = axis.size % threads == 0 || axis.size >= 8 * threads;
    return std::pair(shares_evenly, shares_evenly ? axis.in_stride : axis.size);
  };
  const size_t shared = std::ranges::max_element(kept, {}, merit) - kept.begin();
  const Axis reduced = problem.reduced[0];
  const bool cuts_rows =
      columns && shared == 0 && kept[0].in_stride < reduced.in_stride &&
      (kept[0].size * problem.bytes < threads * kLongRunBytes || reduced.size >= 256 * threads);
  if ((!merit(kept[shared]).first || cuts_rows) && reduced.size >= 64 * threads) {
    // Shares overlap by the remainder, so that they are all one length.
    const int64_t step = reduced.size / threads;
    solve_in_two_stages(problem, {step + reduced.size % threads, reduced.in_stride, 0},
                        {{threads, step * reduced.in_stride, 0}}, step);
    return;
  }
  share(kept[shared].size, threads, [&](int64_t begin, int64_t end) {
    Problem part = problem;
    part.offset_by(begin * kept[shared].in_stride, begin * kept[shared].out_stride);
    part.kept[shared].size = end - begin;
    run_serially(part, columns);
  });
}

void solve(Problem problem) {
  const bool indexed = problem.fold == Fold::kIndexed;
  coalesce(problem.kept, /*may_reorder=*/true);
  coalesce(problem.reduced, /*may_reorder=*/!indexed);
  if (problem.reduced.size() > 1) {
    // Indices need the fastest-counting axis first. Otherwise a long one keeps the scratch small.
    Axes far = problem.reduced;
    auto* near = indexed || far[0].size >= 2 * kShortAxis
                     ? far.begin()
                     : std::ranges::max_element(far, {}, &Axis::size);
    const Axis chosen = *near;
    far.erase(near);
    solve_in_two_stages(problem, chosen, far, chosen.size);
    return;
  }
  if (problem.reduced.empty() || problem.reduced[0].in_stride == 0) {
    problem.reduced = {{.size = 1, .in_stride = 1, .out_stride = 0}};
  }

  const Axis reduced = problem.reduced[0];
  if (splits_short_columns(problem)) {
    solve_in_two_stages(problem, reduced, {kSingle}, reduced.size);
    return;
  }
  const auto column_axis = choose_column_axis(problem);
  int64_t longest = reduced.size;
  if (column_axis && indexed) {
    longest = simd::max_indexed_column(problem.bytes);
  } else if (!column_axis && reduced.in_stride != 1) {
    longest = simd::kMaxPackedRowBytes / problem.bytes;
  }
  if (reduced.size > longest) {
    solve_in_chunks(problem, longest);
    return;
  }

  if (column_axis) {
    auto* front = problem.kept.begin();
    std::rotate(front, front + *column_axis, front + *column_axis + 1);
  }
  problem.kept.resize(std::max<size_t>(problem.kept.size(), 2), kSingle);
  // Rows are reduced in batches along the first kept axis.
  if (!column_axis && problem.kept[0].size < kShortAxis / 2 &&
      problem.kept[1].size >= kShortAxis / 2) {
    std::swap(problem.kept[0], problem.kept[1]);
  }
  const int64_t threads = threads_for(effort(problem, column_axis.has_value()));
  if (threads > 1) {
    run_on_threads(problem, column_axis.has_value(), threads);
  } else {
    run_serially(problem, column_axis.has_value());
  }
}

bool all_nan(simd::Type type, int64_t bytes, const char* values, int64_t count) {
  std::array<char, 4096> answers;
  for (int64_t done = 0; done < count; done += answers.size()) {
    const auto size = std::min<int64_t>(answers.size(), count - done);
    loops().classify(type, simd::FloatClass::kNan,
                     {.rows = 1,
                      .columns = size,
                      .out = answers.data(),
                      .inputs = {{.data = values + done * bytes, .step = 1}}});
    if (std::memchr(answers.data(), 0, size) != nullptr) {
      return false;
    }
  }
  return true;
}

// After an overflow, tensors are often full of NaN, and nothing can beat the first of a line.
// Returns whether the start of each line was enough. One line is tried first.
bool solve_by_early_nans(Problem problem) {
  problem.reduced.resize(1);
  problem.reduced[0].size = std::min(problem.reduced[0].size, kNanProbe);
  Problem first_line = problem;
  first_line.kept.clear();
  return std::ranges::all_of(std::array{&first_line, &problem}, [](const Problem* part) {
    solve(*part);
    return all_nan(part->type, part->bytes, part->first, volume(part->kept));
  });
}

}  // namespace

void reduce(const at::TensorBase& input, DimSet dims, Fold fold, simd::Extreme extreme, void* first,
            void* second) {
  const simd::Type type = checked_simd_type(input.scalar_type());
  // Planning is a fifth of the time of a tiny op.
  if (dims.all() && input.is_contiguous() && input.nbytes() < kGrainBytes) {
    loops().reduce_rows({.type = type,
                         .fold = fold,
                         .extreme = extreme,
                         .input = input.const_data_ptr(),
                         .first_output = first,
                         .second_output = second,
                         .reduced = {.size = input.numel(), .in_stride = 1, .out_stride = 0},
                         .inner = kSingle,
                         .outer = kSingle});
    return;
  }
  Problem problem{.type = type,
                  .fold = fold,
                  .extreme = extreme,
                  .bytes = input.element_size(),
                  .input = static_cast<const char*>(input.const_data_ptr()),
                  .first = static_cast<char*>(first),
                  .second = static_cast<char*>(second)};
  const auto sizes = input.sizes();
  const auto strides = input.strides();
  int64_t out_stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (dims.all() || dims[dim]) {
      problem.reduced.push_back({sizes[dim], strides[dim], 0});
    } else {
      problem.kept.push_back({sizes[dim], strides[dim], out_stride});
      out_stride *= sizes[dim];
    }
  }
  coalesce(problem.reduced, /*may_reorder=*/fold != Fold::kIndexed);
  const bool repays_probe = c10::isFloatingType(input.scalar_type()) && out_stride >= kShortAxis &&
                            input.nbytes() >= kGrainBytes / 4 &&
                            volume(problem.reduced) >= 3 * kNanProbe;
  if (!repays_probe || !solve_by_early_nans(problem)) {
    solve(std::move(problem));
  }
}

Range value_range(const at::TensorBase& input) {
  return AT_DISPATCH_ALL_TYPES_AND3(
      at::kHalf, at::kBFloat16, at::kBool, input.scalar_type(), "value_range", [&] {
        scalar_t low{};
        scalar_t high{};
        reduce(input, kAllDims, Fold::kBoth, simd::Extreme::kMax, &low, &high);
        return Range{static_cast<double>(low), static_cast<double>(high)};
      });
}

}  // namespace npu_sim::kernels
