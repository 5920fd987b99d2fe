// isnan, isinf, isfinite, isposinf and isneginf. They test the stored bits, in every mode.
#include <ATen/ops/isneginf_meta.h>
#include <ATen/ops/isposinf_meta.h>
#include <c10/core/CPUAllocator.h>

#include "aten/native/structured.h"
#include "kernels/dispatch.h"
#include "kernels/elementwise.h"
#include "kernels/threads.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;
using kernels::LoopNest;
using simd::FloatClass;

// The real and imaginary parts are each every other element of a real tensor.
Tensor classify_complex(const Tensor& self, FloatClass wanted) {
  Tensor answers = at::detail::empty_cpu(self.sizes(), at::kBool);
  const c10::DataPtr imaginary = c10::GetCPUAllocator()->allocate(answers.numel());
  LoopNest part = LoopNest::of(answers, {&self});
  part.input_bytes /= 2;
  for (LoopNest::Dim& dim : part.dims) {
    dim.strides[1] *= 2;
  }
  const at::ScalarType dtype = c10::toRealValueType(self.scalar_type());
  kernels::classify(part, dtype, wanted);
  part.data = {static_cast<char*>(imaginary.get()), part.data[1] + part.input_bytes};
  kernels::classify(part, dtype, wanted);

  LoopNest both = LoopNest::of(answers, {&answers, &answers});
  both.data[2] = part.data[0];
  using enum simd::Selection;
  kernels::select(both, at::kBool, wanted == FloatClass::kFinite ? kMinimum : kMaximum,
                  /*saturate=*/false);
  return answers;
}

Tensor classify_integers(const Tensor& self, FloatClass wanted) {
  Tensor answers = at::detail::empty_cpu(self.sizes(), at::kBool);
  bool* data = answers.mutable_data_ptr<bool>();
  const int64_t count = answers.numel();
  kernels::share(count, kernels::threads_for(2 * count), [=](int64_t begin, int64_t end) {
    std::memset(data + begin, wanted == FloatClass::kFinite ? 1 : 0, end - begin);
  });
  return answers;
}

template <FloatClass kWanted>
op::Results classify(const op::Args& args) {
  const Tensor& self = args.tensor("self");
  if (kernels::has_float_loops(self.scalar_type())) {
    return only(kernels::classify(self, kWanted));
  }
  if (self.is_floating_point()) {
    return only(args.run_on_cpu()[0].toTensor().contiguous());  // fp8
  }
  return only(self.is_complex() ? classify_complex(self, kWanted)
                                : classify_integers(self, kWanted));
}

template <class Meta, FloatClass kWanted>
op::Results classify_infinity(const op::Args& args) {
  const Tensor& self = args.tensor("self");
  const bool has_loops = kernels::has_float_loops(self.scalar_type());
  Outputs outputs(args);
  if ((!outputs.given && !self.is_complex() && self.is_contiguous()) ||
      (!has_loops && self.is_floating_point())) {
    return classify<kWanted>(args);
  }
  if (const Tensor& out = outputs.tensors[0]; has_loops && outputs.given &&
                                              out.scalar_type() == at::kBool &&
                                              is_obviously_writable(out, {&self})) {
    kernels::classify(LoopNest::of(out, {&self}), self.scalar_type(), kWanted);
  } else {
    Structured<Meta> iterator(outputs);
    iterator.meta(self);
    if (has_loops) {
      kernels::classify(LoopNest::of(iterator), self.scalar_type(), kWanted);
    } else {
      outputs.tensors[0].zero_();
    }
  }
  return outputs.take();
}

const op::Kernels kClassifyKernels{
    {"isnan", classify<FloatClass::kNan>},
    {"isinf", classify<FloatClass::kInf>},
    {"isfinite", classify<FloatClass::kFinite>},
    {"isposinf", classify_infinity<at::meta::structured_isposinf, FloatClass::kPosInf>},
    {"isneginf", classify_infinity<at::meta::structured_isneginf, FloatClass::kNegInf>},
};

}  // namespace
}  // namespace npu_sim::aten
