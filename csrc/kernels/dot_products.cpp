#include "kernels/dot_products.h"

#include <ATen/EmptyTensor.h>

#include "kernels/dispatch.h"
#include "kernels/threads.h"

namespace npu_sim::kernels {

bool fit_dot_products(const at::Tensor& left, const at::Tensor& right) {
  const at::ScalarType dtype = right.scalar_type();
  return (dtype == at::kHalf || dtype == at::kBFloat16) && left.scalar_type() == dtype &&
         left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0) &&
         right.stride(0) == 1 && right.size(0) % simd::kDotLengthUnit == 0 &&
         right.size(1) % simd::kDotColumnUnit == 0 && !right.is_neg() &&
         loops().dot_products != nullptr;
}

at::Tensor dot_products(const at::Tensor& left, const at::Tensor& right) {
  const at::Tensor activations = left.to(at::kFloat).contiguous();
  at::Tensor out = at::detail::empty_cpu({left.size(0), right.size(1)}, at::kFloat);
  const auto* weights = static_cast<const int16_t*>(right.const_data_ptr());
  const simd::DotProducts whole{.type = checked_simd_type(right.scalar_type()),
                                .activations = activations.const_data_ptr<float>(),
                                .weight_stride = right.stride(1),
                                .out = out.mutable_data_ptr<float>(),
                                .out_stride = right.size(1),
                                .rows = left.size(0),
                                .length = left.size(1)};
  constexpr int64_t kUnit = simd::kDotColumnUnit;
  share(right.size(1) / kUnit, threads_for(right.numel() * (4 + whole.rows)),
        [&](int64_t begin, int64_t end) {
          simd::DotProducts part = whole;
          part.weights = weights + begin * kUnit * whole.weight_stride;
          part.out += begin * kUnit;
          part.columns = (end - begin) * kUnit;
          loops().dot_products(part);
        });
  return out;
}

}  // namespace npu_sim::kernels
