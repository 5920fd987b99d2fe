// Some backward formulas divide 0 by 0 and then mask the result, as norm's does at zero. That is no
// overflow, but it only shows once the formula has run. So its findings wait here until then.
#pragma once

#include <functional>

#include "launch/launch.h"

namespace npu_sim::trace {

// If this thread is in a backward formula, takes `report`, to call or drop later, and returns true.
bool hold_for_formula(const std::function<void()>& report);

// Call these before and after each launch.
void settle_finished_formula();
void follow_non_finite_values(const launch::Launch& launch);

}  // namespace npu_sim::trace
