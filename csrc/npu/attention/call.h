// Reading the arguments of an attention op, whose forms differ in their names, and writing its
// results.
#pragma once

#include "npu/arguments.h"
#include "op/registry.h"

namespace npu_sim::npu::attention {

using at::Tensor;
using Names = std::initializer_list<std::string_view>;

// The first of these that the op has, or an empty name.
std::string_view name_among(const op::Args& args, Names names);

// Undefined, or `otherwise`, if the op has none of the names or the call passes None.
Tensor tensor_among(const op::Args& args, Names names);
int64_t integer_among(const op::Args& args, Names names, int64_t otherwise = 0);

// A list of integers or a tensor of them. None and an empty name give none.
std::vector<int64_t> listed(const op::Args& args, std::string_view name);

// A tensor of int32 or int64, as int64.
Tensor indices(const op::Args& args, std::string_view name);

// A string among `choices`. None stands for the first.
std::string choice(const op::Args& args, std::string_view name, Names choices);

void require_dtype_if_given(const op::Args& args, const char* first, Names others);

// Copies the results to the tensors of an out= form, and returns those. Sizes may be symbolic.
op::Results delivered(const op::Args& args, op::Results results);

template <op::Declaration::Function kFunction>
op::Results delivering(const op::Args& args) {
  return delivered(args, kFunction(args));
}

// A `shapes` function for an op that only writes to its arguments, and returns any that it must.
op::Results written_arguments(const op::Args& args);

// Scratch memory for a later call. Ours need none, so this is the least that a tensor can hold.
op::Results workspace(const op::Args& args);

// The size of an axis in a layout such as BSH or TND, where S stands for T too. Without B it is 1.
c10::SymInt axis_size(const Tensor& tensor, std::string_view layout, char axis, int64_t heads);

// A view of a tensor in such a layout. TND is one long batch entry.
Tensor as_bsnd(const Tensor& tensor, std::string_view layout, int64_t heads);

// The same for an argument, whose rank and heads it checks.
Tensor as_bsnd(const op::Args& args, std::string_view name, std::string_view layout, int64_t heads);

// `sizes` are B, S, N and D.
std::vector<c10::SymInt> shape_in(std::string_view layout, const std::array<c10::SymInt, 4>& sizes);

}  // namespace npu_sim::npu::attention
