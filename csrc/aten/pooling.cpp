// Max pooling gives int32 indices, or in 2-D before the 950 an int8 mask that only its backward
// reads.
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool3d_with_indices.h>

#include "op/registry.h"
#include "runtime/options.h"
#include "runtime/rules.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;

template <int kDims>
std::tuple<Tensor, Tensor> pool_on_cpu(const op::Args& args) {
  const auto sizes = [&](const char* name) { return args[name].toDimVector(); };
  return (kDims == 2 ? at::max_pool2d_with_indices : at::max_pool3d_with_indices)(
      args.tensor("self"), sizes("kernel_size"), sizes("stride"), sizes("padding"),
      sizes("dilation"), args.flag("ceil_mode"));
}

// The mask's shape is the chip's, and its contents ours: the indices, as int32. Only for a window
// of one element is there no room for them, and the result is then undefined.
Tensor indices_within(const Tensor& mask, const Tensor& pooled) {
  const int64_t bytes = 4 * pooled.numel();
  return bytes <= mask.numel()
             ? mask.reshape(-1).narrow(0, 0, bytes).view(at::kInt).view(pooled.sizes())
             : Tensor();
}

template <int kDims>
op::Results pool(const op::Args& args) {
  const auto [pooled, indices] = pool_on_cpu<kDims>(args);
  if (kDims != 2 || args.destination().defined() ||
      !runtime::uses_legacy_kernels(*runtime::rules().chip.family)) {
    return {pooled, indices.to(at::kInt)};
  }
  const at::DimVector window = args["kernel_size"].toDimVector();
  at::DimVector shape(pooled.sizes());
  shape.end()[-2] = window.front() * window.back();
  shape.end()[-1] = 32 * ((pooled.size(-2) * pooled.size(-1) + 15) / 16 + 1);
  const Tensor mask = pooled.new_zeros(shape, at::kChar);
  if (const Tensor place = indices_within(mask, pooled); place.defined()) {
    place.copy_(indices);
  }
  return {pooled, mask};
}

template <int kDims>
op::Results pool_backward(const op::Args& args) {
  Tensor indices = args.tensor("indices");
  if (indices.scalar_type() == at::kChar) {
    indices = indices_within(indices, args.tensor("grad_output"));
  }
  args.values[args.op.position_of("indices")] =
      indices.defined() ? indices.to(at::kLong) : std::get<1>(pool_on_cpu<kDims>(args));
  return args.run_on_cpu();
}

const op::Kernels kPoolingKernels{
    {"max_pool2d_with_indices", pool<2>},
    {"max_pool3d_with_indices", pool<3>},
    {"max_pool2d_with_indices_backward", pool_backward<2>},
    {"max_pool3d_with_indices_backward", pool_backward<3>},
};

}  // namespace
}  // namespace npu_sim::aten
