// Decides which kernel the dispatcher finds for each op on the device.
#pragma once

#include <string_view>

#include "op/spec.h"

namespace npu_sim::launch {

// Registers every declared kernel, and the CPU's for every other op. Call it once.
void install();

// These last for the life of the process.
c10::OperatorHandle define_op(c10::FunctionSchema schema);
c10::OperatorHandle define_op(std::string_view schema);
void register_kernel(const c10::OperatorHandle& op, c10::DispatchKey key,
                     c10::KernelFunction kernel);

// Asking for its gradient then raises, in forward mode too.
void refuse_gradient(const c10::OperatorHandle& op);

struct AtenOp {
  c10::OperatorHandle handle;
  const chip::OpRecord& record;
};

const std::vector<AtenOp>& all_aten_ops();

}  // namespace npu_sim::launch
