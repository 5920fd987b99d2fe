// Checks and readers of arguments that many of torch_npu's ops share.
#pragma once

#include "op/args.h"
#include "runtime/rules.h"

namespace npu_sim::npu {

// An int32 or int64 argument, in int64.
inline at::Tensor integers(const op::Args& args, const char* name) {
  const at::Tensor& found = args.tensor(name);
  args.require(found.defined(), name, " must be a tensor, not None");
  args.require(found.scalar_type() == at::kInt || found.scalar_type() == at::kLong, name,
               " must be int32 or int64, but got ", found.dtype());
  return found.to(at::kLong);
}

// Returns `values`, which come from the argument `name` and must lie in [least, end).
inline at::Tensor within(const op::Args& args, const char* name, const at::Tensor& values,
                         int64_t least, int64_t end) {
  if (values.numel() > 0) {
    for (const int64_t value : {values.min().item<int64_t>(), values.max().item<int64_t>()}) {
      args.require(value >= least && value < end, name, " holds ", value,
                   ", which is out of range [", least, ", ", end, ")");
    }
  }
  return values;
}

inline at::Tensor integers(const op::Args& args, const char* name, at::IntArrayRef shape) {
  at::Tensor found = integers(args, name);
  args.require(found.sizes() == shape, name, " must have the shape ", shape, ", but has ",
               found.sizes());
  return found;
}

inline const at::Tensor& of_rank(const op::Args& args, const char* name, int64_t rank) {
  const at::Tensor& found = args.tensor(name);
  args.require(found.defined(), name, " must be a tensor, not None");
  args.require(found.dim() == rank, name, " must have ", rank, " dimensions, but has ",
               found.dim());
  return found;
}

// A float argument of this shape, in fp32. Undefined for None.
inline at::Tensor wide_if_given(const op::Args& args, const char* name, at::IntArrayRef shape) {
  return args.tensor(name).defined() ? op::widened(args.shaped(name, shape)) : at::Tensor();
}

inline void require_dtype_of(const op::Args& args, const char* first,
                             std::initializer_list<const char*> others) {
  for (const char* name : others) {
    const at::Tensor& other = args.tensor(name);
    args.require(other.defined(), name, " must be a tensor, not None");
    args.require(other.dtype() == args.tensor(first).dtype(), name, " must have the dtype of ",
                 first, ", ", args.tensor(first).dtype(), ", but has ", other.dtype());
  }
}

// An integer from `least` to `most`. None is the least.
inline int64_t integer_in(const op::Args& args, const char* name, int64_t least, int64_t most) {
  const int64_t value = args[name].toOptional<int64_t>().value_or(least);
  args.require(value >= least && value <= most, name, " must be from ", least, " to ", most,
               ", but is ", value);
  return value;
}

// Whether the record's `check` of this name covers the current chip, for a kernel that differs
// there.
inline bool applies_here(const op::Args& args, std::string_view check) {
  return std::ranges::any_of(args.op.record.entries, [&](const auto& entry) {
    return entry.fact == op::Fact::kCheck && entry.words[1] == check &&
           chip::includes(entry.words[0], *runtime::rules().chip.family);
  });
}

// The shape function of an op whose one result is like its first argument.
inline op::Results like_first(const op::Args& args) {
  return {args.empty_like(args.op.arguments[0].name)};
}

// Those of in-place ops, which return their first argument or nothing.
inline op::Results first_itself(const op::Args& args) { return {args.values[0]}; }
inline op::Results no_results(const op::Args& /*args*/) { return {}; }

}  // namespace npu_sim::npu
