// The baseline for programs.py: PyTorch's copying cpu_fallback in place of our entries.
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

namespace {

void copy_and_run(const c10::OperatorHandle& op, c10::Stack* stack) {
  at::native::cpu_fallback(op, stack);
}

at::Tensor copy_and_resize(const at::Tensor& source, const at::Tensor& target) {
  return target.resize_(source.sizes()).copy_(source);
}

void use_stock_fallback(const std::string& name) {
  static torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                __FILE__, __LINE__);
  library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<copy_and_run>());
}

TORCH_LIBRARY(benchmark, m) { m.def("use_stock_fallback", use_stock_fallback); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("_copy_from_and_resize", copy_and_resize); }

}  // namespace
