#pragma once

#include "launch/launch.h"

namespace npu_sim::graph {

// Throws if a card could not capture the launch, since the host would have to wait for it.
void check_capturable(const launch::Launch& launch);

// Gives the launch results of the right layout that hold zeros, and changes no value of the
// program's. Bad arguments raise here, as they do when a card captures them.
void rehearse(launch::Launch& launch, launch::KernelRef kernel);

}  // namespace npu_sim::graph
