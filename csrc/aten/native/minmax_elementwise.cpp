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

#include "aten/native/structured.h"
#include "kernels/dispatch.h"
#include "kernels/elementwise.h"

namespace npu_sim::aten {
namespace {

using at::Scalar;
using at::Tensor;
using kernels::LoopNest;
using simd::Selection;

void run_selection(const op::Args& args, const LoopNest& nest, at::ScalarType dtype,
                   Selection selection) {
  kernels::select(nest, dtype, selection, runtime::contains(args.saturates, dtype));
}

// Whether the call needs none of TensorIterator's work. If so, its output is ready.
bool prepare_plainly(const op::Args& args, Outputs& outputs, kernels::Inputs inputs) {
  const at::ScalarType dtype = inputs[0]->scalar_type();
  const auto needs_no_cast = [&](const at::TensorBase* tensor) {
    return tensor->scalar_type() == dtype && !tensor->unsafeGetTensorImpl()->is_wrapped_number();
  };
  if (!kernels::has_loops(dtype) || !std::ranges::all_of(inputs, needs_no_cast)) {
    return false;
  }
  Tensor& output = outputs.tensors[0];
  if (outputs.given) {
    return needs_no_cast(&output) && is_obviously_writable(output, inputs);
  }
  at::DimVector shape(inputs[0]->sizes());
  for (const at::TensorBase* input : inputs) {
    if (!args.op.row_major && !input->is_contiguous()) {
      return false;
    }
    if (input->sizes() != at::IntArrayRef(shape)) {
      shape = at::infer_size_dimvector(shape, input->sizes());
    }
  }
  output = at::detail::empty_cpu(shape, dtype);
  return true;
}

// Plans the loop, by `meta` if it is not plain, and has `compute(nest, dtype)` run it. That returns
// false for a case that the CPU kernel should report on.
template <class Meta, class CallMeta, class Compute>
op::Results run_elementwise(const op::Args& args, kernels::Inputs inputs, bool may_be_plain,
                            const CallMeta& meta, const Compute& compute) {
  Outputs outputs(args);
  bool done = false;
  if (may_be_plain && prepare_plainly(args, outputs, inputs)) {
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
  return done ? outputs.take() : args.run_on_cpu();
}

// The second operand is named `other`, `min` or `max`.
template <class Meta, Selection kSelection>
op::Results binary(const op::Args& args) {
  const Tensor& self = args.tensor("self");
  const Tensor& other = args.values[1].toTensor();
  return run_elementwise<Meta>(
      args, {&self, &other}, true, [&](Meta& iterator) { iterator.meta(self, other); },
      [&](const LoopNest& nest, at::ScalarType dtype) {
        run_selection(args, nest, dtype, kSelection);
        return true;
      });
}

Selection selection_for(bool has_low, bool has_high) {
  return has_low && has_high ? Selection::kClamp
                             : (has_low ? Selection::kMaximum : Selection::kMinimum);
}

op::Results clamp_to_tensors(const op::Args& args) {
  c10::SmallVector<const at::TensorBase*, 3> inputs{&args.tensor("self")};
  const auto bound = [&](const Tensor& value) {
    if (!value.defined()) {
      return at::OptionalTensorRef();
    }
    inputs.push_back(&value);
    return at::OptionalTensorRef(value);
  };
  const at::OptionalTensorRef low = bound(args.tensor("min"));
  const at::OptionalTensorRef high = bound(args.tensor("max"));
  const Selection selection = selection_for(low.has_value(), high.has_value());
  using Meta = at::meta::structured_clamp_Tensor;
  return run_elementwise<Meta>(
      args, inputs, inputs.size() > 1,
      [&](Meta& iterator) { iterator.meta(args.tensor("self"), low, high); },
      [&](const LoopNest& nest, at::ScalarType dtype) {
        const bool supported = dtype != at::kBool || selection != Selection::kClamp;
        if (supported) {
          run_selection(args, nest, dtype, selection);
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

// Versions of torch differ in what they make of such a bound.
bool is_beyond_integers(const std::optional<Scalar>& bound, at::ScalarType dtype) {
  if (!bound || !c10::isIntegralType(dtype, /*includeBool=*/false)) {
    return false;
  }
  return AT_DISPATCH_INTEGRAL_TYPES(dtype, "clamp",
                                    [&] { return !std::in_range<scalar_t>(bound->toLong()); });
}

template <class Meta, class CallMeta>
op::Results clamp_to_numbers(const op::Args& args, std::optional<Scalar> low,
                             std::optional<Scalar> high, const CallMeta& meta) {
  const Tensor& self = args.tensor("self");
  const auto keeps_dtype = [&](const std::optional<Scalar>& bound) {
    return !bound || (self.is_floating_point() ? !bound->isComplex() : bound->isIntegral(true));
  };
  const auto is_nan = [](const std::optional<Scalar>& bound) {
    return bound && bound->isFloatingPoint() && std::isnan(bound->toDouble());
  };
  const bool may_be_plain =
      (low || high) && keeps_dtype(low) && keeps_dtype(high) && self.scalar_type() != at::kBool;
  return run_elementwise<Meta>(
      args, {&self}, may_be_plain, meta, [&](LoopNest& nest, at::ScalarType dtype) {
        if (dtype == at::kBool || is_beyond_integers(low, dtype) ||
            is_beyond_integers(high, dtype)) {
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
        run_selection(args, nest, dtype, selection_for(low.has_value(), high.has_value()));
        return true;
      });
}

op::Results clamp_between(const op::Args& args) {
  const auto low = args["min"].toOptional<Scalar>();
  const auto high = args["max"].toOptional<Scalar>();
  const auto by_reference = [](const std::optional<Scalar>& bound) {
    return bound ? at::OptionalScalarRef(*bound) : at::OptionalScalarRef();
  };
  return clamp_to_numbers<at::meta::structured_clamp>(args, low, high, [&](auto& iterator) {
    iterator.meta(args.tensor("self"), by_reference(low), by_reference(high));
  });
}

template <class Meta, bool kIsLow>
op::Results clamp_one_side(const op::Args& args) {
  const std::optional<Scalar> bound = args[kIsLow ? "min" : "max"].toScalar();
  return clamp_to_numbers<Meta>(
      args, kIsLow ? bound : std::nullopt, kIsLow ? std::nullopt : bound,
      [&](Meta& iterator) { iterator.meta(args.tensor("self"), *bound); });
}

using enum Selection;
using namespace at::meta;

const op::Kernels kMinmaxElementwiseKernels{
    {"minimum", binary<structured_minimum, kMinimum>},
    {"maximum", binary<structured_maximum, kMaximum>},
    {"fmin", binary<structured_fmin, kFmin>},
    {"fmax", binary<structured_fmax, kFmax>},
    {"clamp.default", clamp_between},
    {"clamp.Tensor", clamp_to_tensors},
    {"clamp_min.default", clamp_one_side<structured_clamp_min, true>},
    {"clamp_max.default", clamp_one_side<structured_clamp_max, false>},
    {"clamp_min.Tensor", binary<structured_clamp_min_Tensor, kMaximum>},
    {"clamp_max.Tensor", binary<structured_clamp_max_Tensor, kMinimum>},
};

}  // namespace
}  // namespace npu_sim::aten
