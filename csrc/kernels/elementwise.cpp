#include "kernels/elementwise.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorIterator.h>

#include <atomic>
#include <cstring>

#include "kernels/dispatch.h"

namespace npu_sim::kernels {
namespace {

// Whether `run` returned true for every run.
template <class Predicate>
bool all_runs(const LoopNest& nest, const Predicate& run) {
  std::atomic<bool> all = true;
  for_each_run(nest, [&](void* out, const simd::Operand* inputs, int64_t count) {
    if (!run(out, inputs, count)) {
      all.store(false, std::memory_order_relaxed);
    }
  });
  return all.load(std::memory_order_relaxed);
}

// Adapts an in-place loop: a packed run arrives in one buffer and leaves in another.
template <class Update>
bool update_in_place(const at::Tensor& tensor, const Update& update) {
  const simd::Type type = checked_simd_type(tensor.scalar_type());
  const LoopNest nest = LoopNest::over(tensor, /*in_place=*/true);
  return all_runs(nest, [&](void* out, const simd::Operand* inputs, int64_t count) {
    if (out != inputs->data) {
      std::memcpy(out, inputs->data, count * nest.input_bytes);
    }
    return update(type, out, count);
  });
}

}  // namespace

bool select(const LoopNest& nest, c10::ScalarType dtype, simd::Selection selection, bool watch) {
  const simd::Type type = checked_simd_type(dtype);
  return all_runs(nest,
                  [&](void* out, const simd::Operand* inputs, int64_t count) {
                    return loops().select(type, selection, out, inputs, count, watch) || !watch;
                  }) &&
         watch;
}

void classify(const LoopNest& nest, c10::ScalarType dtype, simd::FloatClass wanted) {
  const simd::Type type = checked_simd_type(dtype);
  for_each_run(nest, [&](void* out, const simd::Operand* input, int64_t count) {
    auto* answers = static_cast<bool*>(out);
    loops().classify(type, wanted, answers, input->data, input->repeated ? 1 : count);
    if (input->repeated) {
      std::fill_n(answers, count, *answers);
    }
  });
}

at::Tensor classify(const at::Tensor& tensor, simd::FloatClass wanted) {
  if (tensor.is_contiguous()) {
    at::Tensor answers = at::detail::empty_cpu(tensor.sizes(), at::kBool);
    classify(LoopNest::flat(answers, {&tensor}), tensor.scalar_type(), wanted);
    return answers;
  }
  const at::Tensor unallocated;
  at::TensorIterator iterator;
  iterator.build_borrowing_unary_force_boolean_op(unallocated, tensor);
  classify(LoopNest::of(iterator), tensor.scalar_type(), wanted);
  return iterator.output();
}

double peak_magnitude(const at::Tensor& tensor) {
  const simd::Type type = checked_simd_type(tensor.scalar_type());
  if (tensor.is_contiguous() && tensor.numel() > 0 && tensor.nbytes() < kGrainBytes) {
    return loops().peak_magnitude(type, tensor.const_data_ptr(), tensor.numel());
  }
  std::atomic<double> peak = 0;
  for_each_run(LoopNest::over(tensor, /*in_place=*/false),
               [&](void* /*out*/, const simd::Operand* input, int64_t count) {
                 const double found = loops().peak_magnitude(type, input->data, count);
                 double seen = peak.load(std::memory_order_relaxed);
                 while (found > seen && !peak.compare_exchange_weak(seen, found)) {
                 }
               });
  return peak;
}

void saturate(const at::Tensor& tensor) {
  update_in_place(tensor, [](simd::Type type, void* data, int64_t count) {
    loops().saturate(type, data, count);
    return true;
  });
}

bool unscale(const at::Tensor& tensor, float factor) {
  return update_in_place(tensor, [&](simd::Type type, void* data, int64_t count) {
    return loops().unscale(type, data, count, factor);
  });
}

}  // namespace npu_sim::kernels
