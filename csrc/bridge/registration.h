// Decides which kernel the dispatcher finds for each op on the device.
#pragma once

#include <initializer_list>
#include <string>

#include "bridge/plan.h"

namespace npu_sim::bridge {

// `name` is like "aten::add.Tensor"; the "aten::" may be left out.
c10::OperatorHandle find_op(const std::string& name);

// For the life of the process.
void register_kernel(const c10::OperatorHandle& op, c10::DispatchKey key,
                     c10::KernelFunction kernel);

// Runs these ops through the bridge with `kernel` in place of the CPU's.
void register_host_kernel(std::initializer_list<const char*> names, HostKernel kernel);

// Bridges every op that has no device kernel yet. Call it once, after all static registration.
void register_remaining_ops();

}  // namespace npu_sim::bridge
