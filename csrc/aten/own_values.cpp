// Small ops for which the chip defines other values than the CPU does. docs/ops.md lists them.
#include <ATen/ops/remainder.h>
#include <ATen/ops/where.h>

#include "op/registry.h"
#include "runtime/options.h"
#include "runtime/rules.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;

op::Results gelu(const op::Args& args) {
  if (runtime::uses_legacy_kernels(*runtime::rules().chip.family)) {
    args.values[args.op.position_of("approximate")] = "tanh";
  }
  return args.run_on_cpu();
}

op::Results one_hot(const op::Args& args) {
  const Tensor& self = args.tensor("self");
  int64_t classes = args.integer("num_classes");
  args.require(c10::isIntegralType(self.scalar_type(), /*includeBool=*/false),
               "only applicable to an index tensor of integers, but got ", self.scalar_type());
  args.require(classes >= -1,
               "not yet support negative num_classes, when num_classes less than -1");
  args.require(self.numel() != 0 || classes > 0,
               "can not infer total number of classes from empty tensor.");
  if (classes == -1) {
    classes = std::max<int64_t>(self.max().item<int64_t>() + 1, 1);
  }
  at::DimVector shape(self.sizes());
  shape.push_back(classes);
  const Tensor result = self.new_zeros(shape);
  if (classes != 0) {
    const Tensor wanted = self.to(at::kLong).unsqueeze(-1);
    const Tensor place = wanted.clamp(0, classes - 1);
    result.scatter_(-1, place, place.eq(wanted).to(self.scalar_type()));
  }
  return {result};
}

// An integer modulo 0 is itself.
op::Results remainder(const op::Args& args) {
  const auto is_integer = [](const c10::IValue& value) {
    return value.isTensor() ? c10::isIntegralType(value.toTensor().scalar_type(), true)
                            : value.toScalar().isIntegral(true);
  };
  const c10::IValue& self = args["self"];
  const c10::IValue& other = args["other"];
  if (!is_integer(self) || !is_integer(other) ||
      (other.isTensor() ? other.toTensor().all().item<bool>() : other.toScalar().toBool())) {
    return args.run_on_cpu();
  }
  if (!other.isTensor()) {
    return {self.toTensor().clone()};
  }
  const Tensor is_zero = other.toTensor().logical_not();
  const Tensor divisor = other.toTensor().masked_fill(is_zero, 1);
  const Tensor rest = self.isTensor() ? self.toTensor().remainder(divisor)
                                      : at::remainder(self.toScalar(), divisor);
  return {self.isTensor() ? at::where(is_zero, self.toTensor(), rest).to(rest.scalar_type())
                          : rest.masked_fill(is_zero, self.toScalar())};
}

// What rounds to zero gives +0.
op::Results round(const op::Args& args) {
  op::Results results = args.run_on_cpu();
  if (results[0].toTensor().is_floating_point()) {
    results[0].toTensor().add_(0);
  }
  return results;
}

// Where +0 and -0 count as two values, they are told apart as integers in the same order.
op::Results unique(const op::Args& args) {
  const Tensor& self = args.tensor("self");
  const at::ScalarType dtype = self.scalar_type();
  if (!runtime::rules().chip.family->unique_has_two_zeros || !self.is_floating_point() ||
      self.itemsize() == 1) {
    return args.run_on_cpu();
  }
  const Tensor signs = self.masked_select(self.eq(0)).signbit();
  if (!signs.any().item<bool>() || signs.all().item<bool>()) {
    return args.run_on_cpu();
  }
  const size_t bytes = self.itemsize();
  const auto reorder = [&](const Tensor& bits) {
    return bits.where(bits.ge(0), bits.bitwise_xor(INT64_MAX >> (64 - 8 * bytes)));
  };
  const at::ScalarType wide = bytes == 4 ? at::kInt : at::kLong;
  args.values[0] = reorder(self.view(bytes == 2 ? at::kShort : wide));
  op::Results results = args.run_on_cpu();
  results[0] = reorder(results[0].toTensor()).view(dtype);
  return results;
}

const op::Kernels kOwnValuesKernels{{"_unique", unique},     {"_unique2", unique},
                                    {"gelu", gelu},          {"gelu_backward", gelu},
                                    {"one_hot", one_hot},    {"remainder", remainder},
                                    {"round.default", round}};

}  // namespace
}  // namespace npu_sim::aten
