// The CPU has no softmax from 16 bits to fp32, and its 16-bit log_softmax rounds each row's sum.
#include "op/registry.h"
#include "rules/precision.h"

namespace npu_sim::aten {
namespace {

template <bool kLog>
op::Results softmax(const op::Args& args) {
  constexpr runtime::DtypeSet kNarrow = runtime::dtype_set(at::kHalf, at::kBFloat16);
  if (args.flag("half_to_float") && runtime::contains(kNarrow, args.tensor("self").scalar_type())) {
    args.values[args.op.position_of("self")] = args.wide("self");
    args.values[args.op.position_of("half_to_float")] = false;
  } else if (kLog && rules::needs_widening(args, kNarrow)) {
    return rules::run_widened(args, kNarrow,
                              [](const op::Args& wide) { return wide.run_on_cpu(); });
  }
  return args.run_on_cpu();
}

const op::Kernels kKernels{{"_softmax", softmax<false>}, {"_log_softmax", softmax<true>}};

}  // namespace
}  // namespace npu_sim::aten
