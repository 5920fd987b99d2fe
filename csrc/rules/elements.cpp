#include "rules/elements.h"

#include <ATen/ops/view_as_real.h>

#include <cfloat>

#include "kernels/dispatch.h"
#include "kernels/elementwise.h"

namespace npu_sim::rules {
namespace {

constexpr int64_t kPieceElements = 1 << 20;

void split(std::vector<int64_t> shape, Part part, c10::function_ref<void(Part)> visit) {
  if (c10::multiply_integers(shape) <= kPieceElements) {
    return visit(part);
  }
  const auto dim =
      std::ranges::find_if(shape, [](int64_t size) { return size > 1; }) - shape.begin();
  const int64_t size = shape[dim];
  for (const auto& span : {std::pair<int64_t, int64_t>(0, size / 2), {size / 2, size - size / 2}}) {
    shape[dim] = span.second;
    split(
        shape,
        [&](const at::Tensor& whole) { return part(whole).narrow(dim, span.first, span.second); },
        visit);
  }
}

}  // namespace

at::Tensor float_values(const at::Tensor& tensor) {
  if (tensor.is_nested()) {
    return float_values(tensor.values());
  }
  if (tensor.layout() != at::kStrided || tensor._is_zerotensor() || tensor.numel() == 0) {
    return {};
  }
  if (tensor.is_complex()) {
    // The signs that are still pending do not matter here.
    return at::view_as_real(tensor.is_conj() ? tensor.conj() : tensor);
  }
  return kernels::has_float_loops(tensor.scalar_type()) ? tensor : at::Tensor();
}

bool has_non_finite(const at::Tensor& tensor) {
  const at::Tensor values = float_values(tensor);
  return values.defined() && !std::isfinite(kernels::peak_magnitude(values));
}

kernels::Range finite_range(const at::Tensor& values) {
  kernels::Range range{INFINITY, -INFINITY};
  for_each_piece(values.sizes(), [&](Part part) {
    const auto with = [&](double other) {
      return kernels::value_range(part(values).nan_to_num(other, other, other));
    };
    range = {std::min(range.low, with(INFINITY).low), std::max(range.high, with(-INFINITY).high)};
  });
  return range;
}

double mask_ceiling(c10::ScalarType dtype) {
  constexpr double kFloat16Max = 65504;
  constexpr double kBFloat16Max = 0x1.FEp127;
  // A mask of the lowest value is still a mask after scores have been added to it.
  constexpr double kMaskShare = 255.0 / 256;
  return -kMaskShare *
         (dtype == at::kHalf ? kFloat16Max : (dtype == at::kDouble ? DBL_MAX : kBFloat16Max));
}

at::Tensor where_class(const at::Tensor& values, simd::FloatClass wanted) {
  return kernels::classify(values, wanted).view(at::kByte);
}

void for_each_piece(at::IntArrayRef shape, c10::function_ref<void(Part)> visit) {
  split(shape.vec(), [&](const at::Tensor& whole) { return whole.expand(shape); }, visit);
}

}  // namespace npu_sim::rules
