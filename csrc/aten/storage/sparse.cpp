// Sparse COO tensors, as far as torch_npu has them: enough for the gradients of embedding and
// gather. Their indices and values are dense tensors on the card, and all work is done by ops on
// those.
#include <ATen/ops/_coalesced_native.h>
#include <ATen/ops/_indices_native.h>
#include <ATen/ops/_nnz_native.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors_native.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_native.h>
#include <ATen/ops/_to_dense_native.h>
#include <ATen/ops/_to_sparse_native.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/_values_native.h>
#include <ATen/ops/add_native.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/clone_native.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/copy_sparse_to_sparse_native.h>
#include <ATen/ops/dense_dim_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/indices_native.h>
#include <ATen/ops/is_coalesced_native.h>
#include <ATen/ops/sparse_dim_native.h>
#include <ATen/ops/sparse_resize_and_clear_native.h>
#include <ATen/ops/values_native.h>
#include <ATen/ops/zero_native.h>

#include "op/registry.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;

// Each entry's place, with the sparse dimensions counted as one.
Tensor flat_indices(const Tensor& sparse) {
  Tensor flat = sparse._indices().new_zeros({sparse._nnz()});
  for (int64_t dim = 0; dim < sparse.sparse_dim(); ++dim) {
    flat = sparse._indices()[dim].add(flat, sparse.size(dim));
  }
  return flat;
}

Tensor coalesce(const Tensor& self) {
  const auto [places, entry, counts] =
      at::_unique2(flat_indices(self), /*sorted=*/true, /*return_inverse=*/true);
  at::DimVector shape(self._values().sizes());
  shape[0] = places.numel();
  const Tensor values = self._values().new_zeros(shape).index_add_(0, entry, self._values());
  const Tensor indices = places.new_empty({self.sparse_dim(), places.numel()});
  return at::_sparse_coo_tensor_unsafe(indices.index_copy_(1, entry, self._indices()), values,
                                       self.sizes(), self.options())
      ._coalesced_(true);
}

Tensor& add(const Tensor& self, const Tensor& other, const at::Scalar& alpha, Tensor& out) {
  TORCH_CHECK(other.is_sparse(),
              "add(sparse, dense) is not supported. Use add(dense, sparse) instead.");
  TORCH_CHECK(self.sizes() == other.sizes(),
              "add: expected 'self' and 'other' to have same size, but self has size ",
              self.sizes(), " while other has size ", other.sizes());
  const Tensor scaled =
      (alpha.equal(1) ? other._values() : other._values().mul(alpha)).to(out.scalar_type());
  if (self.is_sparse()) {
    const bool is_empty = self._nnz() == 0;  // Its sparse dimensions may then be others.
    return out.copy_(at::_sparse_coo_tensor_unsafe(
        is_empty ? other._indices() : at::cat({self._indices(), other._indices()}, 1),
        is_empty ? scaled : at::cat({self._values().to(out.scalar_type()), scaled}), self.sizes(),
        out.options()));
  }
  out.resize_as_(self).copy_(self);
  if (other.sparse_dim() == 0) {
    return out.add_(scaled.sum(0));
  }
  const std::vector<Tensor> rows = other._indices().unbind();
  return out.index_put_(c10::List<std::optional<Tensor>>(
                            std::vector<std::optional<Tensor>>(rows.begin(), rows.end())),
                        scaled, /*accumulate=*/true);
}

Tensor empty_sparse(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout> layout, std::optional<c10::Device> device,
                    std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  return at::native::empty_sparse(size, dtype, layout, device, pin_memory, format);
}

template <class Function>
op::Declaration sparse(std::string_view op, Function* function) {
  return op::direct(op, function, c10::DispatchKey::SparsePrivateUse1);
}

namespace with_torchs_names {

using namespace at::native;
using ToSparse = Tensor (*)(const Tensor&, std::optional<at::Layout>, at::OptionalIntArrayRef,
                            std::optional<int64_t>);

const op::Kernels kSparseKernels{
    sparse("_coalesce", aten::coalesce),
    sparse("add.out", aten::add),
    sparse("empty.memory_format", aten::empty_sparse),
    sparse("add.Tensor", add_sparse),
    sparse("add_.Tensor", add_sparse_),
    sparse("_sparse_coo_tensor_with_dims", new_with_dims_sparse),
    sparse("_sparse_coo_tensor_with_dims_and_tensors", new_with_dims_and_tensor_sparse_symint),
    sparse("_indices", _indices_sparse),
    sparse("_values", _values_sparse),
    sparse("indices", indices_sparse),
    sparse("values", values_sparse),
    sparse("_nnz", _nnz_sparse),
    sparse("sparse_dim", sparse_dim_sparse),
    sparse("dense_dim", dense_dim_sparse),
    sparse("is_coalesced", is_coalesced_sparse),
    sparse("_coalesced_", _coalesced_sparse_),
    sparse("sparse_resize_and_clear_", sparse_resize_and_clear_),
    sparse("empty_like", empty_like_sparse_coo),
    sparse("clone", clone_sparse),
    sparse("copy_", copy_sparse_wrapper_),
    sparse("copy_sparse_to_sparse_", copy_sparse_),
    sparse("zero_", zero_sparse_),
    sparse("_to_dense", sparse_to_dense),
    op::direct("_to_sparse", static_cast<ToSparse>(dense_to_sparse)),
    op::direct("_to_sparse.sparse_dim",
               static_cast<Tensor (*)(const Tensor&, int64_t)>(dense_to_sparse)),
};

}  // namespace with_torchs_names
}  // namespace
}  // namespace npu_sim::aten
