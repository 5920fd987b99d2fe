// min and max, whole and along a dim; amin, amax, aminmax, argmin and argmax.
#include <ATen/MemoryOverlap.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/amax_meta.h>
#include <ATen/ops/amin_meta.h>
#include <ATen/ops/aminmax_meta.h>
#include <ATen/ops/argmax_meta.h>
#include <ATen/ops/argmin_meta.h>
#include <ATen/ops/max_meta.h>
#include <ATen/ops/min_meta.h>

#include "bridge/registration.h"
#include "kernels/dispatch.h"
#include "kernels/reduce.h"
#include "ops/structured.h"
#include "policy/result_rule.h"

namespace npu_sim::ops {
namespace {

using at::Tensor;
using kernels::DimSet;
using simd::Extreme;
using simd::Fold;

DimSet dims_of(const Tensor& self, std::optional<int64_t> dim) {
  return dim ? at::dim_list_to_bitset(*dim, self.dim()) : kernels::kAllDims;
}

// The kernel writes contiguous memory that its input does not share. Other outputs get a copy.
void reduce_into(const Tensor& self, DimSet dims, Fold fold, Extreme extreme, const Tensor& first,
                 const Tensor& second) {
  if (first.numel() == 0) {
    return;
  }
  const auto staged = [&](const Tensor& output) -> Tensor {
    const bool direct = !output.defined() || (output.is_contiguous() && !output.is_alias_of(self));
    return direct ? Tensor() : Tensor(at::detail::empty_cpu(output.sizes(), output.scalar_type()));
  };
  const auto address = [](const Tensor& stage, const Tensor& output) {
    return output.defined() ? (stage.defined() ? stage : output).mutable_data_ptr() : nullptr;
  };
  const Tensor first_stage = staged(first);
  const Tensor second_stage = staged(second);
  kernels::reduce(self, dims, fold, extreme, address(first_stage, first),
                  address(second_stage, second), policy::Delegation::saturates(self.scalar_type()));
  if (first_stage.defined()) {
    first.copy_(first_stage);
  }
  if (second_stage.defined()) {
    second.copy_(second_stage);
  }
}

// Dtypes that the CPU has no kernel for go to it all the same, for its error.
template <void (*kReduce)(const Tensor& self, const c10::Stack& arguments, Outputs& outputs),
          bool kTakesBool = true>
void reduction(const c10::OperatorHandle& op, c10::Stack& stack) {
  const Tensor& self = stack[0].toTensor();
  if (!kernels::has_loops(self.scalar_type()) || (!kTakesBool && self.scalar_type() == at::kBool)) {
    bridge::run_cpu_kernel(op, stack);
    return;
  }
  Outputs outputs(op, stack);
  kReduce(self, stack, outputs);
  outputs.return_on(stack);
}

template <Extreme kExtreme>
void whole(const Tensor& self, const c10::Stack& /*arguments*/, Outputs& outputs) {
  TORCH_CHECK(self.numel() > 0, kExtreme == Extreme::kMax ? "max" : "min",
              "(): Expected reduction dim to be specified for input.numel() == 0. Specify the "
              "reduction dim with the 'dim' argument.");
  outputs.prepare(0, {}, {}, self.options());
  reduce_into(self, kernels::kAllDims, Fold::kValue, kExtreme, outputs.tensors[0], {});
}

template <class Meta, Extreme kExtreme>
void over_dims(const Tensor& self, const c10::Stack& arguments, Outputs& outputs) {
  const at::DimVector dims = arguments[1].toDimVector();
  Structured<Meta>(outputs).meta(self, dims, arguments[2].toBool());
  reduce_into(self, dims.empty() ? kernels::kAllDims : at::dim_list_to_bitset(dims, self.dim()),
              Fold::kValue, kExtreme, outputs.tensors[0], {});
}

template <class Meta, Extreme kExtreme>
void with_indices(const Tensor& self, const c10::Stack& arguments, Outputs& outputs) {
  const int64_t dim = arguments[1].toInt();
  Structured<Meta>(outputs).meta(self, dim, arguments[2].toBool());
  reduce_into(self, dims_of(self, dim), Fold::kIndexed, kExtreme, outputs.tensors[0],
              outputs.tensors[1]);
}

template <class Meta, Extreme kExtreme>
void indices_only(const Tensor& self, const c10::Stack& arguments, Outputs& outputs) {
  const auto dim = arguments[1].toOptional<int64_t>();
  Structured<Meta>(outputs).meta(self, dim, arguments[2].toBool());
  const Tensor& indices = outputs.tensors[0];
  if (indices.numel() == self.numel()) {
    indices.zero_();
    return;
  }
  reduce_into(self, dims_of(self, dim), Fold::kIndexed, kExtreme,
              at::detail::empty_cpu({indices.numel()}, self.scalar_type()), indices);
}

void both(const Tensor& self, const c10::Stack& arguments, Outputs& outputs) {
  const auto dim = arguments[1].toOptional<int64_t>();
  Structured<at::meta::structured_aminmax>(outputs).meta(self, dim, arguments[2].toBool());
  reduce_into(self, dims_of(self, dim), Fold::kBoth, Extreme::kMax, outputs.tensors[0],
              outputs.tensors[1]);
}

// The CPU's max(out=) does not check the output's dtype the way that other reductions do.
template <Extreme kExtreme>
void whole_into(const c10::OperatorHandle& op, c10::Stack& stack) {
  const bool same_dtype = stack[0].toTensor().dtype() == stack[1].toTensor().dtype();
  (same_dtype ? reduction<whole<kExtreme>> : bridge::run_cpu_kernel)(op, stack);
}

const bool kRegistered = [] {
  using bridge::register_host_kernel;
  using enum Extreme;
  using namespace at::meta;
  register_host_kernel({"min"}, reduction<whole<kMin>>);
  register_host_kernel({"max"}, reduction<whole<kMax>>);
  register_host_kernel({"min.unary_out"}, whole_into<kMin>);
  register_host_kernel({"max.unary_out"}, whole_into<kMax>);
  register_host_kernel({"min.dim", "min.dim_min"},
                       reduction<with_indices<structured_min_dim, kMin>>);
  register_host_kernel({"max.dim", "max.dim_max"},
                       reduction<with_indices<structured_max_dim, kMax>>);
  register_host_kernel({"amin", "amin.out"}, reduction<over_dims<structured_amin, kMin>>);
  register_host_kernel({"amax", "amax.out"}, reduction<over_dims<structured_amax, kMax>>);
  register_host_kernel({"aminmax", "aminmax.out"}, reduction<both>);
  register_host_kernel({"argmin", "argmin.out"},
                       reduction<indices_only<structured_argmin, kMin>, false>);
  register_host_kernel({"argmax", "argmax.out"},
                       reduction<indices_only<structured_argmax, kMax>, false>);
  return true;
}();

}  // namespace
}  // namespace npu_sim::ops
