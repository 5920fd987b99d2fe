// torch_npu's ops for reading and clearing the overflow flag.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "runtime/overflow_flag.h"
#include "runtime/rules.h"

namespace npu_sim::ops {
namespace {

using at::Tensor;

constexpr int64_t kStatusSize = 8;

Tensor alloc_status(const Tensor& self) { return self.new_zeros({kStatusSize}, at::kFloat); }

Tensor clean_status(const Tensor& self, int64_t mode) {
  TORCH_CHECK(mode == 0 || mode == 1, "mode only supports 0 or 1, but got ", mode);
  const bool older_api = runtime::rules().chip.family->float_status_in_place;
  return self.new_zeros({kStatusSize}, older_api ? at::kFloat : at::kInt);
}

Tensor get_status(const Tensor& self, int64_t mode) {
  Tensor status = clean_status(self, mode);
  status[0].fill_(runtime::overflow_flag(self.device().index()));
  if (!runtime::rules().chip.family->float_status_in_place) {
    return status;
  }
  TORCH_CHECK(self.numel() == kStatusSize, "npu_get_float_status writes ", kStatusSize,
              " elements into its argument, which has ", self.numel(),
              "; make it with npu_alloc_float_status.");
  return self.copy_(status.view(self.sizes()));
}

Tensor clear_status(const Tensor& self, int64_t mode) {
  Tensor status = clean_status(self, mode);
  runtime::clear_overflow_flag(self.device().index());
  return status;
}

TORCH_LIBRARY_FRAGMENT(npu, m) {
  const auto on_npu = [](auto* kernel) {
    return torch::dispatch(c10::DispatchKey::PrivateUse1, kernel);
  };
  m.def("npu_alloc_float_status(Tensor self) -> Tensor", on_npu(alloc_status));
  m.def("npu_get_float_status(Tensor self, int mode=0) -> Tensor", on_npu(get_status));
  m.def("npu_clear_float_status(Tensor self, int mode=0) -> Tensor", on_npu(clear_status));
}

}  // namespace
}  // namespace npu_sim::ops
