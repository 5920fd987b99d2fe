// torch_npu's ops for reading and clearing the overflow flag.
#include "op/registry.h"
#include "runtime/overflow_flag.h"
#include "runtime/rules.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

constexpr int64_t kStatusSize = 8;

op::Results alloc_status(const op::Args& args) {
  return {args.tensor("input").new_zeros({kStatusSize}, at::kFloat)};
}

Tensor clean_status(const op::Args& args) {
  const int64_t mode = args.integer("mode");
  args.require(mode == 0 || mode == 1, "mode only supports 0 or 1, but got ", mode);
  const bool older_api = runtime::rules().chip.family->float_status_in_place;
  return args.tensor("input").new_zeros({kStatusSize}, older_api ? at::kFloat : at::kInt);
}

op::Results get_status(const op::Args& args) {
  const Tensor status = clean_status(args);
  status[0].fill_(runtime::overflow_flag(args.card));
  if (!runtime::rules().chip.family->float_status_in_place) {
    return {status};
  }
  const Tensor& input = args.tensor("input");
  TORCH_CHECK(input.numel() == kStatusSize, "npu_get_float_status writes ", kStatusSize,
              " elements into its argument, which has ", input.numel(),
              "; make it with npu_alloc_float_status.");
  return {input.copy_(status.view(input.sizes()))};
}

op::Results clear_status(const op::Args& args) {
  const Tensor status = clean_status(args);
  runtime::clear_overflow_flag(args.card);
  return {status};
}

const op::Kernels kFloatStatusKernels{
    {"npu::npu_alloc_float_status", alloc_status},
    {"npu::npu_get_float_status", get_status},
    {"npu::npu_clear_float_status", clear_status},
};

}  // namespace
}  // namespace npu_sim::npu
