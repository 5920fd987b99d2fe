// The one way to declare a kernel. A file ends with a list of those that it has:
//
//   const op::Kernels kMyKernels{{"amax", amax}, {"npu::npu_swiglu", swiglu, swiglu_shape}};
//
// That only adds to a list, which launch::install() reads when a failure can be an ImportError.
#pragma once

#include <torch/library.h>

#include "op/args.h"

namespace npu_sim::op {

struct Declaration {
  using Function = Results (*)(const Args&);

  // As in a record, this also stands for the op's in-place and out= forms.
  std::string_view op;

  // Takes and returns CPU tensors. It may write to Args::destination(), and need not.
  Function kernel = nullptr;

  // For torch_npu's ops: returns empty results, from arguments whose sizes may be symbolic.
  Function shapes = nullptr;

  // See direct().
  std::function<torch::CppFunction()> typed;
  c10::DispatchKey key = c10::DispatchKey::PrivateUse1;
};

// For one overload that does no device work of its own, such as a view. It gets the device tensors.
template <class Function>
Declaration direct(std::string_view op, Function* function,
                   c10::DispatchKey key = c10::DispatchKey::PrivateUse1) {
  return {.op = op, .typed = [function] { return torch::CppFunction(function); }, .key = key};
}

// As direct(), in place of a composite. Autograd sees the ops that it calls.
template <class Function>
Declaration composite(std::string_view op, Function* function) {
  return direct(op, function, c10::DispatchKey::CompositeImplicitAutograd);
}

inline std::vector<Declaration>& declarations() {
  static std::vector<Declaration> all;
  return all;
}

struct Kernels {
  Kernels(std::initializer_list<Declaration> own) {
    declarations().insert(declarations().end(), own);
  }
};

// For registrations of other kinds, which install() also makes.
struct Setup {
  static std::vector<void (*)()>& all() {
    static std::vector<void (*)()> functions;
    return functions;
  }

  explicit Setup(void (*function)()) { all().push_back(function); }
};

}  // namespace npu_sim::op
