// npu_dtype_cast, and npu_format_cast with get_npu_format. A format is remembered, never applied.
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

constexpr int64_t kNchw = 0;
constexpr int64_t kNd = 2;
constexpr int64_t kNc1hwc0 = 3;
constexpr int64_t kFractalNz = 29;

struct Format final : c10::BackendMeta {
  explicit Format(int64_t format) : acl_format(format) {}
  int64_t acl_format;
};

const Tensor& input_of(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  args.require(input.is_privateuseone(), "expected an NPU tensor, but got one on ", input.device());
  return input;
}

op::Results dtype_cast(const op::Args& args) {
  const Tensor& input = input_of(args);
  return {input.to(input.device(), args.dtype("dtype").value_or(at::kFloat))};
}

op::Results format_cast(const op::Args& args) {
  const Tensor& input = input_of(args);
  const int64_t acl_format = args.integer("acl_format");
  TORCH_CHECK_NOT_IMPLEMENTED(
      acl_format == kNchw || acl_format == kNd || acl_format == kNc1hwc0 ||
          acl_format == kFractalNz,
      "npu_format_cast: acl_format ", acl_format,
      " is not simulated; use 0 (NCHW), 2 (ND), 3 (NC1HWC0) or 29 (FRACTAL_NZ).");
  const Tensor copy = input.clone(at::MemoryFormat::Contiguous);
  copy.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Format>(acl_format));
  return {copy};
}

op::Results get_format(const op::Args& args) {
  const Tensor& input = input_of(args);
  const auto* format = dynamic_cast<Format*>(input.unsafeGetTensorImpl()->get_backend_meta());
  return {format != nullptr ? format->acl_format : (input.dim() == 4 ? kNchw : kNd)};
}

const op::Kernels kKernels{
    {"npu::npu_dtype_cast", dtype_cast},
    {"npu::npu_format_cast.default", format_cast},
    {"npu::get_npu_format", get_format},
};

}  // namespace
}  // namespace npu_sim::npu
