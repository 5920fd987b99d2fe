#include "op/registry.h"
#include "runtime/memory/free_list.h"

namespace npu_sim::aten {
namespace {

// Each slice costs several hundred bytes of host memory, whatever it holds.
constexpr int64_t kMaxSlices = int64_t{1} << 24;

// An ordinary view, but for how it is allocated: malloc is a third of the time of a slice.
class Slice final : public c10::TensorImpl, public runtime::Recycled<Slice, 16384> {
 public:
  // Built without autograd's keys, it gets no version counter of its own to throw away.
  explicit Slice(const c10::TensorImpl& base)
      : TensorImpl(VIEW, c10::Storage(base.unsafe_storage()),
                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), base.dtype()) {
    key_set_ = base.key_set() - c10::python_ks;
    version_counter_ = base.version_counter();
  }
};

std::vector<at::Tensor> unbind(const at::Tensor& self, int64_t dim) {
  dim = c10::maybe_wrap_dim(dim, self.dim());
  const int64_t count = self.size(dim);
  TORCH_CHECK(count <= kMaxSlices, "unbind: dimension ", dim, " has ", count,
              " slices, more than the limit of ", kMaxSlices,
              " (2^24), and each would be a tensor object on the host. Use select(dim, i) for "
              "single slices, or split() for blocks of them.");
  at::DimVector sizes(self.sizes());
  at::DimVector strides(self.strides());
  sizes.erase(sizes.begin() + dim);
  strides.erase(strides.begin() + dim);

  std::vector<at::Tensor> slices;
  slices.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    slices.push_back(at::detail::make_tensor<Slice>(*self.unsafeGetTensorImpl()));
    slices.back().unsafeGetTensorImpl()->set_sizes_and_strides(
        sizes, strides, self.storage_offset() + i * self.stride(dim));
  }
  return slices;
}

const op::Kernels kUnbindKernels{op::direct("unbind.int", unbind)};

}  // namespace
}  // namespace npu_sim::aten
