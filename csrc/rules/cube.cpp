#include "rules/cube.h"

#include "kernels/elementwise.h"
#include "rules/refusal.h"
#include "rules/saturation.h"
#include "runtime/options.h"

namespace npu_sim::rules {

using runtime::CubeMath;

void round_cube_operands(const op::Args& args, const runtime::Rules& rules, bool is_step) {
  const chip::Family& family = *rules.chip.family;
  const CubeMath math = runtime::cube_math(family, args.op.record.names(op::Fact::kCube, "conv"));
  const bool has_fp32 = family.hf32_bits != 0;
  const bool may_be_fp16 = math == CubeMath::kFp16 || math == CubeMath::kAllowDownPrecision;
  if (has_fp32 && (math == CubeMath::kKeepDtype || math == CubeMath::kFp32Add)) {
    return;
  }
  for (const size_t position : args.op.cube_operands) {
    const at::Tensor operand = args.values[position].toTensor();
    if (operand.scalar_type() != at::kFloat || operand._is_zerotensor()) {
      continue;
    }
    if (!has_fp32 && !may_be_fp16) {
      if (!runtime::uses_jit(family)) {
        refuse(args.op.name, operand.unsafeGetTensorImpl(),
               aclnn_error(args.op,
                           "The soc version does not support bf16 / fp32 for calculations, please "
                           "change the setting of cubeMathType or the Dtype of input tensor."));
      }
      return;
    }
    const bool is_fp16 = math == CubeMath::kFp16 || !has_fp32;
    auto [rounded, is_finite] =
        kernels::rounded(operand, is_fp16 ? simd::kFloat16Range : family.hf32_bits);
    if (is_fp16 && !is_finite && !is_step && results_are_checked(rules)) {
      rounded = ResultCheck(args, rules).cast(operand, at::kHalf).first.to(at::kFloat);
    }
    args.values[position] = std::move(rounded);
  }
}

}  // namespace npu_sim::rules
