// Chooses how to run a simplified reduction. The choices change its speed, and never its result.
#pragma once

#include <optional>

#include "kernels/problem.h"

namespace npu_sim::kernels {

// The position of the reduced axis to reduce first, when there are several.
size_t first_stage_axis(const Problem& problem);

// Whether, were the input full of NaN, a scalar loop that stops at each line's first would win.
bool repays_nan_probe(const Problem& problem);

// The rest are for one reduced axis.

// Whether to reduce into scratch that is in the input's order, and transpose that to the output.
bool repays_transposing(const Problem& problem);

// Puts the kept axis for the loop's inner one first. Returns whether vectors run along it, and not
// along the reduced axis.
bool arrange_for_vectors(Problem& problem);

// The most elements of a row that an arranged problem should take at once.
int64_t longest_row(const Problem& problem);

// The time that an arranged problem takes, as the bytes that a plain scan would read in it.
int64_t effort(const Problem& problem, bool columns);

// The kept axis to share between threads, or nothing if they had better share the reduced one.
std::optional<size_t> shared_axis(const Problem& problem, bool columns, int64_t threads);

// The same for the NaN probe, which needs a kept axis.
size_t probed_axis(Problem problem, int64_t threads);

}  // namespace npu_sim::kernels
