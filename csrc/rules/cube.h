// What the matrix unit, or cube, makes of fp32 operands: HF32, or fp16.
#pragma once

#include "op/args.h"
#include "runtime/rules.h"

namespace npu_sim::rules {

// Replaces the operands that the record's `cube` names with their rounded values, still in fp32.
void round_cube_operands(const op::Args& args, const runtime::Rules& rules, bool is_step);

}  // namespace npu_sim::rules
