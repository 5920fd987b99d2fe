// npu_masked_fill_range: value[i] fills each range from start[i, j] to end[i, j] along an axis.
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

op::Results masked_fill_range(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  const Tensor& value = args.tensor("value");
  const Tensor& starts = args.tensor("start");
  const Tensor& ends = args.tensor("end");
  const int64_t axis = at::maybe_wrap_dim(args.integer("axis"), input.dim(), /*wrap_scalar=*/false);
  args.require(starts.dim() == 2 && starts.sizes() == ends.sizes(),
               "start and end must be 2-D and of one shape, but got ", starts.sizes(), " and ",
               ends.sizes());
  args.require(c10::isIntegralType(starts.scalar_type(), false) && starts.dtype() == ends.dtype(),
               "start and end must be integers of one dtype");
  args.require(value.dim() == 1 && value.size(0) == starts.size(0),
               "value must have an element for each row of start, but has the shape ",
               value.sizes());
  args.require(value.dtype() == input.dtype(), "value must have the input's dtype, ", input.dtype(),
               ", but has ", value.dtype());

  // Along the last of several axes, range j is for input[j]. Otherwise each is for all the input.
  const bool per_sample = axis > 0 && axis == input.dim() - 1;
  args.require(!per_sample || starts.size(1) <= input.size(0), "start has ", starts.size(1),
               " columns, but the input has only ", input.size(0), " samples");
  const Tensor result = input.clone(at::MemoryFormat::Contiguous);
  for (int64_t i = 0; i < starts.size(0); ++i) {
    for (int64_t j = 0; j < starts.size(1); ++j) {
      const auto start = starts[i][j].item<int64_t>();
      const auto end = ends[i][j].item<int64_t>();
      args.require(start >= end || (start >= 0 && end <= input.size(axis)), "the range from ",
                   start, " to ", end, " is out of bounds for the size ", input.size(axis));
      if (start < end) {
        (per_sample ? result.narrow(0, j, 1) : result).slice(axis, start, end).copy_(value[i]);
      }
    }
  }
  return {result};
}

const op::Kernels kMaskedFillRangeKernels{
    {"npu::npu_masked_fill_range", masked_fill_range,
     [](const op::Args& args) { return op::Results{args.empty_like("input")}; }},
};

}  // namespace
}  // namespace npu_sim::npu
