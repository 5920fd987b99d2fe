// A reduction as pointers and axes.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <algorithm>

#include "kernels/join_axes.h"
#include "simd/simd.h"

namespace npu_sim::kernels {

using simd::Axis;
using Axes = c10::SmallVector<Axis, 6>;

inline constexpr Axis kSingle{.size = 1, .in_stride = 0, .out_stride = 0};

inline int64_t volume(c10::ArrayRef<Axis> axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) {
    count *= axis.size;
  }
  return count;
}

inline void coalesce(Axes& axes, bool may_reorder) {
  if (may_reorder && axes.size() > 1) {
    std::ranges::sort(axes, {},
                      [](const Axis& axis) { return std::pair(axis.in_stride, axis.out_stride); });
  }
  join_axes(axes, [](const Axis& inner, const Axis& outer) {
    return inner.size * inner.in_stride == outer.in_stride &&
           inner.size * inner.out_stride == outer.out_stride;
  });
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

struct Problem {
  simd::Type type;
  simd::Fold fold;
  simd::Extreme extreme;
  int64_t bytes;
  const char* input;
  char* first;
  char* second;
  Axes kept;
  Axes reduced;  // Fastest-counting first.
  bool saturates = false;

  [[nodiscard]] bool indexed() const { return fold == simd::Fold::kIndexed; }
  [[nodiscard]] int64_t second_bytes() const {
    return indexed() ? 8 : (fold == simd::Fold::kBoth ? bytes : 0);
  }

  void simplify() {
    coalesce(kept, /*may_reorder=*/true);
    coalesce(reduced, /*may_reorder=*/!indexed());
  }

  // Only the places from `begin` to `end` of one kept axis.
  [[nodiscard]] Problem part(size_t axis, int64_t begin, int64_t end) const {
    Problem narrowed = *this;
    narrowed.input += begin * kept[axis].in_stride * bytes;
    narrowed.first += begin * kept[axis].out_stride * bytes;
    narrowed.second += begin * kept[axis].out_stride * second_bytes();
    narrowed.kept[axis].size = end - begin;
    return narrowed;
  }

  // Hands `loop` the first reduced axis and the first two kept ones, at each place along the rest.
  template <class Loop>
  void run(const Loop& loop) const {
    const auto run_at = [&](int64_t in, int64_t out) {
      loop(simd::Reduction{.type = type,
                           .fold = fold,
                           .extreme = extreme,
                           .input = input + in * bytes,
                           .first_output = first + out * bytes,
                           .second_output = second + out * second_bytes(),
                           .reduced = reduced[0],
                           .inner = kept.empty() ? kSingle : kept[0],
                           .outer = kept.size() < 2 ? kSingle : kept[1],
                           .saturates = saturates});
    };
    if (kept.size() <= 2) {
      run_at(0, 0);
    } else {
      for_each_offset(c10::ArrayRef<Axis>(kept).slice(2), run_at);
    }
  }
};

}  // namespace npu_sim::kernels
