#include "kernels/elementwise.h"

#include <ATen/EmptyTensor.h>

#include <atomic>
#include <cstring>

#include "kernels/blocks.h"
#include "kernels/dispatch.h"
#include "kernels/threads.h"

namespace npu_sim::kernels {
namespace {

bool is_one_small_run(const at::Tensor& tensor) {
  return tensor.is_contiguous() && tensor.numel() > 0 && tensor.nbytes() < kGrainBytes;
}

// Calls visit(out, in, count) for each contiguous row of a tensor.
template <class VisitRow>
void for_each_row(const at::Tensor& tensor, bool in_place, const VisitRow& visit) {
  const int64_t bytes = tensor.element_size();
  for_each_block(LoopNest::over(tensor, in_place), [&](const simd::Block& block) {
    for (int64_t row = 0; row < block.rows; ++row) {
      const simd::Operand& input = block.inputs[0];
      const char* in = static_cast<const char*>(input.data) + row * input.row_stride * bytes;
      char* out =
          in_place ? static_cast<char*>(block.out) + row * block.out_row_stride * bytes : nullptr;
      if (in_place && out != in) {
        std::memcpy(out, in, block.columns * bytes);  // A packed row comes and goes in two buffers.
      }
      visit(out, in, block.columns);
    }
  });
}

}  // namespace

void select(const LoopNest& nest, c10::ScalarType dtype, simd::Selection selection, bool saturate) {
  const simd::Type type = checked_simd_type(dtype);
  for_each_block(
      nest, [&](const simd::Block& block) { loops().select(type, selection, block, saturate); },
      simd::longest_step(nest.input_bytes));
}

void classify(const LoopNest& nest, c10::ScalarType dtype, simd::FloatClass wanted) {
  const simd::Type type = checked_simd_type(dtype);
  for_each_block(
      nest, [&](const simd::Block& block) { loops().classify(type, wanted, block); },
      simd::longest_step(nest.input_bytes));
}

at::Tensor classify(const at::Tensor& tensor, simd::FloatClass wanted) {
  at::Tensor answers = at::detail::empty_cpu(tensor.sizes(), at::kBool);
  classify(LoopNest::of(answers, {&tensor}), tensor.scalar_type(), wanted);
  return answers;
}

double peak_magnitude(const at::Tensor& tensor) {
  const simd::Type type = checked_simd_type(tensor.scalar_type());
  if (is_one_small_run(tensor)) {
    return loops().peak_magnitude(type, tensor.const_data_ptr(), tensor.numel());
  }
  std::atomic<double> peak = 0;
  for_each_row(tensor, /*in_place=*/false, [&](void* /*out*/, const void* in, int64_t count) {
    const double found = loops().peak_magnitude(type, in, count);
    double seen = peak.load(std::memory_order_relaxed);
    while (found > seen && !peak.compare_exchange_weak(seen, found)) {
    }
  });
  return peak;
}

void saturate(const at::Tensor& tensor) {
  const simd::Type type = checked_simd_type(tensor.scalar_type());
  if (is_one_small_run(tensor)) {
    return loops().saturate(type, tensor.mutable_data_ptr(), tensor.numel());
  }
  for_each_row(tensor, /*in_place=*/true, [&](void* data, const void* /*in*/, int64_t count) {
    loops().saturate(type, data, count);
  });
}

bool unscale(const at::Tensor& tensor, float factor) {
  const simd::Type type = checked_simd_type(tensor.scalar_type());
  std::atomic<bool> finite = true;
  for_each_row(tensor, /*in_place=*/true, [&](void* data, const void* /*in*/, int64_t count) {
    if (!loops().unscale(type, data, count, factor)) {
      finite = false;
    }
  });
  return finite;
}

std::pair<at::Tensor, bool> rounded(const at::Tensor& tensor, int bits) {
  const at::Tensor dense =
      (tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()).resolve_neg();
  at::Tensor result = at::detail::empty_strided_cpu(dense.sizes(), dense.strides(), at::kFloat);
  auto* out = result.mutable_data_ptr<float>();
  const auto* in = dense.const_data_ptr<float>();
  std::atomic<bool> finite = true;
  share(dense.numel(), threads_for(8 * dense.numel()), [&](int64_t begin, int64_t end) {
    if (!loops().round(out + begin, in + begin, end - begin, bits)) {
      finite = false;
    }
  });
  return {std::move(result), finite};
}

at::Tensor row_major_copy(const at::Tensor& tensor) {
  at::Tensor result = at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  if (tensor.element_size() > 8 || tensor.is_conj() || tensor.is_neg()) {
    return result.copy_(tensor);
  }
  copy(LoopNest::of(result, {&tensor}));
  return result;
}

}  // namespace npu_sim::kernels
