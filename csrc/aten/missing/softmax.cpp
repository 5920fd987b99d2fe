// The CPU has no softmax from 16 bits to fp32, and its 16-bit log_softmax rounds each row's sum.
#include <ATen/Parallel.h>

#include "op/registry.h"
#include "rules/precision.h"

namespace npu_sim::aten {
namespace {

// A few rows at a time, so that their fp32 copies stay in the cache.
op::Results log_softmax_in_fp32(const op::Args& args) {
  const at::Tensor& self = args.tensor("self");
  const int64_t dim = at::maybe_wrap_dim(args.integer("dim"), self.dim());
  if (dim != self.dim() - 1 || self.numel() == 0) {
    return {args.like("self", args.wide("self").log_softmax(dim))};
  }
  const at::Tensor rows = self.reshape({-1, self.size(dim)});
  const at::Tensor result = rows.new_empty(rows.sizes());
  const int64_t step = at::get_num_threads() * std::max<int64_t>((1 << 16) / rows.size(1), 1);
  for (int64_t row = 0; row < rows.size(0); row += step) {
    result.slice(0, row, row + step)
        .copy_(op::widened(rows.slice(0, row, row + step)).log_softmax(1));
  }
  return {result.view(self.sizes())};
}

template <bool kLog>
op::Results softmax(const op::Args& args) {
  constexpr runtime::DtypeSet kNarrow = runtime::dtype_set(at::kHalf, at::kBFloat16);
  if (args.flag("half_to_float") && runtime::contains(kNarrow, args.tensor("self").scalar_type())) {
    args.values[args.op.position_of("self")] = args.wide("self");
    args.values[args.op.position_of("half_to_float")] = false;
  } else if (kLog && rules::needs_widening(args, kNarrow)) {
    return log_softmax_in_fp32(args);
  }
  return args.run_on_cpu();
}

op::Results backward(const op::Args& args) {
  const at::ScalarType wanted = args["input_dtype"].toScalarType();
  if (!c10::isReducedFloatingType(wanted) ||
      args.tensor("grad_output").scalar_type() != at::kFloat || args.destination().defined()) {
    return args.run_on_cpu();
  }
  args.values[args.op.position_of("input_dtype")] = at::kFloat;
  return {args.run_on_cpu()[0].toTensor().to(wanted)};
}

const op::Kernels kSoftmaxKernels{{"_softmax_backward_data", backward},
                                  {"_log_softmax_backward_data", backward},
                                  {"_softmax", softmax<false>},
                                  {"_log_softmax", softmax<true>}};

}  // namespace
}  // namespace npu_sim::aten
