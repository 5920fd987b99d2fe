// What the bridge works out about an op once, from its schema and name.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

#include "policy/op_traits.h"

namespace npu_sim::bridge {

// Runs an op on a stack of host tensors, leaving its results there.
using HostKernel = void (*)(const c10::OperatorHandle& op, c10::Stack& stack);

// The HostKernel of every op that has no other.
void run_cpu_kernel(const c10::OperatorHandle& op, c10::Stack& stack);

// How often run_cpu_kernel has run, for tests that an op is native.
int64_t cpu_kernel_calls();

// For in-place ops that update only some elements: returns a mask of those, from the host
// arguments.
using WrittenMask = at::Tensor (*)(c10::ArrayRef<c10::IValue> arguments);

struct Plan {
  enum class Kind : uint8_t { kOther, kTensor, kTensors, kNumber, kDtype, kDevice, kGenerator };

  struct Argument {
    Kind kind;
    bool written;
    bool read;  // False for out= and for the target of a random fill, which may be uninitialised.
    bool selector;
    bool may_be_on_cpu;
    bool running_statistic;  // Batch norm updates these in training, and its schema does not say.
  };

  Plan(const c10::OperatorHandle& handle, HostKernel host_kernel);

  c10::OperatorHandle op;
  HostKernel kernel;
  policy::OpTraits traits;
  std::vector<Argument> arguments;
  size_t returns;
  bool read_only;
  WrittenMask written_mask;

  // Positions of the arguments that change what an op reads or writes.
  std::optional<int> accumulate;
  std::optional<int> training;
  std::optional<int> beta;
  std::optional<int> found_inf;
};

}  // namespace npu_sim::bridge
