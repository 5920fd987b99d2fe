#include "kernels/strategy.h"

#include <bit>

namespace npu_sim::kernels {
namespace {

constexpr int64_t kShortAxis = 32;  // Shorter axes do not repay packing.
constexpr int64_t kLongAxis = 256;
constexpr int64_t kLongRunBytes = 4096;
constexpr int64_t kLeastStripElements = 72;
constexpr int64_t kLeastProbedElements = 4096;
constexpr int64_t kLeastTransposedElements = 1024;
constexpr int64_t kManyColumns = 2048;
constexpr int64_t kLeastRowsPerThread = 64;

// What starting a line costs, in bytes scanned.
constexpr int64_t kColumnsEffort = 128;
constexpr int64_t kRowEffort = 384;
constexpr int64_t kIndexedRowEffort = 1024;

bool fills_vectors(const Axis& axis, int64_t contiguous_least) {
  const int64_t strided_least = axis.in_stride <= 4 ? kShortAxis / 2 : kShortAxis;
  return axis.size >= (axis.in_stride == 1 ? contiguous_least : strided_least);
}

// Shorter rows are quicker to transpose than to reduce one by one, above all with indices.
int64_t least_row(const Problem& problem) {
  constexpr std::pair<int64_t, int64_t> kNarrowAndWide{16, 12};
  constexpr std::pair<int64_t, int64_t> kIndexedNarrowAndWide{56, 24};
  const auto [narrow, wide] =
      problem.indexed() && problem.bytes > 1 ? kIndexedNarrowAndWide : kNarrowAndWide;
  return problem.bytes == 8 ? wide : narrow;
}

int64_t least_columns(const Problem& problem) {
  // A few long columns are quicker to pack into rows than to reduce with the narrowest vectors.
  const Axis reduced = problem.reduced[0];
  const bool few_long_columns = reduced.size >= kLongAxis && problem.bytes > 1 &&
                                reduced.in_stride > 1 && reduced.in_stride * problem.bytes < 32;
  return std::max<int64_t>((few_long_columns ? 32 : 16) / problem.bytes, 4);
}

// Such rows are packed together, so that each cache line is read once.
bool rows_interleave(const Problem& problem) {
  return !problem.kept.empty() && problem.kept[0].in_stride == 1 &&
         problem.reduced[0].size >= kLongAxis;
}

std::optional<size_t> column_axis(const Problem& problem) {
  const Axis reduced = problem.reduced[0];
  const bool short_search =
      problem.indexed() && reduced.in_stride != 1 && reduced.size < kShortAxis;
  const bool rows_fill = !short_search && fills_vectors(reduced, least_row(problem));
  size_t longest = 0;
  for (size_t i = 0; i < problem.kept.size(); ++i) {
    const Axis& axis = problem.kept[i];
    // A tiny strip takes longer to start than its elements would to pack along the next axis.
    const bool repays_strip = i + 1 == problem.kept.size() ||
                              problem.kept[i + 1].size < std::min(kShortAxis, 4 * axis.size) ||
                              axis.size * (reduced.size + 2) >= kLeastStripElements;
    if (repays_strip && fills_vectors(axis, least_columns(problem)) &&
        (axis.in_stride != 0 || !rows_fill)) {
      return rows_fill && reduced.in_stride <= axis.in_stride ? std::nullopt : std::optional(i);
    }
    longest = axis.size > problem.kept[longest].size ? i : longest;
  }
  const bool rows = rows_fill || problem.kept.empty() || reduced.size >= problem.kept[longest].size;
  return rows ? std::nullopt : std::optional(longest);
}

}  // namespace

size_t first_stage_axis(const Problem& problem) {
  // Indices need the fastest-counting axis first. Otherwise a long one keeps the scratch small.
  const Axes& reduced = problem.reduced;
  return problem.indexed() || reduced[0].size >= 2 * kShortAxis
             ? 0
             : std::ranges::max_element(reduced, {}, &Axis::size) - reduced.begin();
}

bool repays_nan_probe(const Problem& problem) {
  const Axis inner = problem.kept.empty() ? kSingle : problem.kept[0];
  const int64_t length = volume(problem.reduced);
  // Vectors are at their best along columns: many wide ones, or with only one value to find.
  const bool vectors_win =
      inner.in_stride == 1 && (problem.fold == simd::Fold::kValue ||
                               (inner.size >= kShortAxis && volume(problem.kept) > kManyColumns));
  return length >= (vectors_win ? kLongAxis : kShortAxis / 2) &&
         length * volume(problem.kept) >= kLeastProbedElements;
}

bool repays_transposing(const Problem& problem) {
  const Axes& kept = problem.kept;
  // It pays where only the order of the output keeps a short axis from joining the next.
  return kept.size() > 1 && kept[0].in_stride == 1 && kept[0].size < 2 * kShortAxis &&
         kept[1].in_stride == kept[0].size &&
         volume(kept) * problem.reduced[0].size >= kLeastTransposedElements;
}

int64_t longest_row(const Problem& problem) {
  if (problem.reduced[0].in_stride <= simd::longest_step(problem.bytes)) {
    return problem.reduced[0].size;
  }
  const int64_t rows = rows_interleave(problem)
                           ? std::bit_ceil<uint64_t>(std::min<int64_t>(problem.kept[0].size, 16))
                           : 1;
  return simd::kMaxPackedRowBytes / problem.bytes / rows;
}

bool arrange_for_vectors(Problem& problem) {
  Axes& kept = problem.kept;
  if (const auto axis = column_axis(problem)) {
    std::rotate(kept.begin(), kept.begin() + *axis, kept.begin() + *axis + 1);
    return true;
  }
  // Rows go in batches along the inner axis.
  if (kept.size() > 1 && !rows_interleave(problem) && kept[0].size < kShortAxis / 2 &&
      kept[1].size >= kShortAxis / 2) {
    std::swap(kept[0], kept[1]);
  }
  return false;
}

int64_t effort(const Problem& problem, bool columns) {
  const Axis& along = columns ? problem.kept[0] : problem.reduced[0];
  const int64_t outputs = volume(problem.kept);
  const int64_t half_scans =
      (problem.indexed() ? 4 : 2) + (columns ? 1 : 0) + (along.in_stride == 1 ? 0 : 6);
  const int64_t lines = outputs * problem.reduced[0].size / along.size;
  const int64_t per_line =
      columns ? kColumnsEffort : (problem.indexed() ? kIndexedRowEffort : kRowEffort);
  // Gathering goes by the element, however small that is.
  const int64_t bytes = along.in_stride > 2 ? std::max<int64_t>(problem.bytes, 4) : problem.bytes;
  return lines * (along.size * bytes * half_scans / 2 + per_line) +
         outputs * problem.second_bytes();
}

std::optional<size_t> shared_axis(const Problem& problem, bool columns, int64_t threads) {
  const Axes& kept = problem.kept;
  if (kept.empty()) {
    return std::nullopt;
  }
  // The axis with the longest stride gives each thread its own stretch of memory. But where there
  // is little to do for each output, threads must not take turns within its cache lines.
  const Axis reduced = problem.reduced[0];
  const auto merit = [&](const Axis& axis) {
    const bool shares_evenly = axis.size % threads == 0 || axis.size >= 8 * threads;
    const bool writes_apart =
        axis.size * axis.out_stride * problem.bytes * reduced.size >= threads * kLongRunBytes;
    return std::tuple(shares_evenly, writes_apart, shares_evenly ? axis.in_stride : axis.size);
  };
  const size_t best = std::ranges::max_element(kept, {}, merit) - kept.begin();
  const bool cuts_rows = columns && best == 0 && kept[0].in_stride < reduced.in_stride &&
                         (kept[0].size * problem.bytes < threads * kLongRunBytes ||
                          reduced.size >= kLongAxis * threads);
  const bool poor = !std::get<0>(merit(kept[best])) || cuts_rows;
  return poor && reduced.size >= kLeastRowsPerThread * threads ? std::nullopt : std::optional(best);
}

size_t probed_axis(Problem problem, int64_t threads) {
  problem.reduced = {kSingle};  // A probe reads only the start of each line.
  return shared_axis(problem, /*columns=*/false, threads).value_or(0);
}

}  // namespace npu_sim::kernels
