// add and sub, where the CPU's kernels round too often or refuse.
#include <ATen/ops/addcmul.h>
#include <ATen/ops/result_type.h>

#include "op/registry.h"
#include "rules/precision.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;

// On 16-bit floats the CPU rounds a number, alpha and their product before it adds.
template <int kSign>
op::Results add(const op::Args& args) {
  const Tensor& self = args.values[0].toTensor();
  const at::ScalarType dtype = self.scalar_type();
  if (dtype != at::kHalf && dtype != at::kBFloat16) {
    return args.run_on_cpu();
  }
  const Tensor& other = args.tensor("other");
  const at::Scalar alpha = args["alpha"].toScalar();
  if (!other.defined() || other.unsafeGetTensorImpl()->is_wrapped_number()) {
    const at::Scalar number = other.defined() ? other.item() : args["other"].toScalar();
    const auto term = static_cast<float>(number.toComplexDouble().real());
    const float rounded = dtype == at::kHalf ? float{at::Half(term)} : float{at::BFloat16(term)};
    return number.isComplex() || (rounded == term && alpha.equal(1))
               ? args.run_on_cpu()
               : rules::run_widened(args, runtime::dtype_set(dtype),
                                    [](const op::Args& wide) { return wide.run_on_cpu(); });
  }
  if (other.dtype() != self.dtype() || alpha.isComplex() || alpha.isBoolean() || alpha.equal(1)) {
    return args.run_on_cpu();
  }
  Tensor result = args.destination().defined() ? args.destination() : self.new_empty({0});
  if (args.op.arguments[0].written) {
    return {result.addcmul_(other, self.new_ones({}), kSign * alpha.toDouble())};
  }
  return {at::addcmul_out(result, self, other, self.new_ones({}), kSign * alpha.toDouble())};
}

// The CPU subtracts no bools.
op::Results subtract(const op::Args& args) {
  c10::IValue& self = args.values[0];
  c10::IValue& other = args.values[1];
  for (c10::IValue* operand : {&self, &other}) {
    if (operand->isTensor() && operand->toTensor().scalar_type() == at::kBool &&
        !args.op.arguments[operand - &self].written) {
      *operand = operand->toTensor().to(other.isTensor()
                                            ? at::result_type(self.toTensor(), other.toTensor())
                                            : at::result_type(self.toTensor(), other.toScalar()));
    }
  }
  return add<-1>(args);
}

const op::Kernels kAddKernels{{"add.Tensor", add<1>},
                              {"add.Scalar", add<1>},
                              {"sub.Tensor", subtract},
                              {"sub.Scalar", subtract}};

}  // namespace
}  // namespace npu_sim::aten
