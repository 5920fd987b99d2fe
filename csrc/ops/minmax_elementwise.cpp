// minimum, maximum, fmin, fmax and the clamp family. Dtypes that the CPU has no kernel for go to it
// all the same, for its error.
#include <ATen/Dispatch.h>
#include <ATen/ops/clamp_max_meta.h>
#include <ATen/ops/clamp_meta.h>
#include <ATen/ops/clamp_min_meta.h>
#include <ATen/ops/fmax_meta.h>
#include <ATen/ops/fmin_meta.h>
#include <ATen/ops/maximum_meta.h>
#include <ATen/ops/minimum_meta.h>

#include <cmath>

#include "bridge/registration.h"
#include "kernels/dispatch.h"
#include "kernels/elementwise.h"
#include "kernels/output_layout.h"
#include "ops/structured.h"
#include "policy/result_rule.h"

namespace npu_sim::ops {
namespace {

using at::Scalar;
using at::Tensor;
using kernels::LoopNest;
using simd::Selection;

void run_selection(const LoopNest& nest, at::ScalarType dtype, Selection selection) {
  kernels::select(nest, dtype, selection, policy::Delegation::saturates(dtype));
}

// Whether the call needs none of TensorIterator's work. If so, its output is ready.
bool prepare_plainly(Outputs& outputs, kernels::Inputs inputs) {
  const at::ScalarType dtype = inputs[0]->scalar_type();
  const auto needs_no_cast = [&](const at::TensorBase* tensor) {
    return tensor->scalar_type() == dtype && !tensor->unsafeGetTensorImpl()->is_wrapped_number();
  };
  if (!kernels::has_loops(dtype) || !std::ranges::all_of(inputs, needs_no_cast)) {
    return false;
  }
  Tensor& output = outputs.tensors[0];
  if (outputs.given) {
    return needs_no_cast(&output) && kernels::is_obviously_writable(output, inputs);
  }
  output = kernels::obvious_output(inputs, dtype).value_or(at::TensorBase());
  return output.defined();
}

// Plans the loop, by `meta` if it is not plain, and has `compute(nest, dtype)` run it. That returns
// false for a case that the CPU kernel should report on.
template <class Meta, class CallMeta, class Compute>
void run_elementwise(const c10::OperatorHandle& op, c10::Stack& stack, kernels::Inputs inputs,
                     bool may_be_plain, const CallMeta& meta, const Compute& compute) {
  Outputs outputs(op, stack);
  bool done = false;
  if (may_be_plain && prepare_plainly(outputs, inputs)) {
    LoopNest nest = LoopNest::of(outputs.tensors[0], inputs);
    done = compute(nest, inputs[0]->scalar_type());
  } else {
    Structured<Meta> iterator(outputs);
    meta(iterator);
    LoopNest strided = LoopNest::of(iterator);
    const at::ScalarType dtype = iterator.dtype(1);
    done = kernels::has_loops(dtype) && compute(strided, dtype);
    if (done) {
      iterator.cast_outputs();
    }
  }
  if (done) {
    outputs.return_on(stack);
  } else {
    bridge::run_cpu_kernel(op, stack);
  }
}

template <class Meta, Selection kSelection>
void binary(const c10::OperatorHandle& op, c10::Stack& stack) {
  const Tensor& self = stack[0].toTensor();
  const Tensor& other = stack[1].toTensor();
  run_elementwise<Meta>(
      op, stack, {&self, &other}, true, [&](Meta& iterator) { iterator.meta(self, other); },
      [](const LoopNest& nest, at::ScalarType dtype) {
        run_selection(nest, dtype, kSelection);
        return true;
      });
}

Selection selection_for(bool has_low, bool has_high) {
  return has_low && has_high ? Selection::kClamp
                             : (has_low ? Selection::kMaximum : Selection::kMinimum);
}

void clamp_to_tensors(const c10::OperatorHandle& op, c10::Stack& stack) {
  c10::SmallVector<const at::TensorBase*, 3> inputs{&stack[0].toTensor()};
  const auto bound = [&](const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) {
      return at::OptionalTensorRef();
    }
    inputs.push_back(&value.toTensor());
    return at::OptionalTensorRef(value.toTensor());
  };
  const at::OptionalTensorRef low = bound(stack[1]);
  const at::OptionalTensorRef high = bound(stack[2]);
  const Selection selection = selection_for(low.has_value(), high.has_value());
  using Meta = at::meta::structured_clamp_Tensor;
  run_elementwise<Meta>(
      op, stack, inputs, inputs.size() > 1,
      [&](Meta& iterator) { iterator.meta(stack[0].toTensor(), low, high); },
      [&](const LoopNest& nest, at::ScalarType dtype) {
        const bool supported = dtype != at::kBool || selection != Selection::kClamp;
        if (supported) {
          run_selection(nest, dtype, selection);
        }
        return supported;
      });
}

// A number in the bits of `dtype`. Throws, as on the CPU, if it is out of range.
int64_t bits_of(const Scalar& number, at::ScalarType dtype) {
  int64_t bits = 0;
  AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "clamp", [&] {
    const auto value = number.to<scalar_t>();
    std::memcpy(&bits, &value, sizeof(value));
  });
  return bits;
}

template <class Meta, class CallMeta>
void clamp_to_numbers(const c10::OperatorHandle& op, c10::Stack& stack, std::optional<Scalar> low,
                      std::optional<Scalar> high, const CallMeta& meta) {
  const Tensor& self = stack[0].toTensor();
  const auto keeps_dtype = [&](const std::optional<Scalar>& bound) {
    return !bound || (self.is_floating_point() ? !bound->isComplex() : bound->isIntegral(true));
  };
  const auto is_nan = [](const std::optional<Scalar>& bound) {
    return bound && bound->isFloatingPoint() && std::isnan(bound->toDouble());
  };
  const bool may_be_plain =
      (low || high) && keeps_dtype(low) && keeps_dtype(high) && self.scalar_type() != at::kBool;
  run_elementwise<Meta>(
      op, stack, {&self}, may_be_plain, meta, [&](LoopNest& nest, at::ScalarType dtype) {
        if (dtype == at::kBool) {
          return false;
        }
        if (is_nan(low) || is_nan(high)) {
          low = high = NAN;  // The other bound is not even converted.
        }
        const std::array<int64_t, 2> bits{low ? bits_of(*low, dtype) : 0,
                                          high ? bits_of(*high, dtype) : 0};
        if (low) {
          nest.add_constant(bits.data());
        }
        if (high) {
          nest.add_constant(&bits[1]);
        }
        run_selection(nest, dtype, selection_for(low.has_value(), high.has_value()));
        return true;
      });
}

void clamp_between(const c10::OperatorHandle& op, c10::Stack& stack) {
  const auto low = stack[1].toOptional<Scalar>();
  const auto high = stack[2].toOptional<Scalar>();
  const auto by_reference = [](const std::optional<Scalar>& bound) {
    return bound ? at::OptionalScalarRef(*bound) : at::OptionalScalarRef();
  };
  clamp_to_numbers<at::meta::structured_clamp>(op, stack, low, high, [&](auto& iterator) {
    iterator.meta(stack[0].toTensor(), by_reference(low), by_reference(high));
  });
}

template <class Meta, bool kIsLow>
void clamp_one_side(const c10::OperatorHandle& op, c10::Stack& stack) {
  const std::optional<Scalar> bound = stack[1].toScalar();
  clamp_to_numbers<Meta>(op, stack, kIsLow ? bound : std::nullopt, kIsLow ? std::nullopt : bound,
                         [&](Meta& iterator) { iterator.meta(stack[0].toTensor(), *bound); });
}

const bool kRegistered = [] {
  using bridge::register_host_kernel;
  using enum Selection;
  using namespace at::meta;
  register_host_kernel({"minimum", "minimum.out"}, binary<structured_minimum, kMinimum>);
  register_host_kernel({"maximum", "maximum.out"}, binary<structured_maximum, kMaximum>);
  register_host_kernel({"fmin", "fmin.out"}, binary<structured_fmin, kFmin>);
  register_host_kernel({"fmax", "fmax.out"}, binary<structured_fmax, kFmax>);
  register_host_kernel({"clamp", "clamp_", "clamp.out"}, clamp_between);
  register_host_kernel({"clamp.Tensor", "clamp_.Tensor", "clamp.Tensor_out"}, clamp_to_tensors);
  register_host_kernel({"clamp_min", "clamp_min_", "clamp_min.out"},
                       clamp_one_side<structured_clamp_min, true>);
  register_host_kernel({"clamp_max", "clamp_max_", "clamp_max.out"},
                       clamp_one_side<structured_clamp_max, false>);
  register_host_kernel({"clamp_min.Tensor", "clamp_min_.Tensor", "clamp_min.Tensor_out"},
                       binary<structured_clamp_min_Tensor, kMaximum>);
  register_host_kernel({"clamp_max.Tensor", "clamp_max_.Tensor", "clamp_max.Tensor_out"},
                       binary<structured_clamp_max_Tensor, kMinimum>);
  return true;
}();

}  // namespace
}  // namespace npu_sim::ops
