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

#include "aten/native/structured.h"
#include "kernels/dispatch.h"
#include "kernels/reduce.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;
using kernels::DimSet;
using simd::Extreme;
using simd::Fold;

DimSet dims_of(const Tensor& self, std::optional<int64_t> dim) {
  return dim ? at::dim_list_to_bitset(*dim, self.dim()) : kernels::kAllDims;
}

// The kernel writes contiguous memory that its input does not share. Other outputs get a copy.
void reduce_into(const op::Args& args, DimSet dims, Fold fold, Extreme extreme, const Tensor& first,
                 const Tensor& second) {
  const Tensor& self = args.tensor("self");
  if (self.numel() == 0) {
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
                  address(second_stage, second),
                  runtime::contains(args.saturates, self.scalar_type()));
  if (first_stage.defined()) {
    first.copy_(first_stage);
  }
  if (second_stage.defined()) {
    second.copy_(second_stage);
  }
}

// Dtypes that the CPU has no kernel for go to it all the same, for its error.
template <void (*kReduce)(const Tensor& self, const op::Args& args, Outputs& outputs),
          bool kTakesBool = true>
op::Results reduction(const op::Args& args) {
  const Tensor& self = args.tensor("self");
  if (!kernels::has_loops(self.scalar_type()) || (!kTakesBool && self.scalar_type() == at::kBool)) {
    return args.run_on_cpu();
  }
  Outputs outputs(args);
  kReduce(self, args, outputs);
  return outputs.take();
}

template <Extreme kExtreme>
void whole(const Tensor& self, const op::Args& args, Outputs& outputs) {
  TORCH_CHECK(self.numel() > 0, kExtreme == Extreme::kMax ? "max" : "min",
              "(): Expected reduction dim to be specified for input.numel() == 0. Specify the "
              "reduction dim with the 'dim' argument.");
  outputs.prepare(0, {}, {}, self.options());
  reduce_into(args, kernels::kAllDims, Fold::kValue, kExtreme, outputs.tensors[0], {});
}

template <class Meta, Extreme kExtreme>
void over_dims(const Tensor& self, const op::Args& args, Outputs& outputs) {
  const at::DimVector dims = args["dim"].toDimVector();
  Structured<Meta>(outputs).meta(self, dims, args.flag("keepdim"));
  reduce_into(args, dims.empty() ? kernels::kAllDims : at::dim_list_to_bitset(dims, self.dim()),
              Fold::kValue, kExtreme, outputs.tensors[0], {});
}

template <class Meta, Extreme kExtreme>
void with_indices(const Tensor& self, const op::Args& args, Outputs& outputs) {
  const int64_t dim = args.integer("dim");
  Structured<Meta>(outputs).meta(self, dim, args.flag("keepdim"));
  reduce_into(args, dims_of(self, dim), Fold::kIndexed, kExtreme, outputs.tensors[0],
              outputs.tensors[1]);
}

template <class Meta, Extreme kExtreme>
void indices_only(const Tensor& self, const op::Args& args, Outputs& outputs) {
  const auto dim = args["dim"].toOptional<int64_t>();
  Structured<Meta>(outputs).meta(self, dim, args.flag("keepdim"));
  reduce_into(args, dims_of(self, dim), Fold::kIndexed, kExtreme, {}, outputs.tensors[0]);
}

void both(const Tensor& self, const op::Args& args, Outputs& outputs) {
  const auto dim = args["dim"].toOptional<int64_t>();
  Structured<at::meta::structured_aminmax>(outputs).meta(self, dim, args.flag("keepdim"));
  reduce_into(args, dims_of(self, dim), Fold::kBoth, Extreme::kMax, outputs.tensors[0],
              outputs.tensors[1]);
}

// The CPU's max(out=) does not check the output's dtype the way that other reductions do.
template <Extreme kExtreme>
op::Results whole_into(const op::Args& args) {
  const Tensor out = args.destination();
  const bool same_dtype = !out.defined() || out.dtype() == args.tensor("self").dtype();
  return same_dtype ? reduction<whole<kExtreme>>(args) : args.run_on_cpu();
}

using enum Extreme;
using namespace at::meta;

const op::Kernels kMinmaxReduceKernels{
    {"min.default", whole_into<kMin>},
    {"max.default", whole_into<kMax>},
    {"min.dim", reduction<with_indices<structured_min_dim, kMin>>},
    {"max.dim", reduction<with_indices<structured_max_dim, kMax>>},
    {"amin", reduction<over_dims<structured_amin, kMin>>},
    {"amax", reduction<over_dims<structured_amax, kMax>>},
    {"aminmax", reduction<both>},
    {"argmin", reduction<indices_only<structured_argmin, kMin>, false>},
    {"argmax", reduction<indices_only<structured_argmax, kMax>, false>},
};

}  // namespace
}  // namespace npu_sim::aten
