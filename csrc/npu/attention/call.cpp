#include "npu/attention/call.h"

namespace npu_sim::npu::attention {
namespace {

Tensor written(const op::Args& args, const Tensor& destination, const Tensor& result) {
  args.require(
      destination.dtype() == result.dtype() && destination.sym_numel() == result.sym_numel(),
      "the result is ", result.dtype(), " of shape ", result.sym_sizes(),
      ", but the tensor given for it is ", destination.dtype(), " of shape ",
      destination.sym_sizes());
  return destination.is_meta() ? destination : destination.copy_(result.reshape_as(destination));
}

int64_t position_in(std::string_view layout, char axis) {
  const size_t found = axis == 'S' ? layout.find_first_of("ST") : layout.find(axis);
  return found == std::string_view::npos ? -1 : static_cast<int64_t>(found);
}

}  // namespace

std::string_view name_among(const op::Args& args, Names names) {
  const auto& all = args.op.arguments;
  const auto* found = std::ranges::find_if(names, [&](std::string_view name) {
    return std::ranges::find(all, name, &op::Spec::Argument::name) != all.end();
  });
  return found == names.end() ? std::string_view() : *found;
}

Tensor tensor_among(const op::Args& args, Names names) {
  const std::string_view name = name_among(args, names);
  return name.empty() ? Tensor() : args.tensor(name);
}

int64_t integer_among(const op::Args& args, Names names, int64_t otherwise) {
  const std::string_view name = name_among(args, names);
  if (name.empty() || args[name].isNone()) {
    return otherwise;
  }
  return args[name].isBool() ? static_cast<int64_t>(args.flag(name)) : args.integer(name);
}

Tensor indices(const op::Args& args, std::string_view name) {
  return integers(args, std::string(name).c_str());
}

std::vector<int64_t> listed(const op::Args& args, std::string_view name) {
  if (!name.empty() && args[name].isList()) {
    // A list of SymInt may be generic, as when a caller passes a tensor for it.
    std::vector<int64_t> items;
    for (const c10::IValue& item : args[name].toListRef()) {
      items.push_back(item.toSymInt().guard_int(__FILE__, __LINE__));
    }
    return items;
  }
  if (name.empty() || !args.tensor(name).defined()) {
    return {};
  }
  const Tensor list = indices(args, name).cpu().contiguous();
  return {list.const_data_ptr<int64_t>(), list.const_data_ptr<int64_t>() + list.numel()};
}

std::string choice(const op::Args& args, std::string_view name, Names choices) {
  std::string given =
      args[name].isNone() ? std::string(*choices.begin()) : args[name].toStringRef();
  args.require(std::ranges::count(choices, given) != 0, name, " must be one of ",
               c10::Join(", ", choices), ", but got '", given, "'");
  return given;
}

void require_dtype_if_given(const op::Args& args, const char* first, Names others) {
  for (const std::string_view name : others) {
    if (tensor_among(args, {name}).defined()) {
      require_dtype_of(args, first, {std::string(name).c_str()});
    }
  }
}

op::Results delivered(const op::Args& args, op::Results results) {
  args.ignore({"workspace"});
  const bool has_out = !name_among(args, {"out"}).empty();
  if (has_out && args.op.returned.empty()) {
    written(args, args.tensor("out"), results[0].toTensor());
    return {};
  }
  const auto outs =
      has_out && args["out"].isList() ? std::optional(args["out"].toTensorVector()) : std::nullopt;
  args.require(!outs || outs->size() == results.size(), "out must list ", results.size(),
               " tensors");
  for (size_t i = 0; i < results.size(); ++i) {
    if (const Tensor destination = outs ? (*outs)[i] : args.destination(i); destination.defined()) {
      // A later result that was not asked for leaves its tensor as it is.
      const Tensor& result = results[i].toTensor();
      const bool unwanted = i > 0 && (!result.defined() || result.dim() == 1);
      results[i] = unwanted ? destination : written(args, destination, result);
    }
  }
  return results;
}

op::Results written_arguments(const op::Args& args) {
  op::Results results;
  for (size_t i = 0; i < args.op.returned.size(); ++i) {
    results.emplace_back(args.destination(i));
  }
  return results;
}

op::Results workspace(const op::Args& args) {
  for (const op::Spec::Argument& argument : args.op.arguments) {
    args.ignore({argument.name});
  }
  return {args.values[0].toTensor().new_zeros({1}, at::kByte)};
}

c10::SymInt axis_size(const Tensor& tensor, std::string_view layout, char axis, int64_t heads) {
  if (layout.ends_with('H') && (axis == 'N' || axis == 'D')) {
    return axis == 'N' ? heads : tensor.sym_size(-1) / heads;
  }
  const int64_t position = position_in(layout, axis);
  return position < 0 ? 1 : tensor.sym_size(position);
}

Tensor as_bsnd(const Tensor& tensor, std::string_view layout, int64_t heads) {
  if (layout.ends_with('H')) {
    return as_bsnd(tensor.unflatten(-1, {heads, tensor.size(-1) / heads}),
                   std::string(layout.substr(0, layout.size() - 1)) + "ND", heads);
  }
  if (position_in(layout, 'B') < 0) {
    return as_bsnd(tensor.unsqueeze(0), std::string("B").append(layout), heads);
  }
  return tensor.permute(
      {position_in(layout, 'B'), position_in(layout, 'S'), position_in(layout, 'N'), 3});
}

Tensor as_bsnd(const op::Args& args, std::string_view name, std::string_view layout,
               int64_t heads) {
  const Tensor& tensor = args.tensor(name);
  args.require(tensor.dim() == std::ssize(layout), "the ", layout, " layout needs a ",
               layout.size(), "-D ", name, ", but got shape ", tensor.sizes());
  args.require(
      heads > 0 && (layout.ends_with('H') ? tensor.size(-1) % heads == 0
                                          : tensor.size(position_in(layout, 'N')) == heads),
      heads, " heads do not fit ", name, " of shape ", tensor.sizes(), " in the ", layout,
      " layout");
  return as_bsnd(tensor, layout, heads);
}

std::vector<c10::SymInt> shape_in(std::string_view layout,
                                  const std::array<c10::SymInt, 4>& sizes) {
  std::vector<c10::SymInt> shape;
  for (const char axis : layout) {
    shape.push_back(axis == 'H' ? sizes[2] * sizes[3]
                                : sizes[position_in("BSND", axis == 'T' ? 'S' : axis)]);
  }
  return shape;
}

}  // namespace npu_sim::npu::attention
