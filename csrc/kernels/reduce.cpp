// The SIMD loops reduce one axis. Everything else (several axes, a long axis shared between
// threads, an axis too long for a loop's buffer) is two stages through a small scratch tensor.
#include "kernels/reduce.h"

#include <ATen/Dispatch.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>

#include "kernels/blocks.h"
#include "kernels/dispatch.h"
#include "kernels/strategy.h"
#include "kernels/threads.h"

namespace npu_sim::kernels {
namespace {

using simd::Fold;

void solve(Problem problem);

// Makes a problem write to scratch that is in the order of its input, and returns the scratch.
c10::DataPtr redirect_to_scratch(Problem& problem) {
  c10::SmallVector<Axis*, 6> in_memory_order;
  for (Axis& axis : problem.kept) {
    in_memory_order.push_back(&axis);
  }
  std::ranges::sort(in_memory_order, {}, [](const Axis* axis) { return axis->in_stride; });
  int64_t count = 1;
  for (Axis* axis : in_memory_order) {
    axis->out_stride = std::exchange(count, count * axis->size);
  }
  c10::DataPtr scratch =
      c10::GetCPUAllocator()->allocate(count * (problem.bytes + problem.second_bytes()));
  problem.second = static_cast<char*>(scratch.get());
  problem.first = problem.second + count * problem.second_bytes();
  return scratch;
}

void solve_then_transpose(const Problem& problem) {
  Problem stage = problem;
  const c10::DataPtr scratch = redirect_to_scratch(stage);
  solve(stage);
  const auto transpose = [&](char* to, char* from, int64_t bytes) {
    LoopNest nest{.inputs = 1, .output_bytes = bytes, .input_bytes = bytes, .data = {to, from}};
    for (size_t i = 0; i < problem.kept.size(); ++i) {
      nest.dims.push_back(
          {problem.kept[i].size, {problem.kept[i].out_stride, stage.kept[i].out_stride}});
    }
    nest.simplify();
    copy(nest);
  };
  transpose(problem.first, stage.first, problem.bytes);
  if (problem.second_bytes() != 0) {
    transpose(problem.second, stage.second, problem.second_bytes());
  }
}

// Reduces `near` into scratch and then `far` from there. One place along `far` is `index_step`
// elements. A `tail` shorter than `near` is what is left of a split axis, and takes the last place.
void solve_in_two_stages(const Problem& problem, Axis near, const Axes& far, int64_t index_step,
                         int64_t tail = 0) {
  Problem stage = problem;
  stage.reduced = {near};
  stage.saturates = false;
  stage.kept.append(far);
  const c10::DataPtr scratch = redirect_to_scratch(stage);

  Problem last = problem;
  last.input = stage.first;
  last.reduced = far;
  for (size_t i = 0; i < stage.kept.size(); ++i) {
    (i < last.kept.size() ? last.kept[i] : last.reduced[i - last.kept.size()]).in_stride =
        stage.kept[i].out_stride;
  }

  if (tail != 0) {
    const int64_t chunks = stage.kept.back().size;
    Problem rest = stage.part(stage.kept.size() - 1, chunks - 1, chunks);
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
  if (problem.indexed()) {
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

void solve_on_threads(const Problem& problem, bool columns) {
  const auto loop = columns ? loops().reduce_columns : loops().reduce_rows;
  const int64_t threads = threads_for(effort(problem, columns));
  if (threads == 1) {
    problem.run(loop);
  } else if (const auto axis = shared_axis(problem, columns, threads)) {
    share(problem.kept[*axis].size, threads,
          [&](int64_t begin, int64_t end) { problem.part(*axis, begin, end).run(loop); });
  } else {
    // Shares overlap by the remainder, so that they are all one length.
    const auto [size, stride, unused] = problem.reduced[0];
    const int64_t step = size / threads;
    solve_in_two_stages(problem, {step + size % threads, stride, 0}, {{threads, step * stride, 0}},
                        step);
  }
}

void solve_simplified(Problem& problem) {
  if (problem.reduced.size() > 1) {
    Axes far = problem.reduced;
    const size_t position = first_stage_axis(problem);
    const Axis near = far[position];
    far.erase(far.begin() + position);
    solve_in_two_stages(problem, near, far, near.size);
    return;
  }
  if (problem.reduced.empty() || problem.reduced[0].in_stride == 0) {
    problem.reduced = {{.size = 1, .in_stride = 1, .out_stride = 0}};
  }
  const Axis reduced = problem.reduced[0];
  if (repays_transposing(problem)) {
    solve_then_transpose(problem);
    return;
  }
  const bool columns = arrange_for_vectors(problem);
  int64_t longest = reduced.size;
  if (columns && problem.indexed()) {
    longest = simd::max_indexed_column(problem.bytes);
  } else if (!columns) {
    longest = longest_row(problem);
  }
  if (reduced.size > longest) {
    solve_in_chunks(problem, longest);
  } else {
    solve_on_threads(problem, columns);
  }
}

void solve(Problem problem) {
  problem.simplify();
  solve_simplified(problem);
}

// Returns whether every line had a NaN near its start. One is tried before threads are started.
bool solve_by_early_nans(const Problem& problem) {
  constexpr int64_t kEffortPerLine = 400;
  std::atomic<bool> solved = true;
  const auto loop = [&](const simd::Reduction& job) {
    if (solved.load(std::memory_order_relaxed) && !loops().reduce_by_early_nans(job)) {
      solved.store(false, std::memory_order_relaxed);
    }
  };
  Problem first_line = problem;
  first_line.kept.clear();
  first_line.run(loop);
  if (solved && !problem.kept.empty()) {
    const int64_t threads = threads_for(volume(problem.kept) * kEffortPerLine);
    const size_t axis = probed_axis(problem, threads);
    share(problem.kept[axis].size, threads,
          [&](int64_t begin, int64_t end) { problem.part(axis, begin, end).run(loop); });
  }
  return solved;
}

}  // namespace

void reduce(const at::TensorBase& input, DimSet dims, Fold fold, simd::Extreme extreme, void* first,
            void* second, bool saturate) {
  c10::DataPtr unwanted;
  if (first == nullptr) {
    int64_t count = 1;
    for (int64_t dim = 0; dim < input.dim() && !dims.all(); ++dim) {
      count *= dims[dim] ? 1 : input.sizes()[dim];
    }
    if (count == input.numel()) {
      std::fill_n(static_cast<int64_t*>(second), count, 0);
      return;
    }
    unwanted = c10::GetCPUAllocator()->allocate(count * input.element_size());
    first = unwanted.get();
  }
  Problem problem{.type = checked_simd_type(input.scalar_type()),
                  .fold = fold,
                  .extreme = extreme,
                  .bytes = input.element_size(),
                  .input = static_cast<const char*>(input.const_data_ptr()),
                  .first = static_cast<char*>(first),
                  .second = static_cast<char*>(second),
                  .saturates = saturate};
  // Planning is a fifth of the time of a tiny op.
  if (dims.all() && input.is_contiguous() && input.nbytes() < kGrainBytes) {
    problem.reduced.push_back({.size = input.numel(), .in_stride = 1, .out_stride = 0});
    problem.run(loops().reduce_rows);
    return;
  }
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
  problem.simplify();
  if (!c10::isFloatingType(input.scalar_type()) || !repays_nan_probe(problem) ||
      !solve_by_early_nans(problem)) {
    solve_simplified(problem);
  }
}

Range value_range(const at::TensorBase& input) {
  return AT_DISPATCH_ALL_TYPES_AND3(
      at::kHalf, at::kBFloat16, at::kBool, input.scalar_type(), "value_range", [&] {
        scalar_t low{};
        scalar_t high{};
        reduce(input, kAllDims, Fold::kBoth, simd::Extreme::kMax, &low, &high, /*saturate=*/false);
        return Range{static_cast<double>(low), static_cast<double>(high)};
      });
}

}  // namespace npu_sim::kernels
