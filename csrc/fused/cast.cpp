// npu_dtype_cast, and npu_format_cast with get_npu_format. A format is remembered, never applied.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace npu_sim::fused {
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

void check_on_npu(const Tensor& tensor, const char* op) {
  TORCH_CHECK(tensor.is_privateuseone(), op, ": expected an NPU tensor, but got one on ",
              tensor.device());
}

Tensor dtype_cast(const Tensor& input, at::ScalarType dtype) {
  check_on_npu(input, "npu_dtype_cast");
  return input.to(input.device(), dtype);
}

Tensor format_cast(const Tensor& input, int64_t acl_format, std::optional<int64_t> customize_dtype,
                   std::optional<int64_t> input_dtype) {
  check_on_npu(input, "npu_format_cast");
  TORCH_CHECK_NOT_IMPLEMENTED(
      !customize_dtype && !input_dtype,
      "npu_format_cast: customize_dtype and input_dtype are not simulated.");
  TORCH_CHECK_NOT_IMPLEMENTED(
      acl_format == kNchw || acl_format == kNd || acl_format == kNc1hwc0 ||
          acl_format == kFractalNz,
      "npu_format_cast: acl_format ", acl_format,
      " is not simulated; use 0 (NCHW), 2 (ND), 3 (NC1HWC0) or 29 (FRACTAL_NZ).");
  Tensor copy = input.clone(at::MemoryFormat::Contiguous);
  copy.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Format>(acl_format));
  return copy;
}

int64_t get_format(const Tensor& input) {
  check_on_npu(input, "get_npu_format");
  const auto* format = dynamic_cast<Format*>(input.unsafeGetTensorImpl()->get_backend_meta());
  return format != nullptr ? format->acl_format : (input.dim() == 4 ? kNchw : kNd);
}

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def("npu_dtype_cast(Tensor input, ScalarType dtype) -> Tensor", dtype_cast);
  m.def(
      "npu_format_cast(Tensor input, int acl_format, *, int? customize_dtype=None,"
      " int? input_dtype=None) -> Tensor",
      format_cast);
  m.def("get_npu_format(Tensor input) -> int", get_format);
}

}  // namespace
}  // namespace npu_sim::fused
