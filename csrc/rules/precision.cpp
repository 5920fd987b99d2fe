#include "rules/precision.h"

namespace npu_sim::rules {

using op::Fact;

bool can_widen(const op::Args& args, runtime::DtypeSet dtypes) {
  const at::ScalarType dtype = args.values[0].toTensor().scalar_type();
  bool uniform = runtime::contains(dtypes, dtype);
  for (size_t i = 1; uniform && i < args.values.size(); ++i) {
    op::for_each_tensor(args.values[i], [&](const at::Tensor& tensor) {
      uniform = tensor.scalar_type() == dtype ||
                (tensor.scalar_type() == at::kFloat &&
                 args.op.record.names(Fact::kKeepsFp32, args.op.arguments[i].name));
    });
  }
  return uniform;
}

op::Results run_widened(const op::Args& args) {
  const at::ScalarType dtype = args.values[0].toTensor().scalar_type();
  const at::ScalarType wide = c10::isReducedFloatingType(dtype) ? at::kFloat : at::kDouble;
  for (size_t i = 0; i < args.values.size(); ++i) {
    if (args.op.arguments[i].holds_tensors()) {
      args.values[i] = op::map_tensors(args.values[i], [&](const at::Tensor& tensor) {
        return args.op.arguments[i].out ? tensor.new_empty({0}, wide) : tensor.to(wide);
      });
    }
  }
  op::Results results = args.run_on_cpu();
  for (size_t i = 0; i < results.size(); ++i) {
    // A result with a destination is rounded on its way there.
    if (!args.op.returned[i] &&
        !args.op.record.names(Fact::kKeepsFp32, args.op.handle.schema().returns()[i].name())) {
      results[i] = op::map_tensors(results[i], [&](const at::Tensor& x) { return x.to(dtype); });
    }
  }
  return results;
}

}  // namespace npu_sim::rules
