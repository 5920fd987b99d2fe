// npu_grouped_matmul, without quantisation.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include <numeric>

#include "op/registry.h"
#include "rules/precision.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

using Tensors = std::vector<Tensor>;

// The values of group_type.
constexpr int64_t kNoGroups = -1;
constexpr int64_t kSplitRows = 0;
constexpr int64_t kSplitSum = 2;

int64_t option(const op::Args& args, const char* name, int64_t unset) {
  return args[name].toOptional<int64_t>().value_or(unset);
}

// One tensor with an extra leading dim stands for a list.
Tensors unstacked(const Tensors& tensors, int64_t item_dims) {
  return tensors.size() == 1 && tensors[0].dim() == item_dims + 1 ? tensors[0].unbind() : tensors;
}

std::vector<int64_t> group_sizes(const op::Args& args, int64_t available) {
  const c10::IValue& groups = args["group_list"];
  args.require(!groups.isNone(), "group_list is needed to split a single x");
  const int64_t list_type = option(args, "group_list_type", 0);
  args.require_simulated(list_type == 0 || list_type == 1, c10::str("group_list_type=", list_type));
  std::vector<int64_t> sizes;
  if (groups.isTensor()) {
    const Tensor list = groups.toTensor().contiguous();
    args.require(list.dim() == 1 && list.scalar_type() == at::kLong,
                 "group_list must be 1-D int64");
    sizes.assign(list.const_data_ptr<int64_t>(), list.const_data_ptr<int64_t>() + list.numel());
  } else {
    sizes = groups.toIntVector();
  }
  if (list_type == 0) {
    std::adjacent_difference(sizes.begin(), sizes.end(), sizes.begin());
  }
  args.require(
      std::ranges::all_of(sizes, [&](int64_t size) { return size >= 0 && size <= available; }) &&
          std::reduce(sizes.begin(), sizes.end()) <= available,
      "group_list gives the sizes ", at::IntArrayRef(sizes),
      ", which must not be negative or add up to more than ", available);
  return sizes;
}

Tensors split(const Tensor& tensor, const std::vector<int64_t>& sizes, int64_t dim) {
  return tensor.narrow(dim, 0, std::reduce(sizes.begin(), sizes.end()))
      .split_with_sizes(sizes, dim);
}

void check_operands(const op::Args& args, const Tensors& xs, const Tensors& weights) {
  args.ignore({"bias", "group_list", "split_item", "group_type", "group_list_type", "tuning_config",
               "output_dtype"});
  args.require_unseen_unset();  // Before the dtypes of a quantised call are found fault with.
  args.require(!xs.empty() && !weights.empty(), "x and weight must not be empty");
  const at::ScalarType dtype = xs[0].scalar_type();
  const auto is_plain = [&](const Tensor& tensor) { return tensor.scalar_type() == dtype; };
  args.require_simulated((dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat) &&
                             std::ranges::all_of(xs, is_plain) &&
                             std::ranges::all_of(weights, is_plain),
                         "anything but one float dtype for x and weight");
  args.require(args.dtype("output_dtype").value_or(dtype) == dtype,
               "without quantisation, output_dtype must be the dtype of x");
}

void check_limits(const op::Args& args, const Tensors& xs, const Tensors& weights,
                  const Tensors& biases) {
  const bool lists_groups = args.op.handle.schema().overload_name() == "List";
  rules::check(args, "group_type", lists_groups || !args["group_type"].isNone(),
               "Requires manual passing group_type, current is None.");
  const at::ScalarType dtype = xs[0].scalar_type();
  const auto suits = [&](const Tensor& bias) {
    return bias.scalar_type() == (dtype == at::kBFloat16 ? at::kFloat : dtype);
  };
  rules::check(args, "bias_dtype", std::ranges::all_of(biases, suits),
               "GMM: bias dtype does not match with required dtype. It must be float32 for "
               "bfloat16 x, and otherwise that of x.");
  rules::check(args, "one_fp16_product", dtype == at::kHalf,
               "Only float16 is supported on Ascend310P platforms.");
  rules::check(args, "one_fp16_product",
               !lists_groups && xs.size() == 1 && weights.size() == 1 &&
                   option(args, "group_type", kNoGroups) == kSplitRows &&
                   option(args, "split_item", 0) >= 2,
               "x, weight and the result must each be one tensor, with group_type=0 and a tensor "
               "as group_list.");
}

op::Results grouped_matmul(const op::Args& args) {
  Tensors xs = args["x"].toTensorVector();
  Tensors weights = args["weight"].toTensorVector();
  check_operands(args, xs, weights);
  const Tensors biases =
      args["bias"].isNone() ? Tensors() : unstacked(args["bias"].toTensorVector(), 1);
  check_limits(args, xs, weights, biases);
  const Tensor first_x = xs[0];
  const int64_t split_item = option(args, "split_item", 0);
  const int64_t group_type =
      option(args, "group_type", args["group_list"].isNone() ? kNoGroups : kSplitRows);
  args.require(split_item >= 0 && split_item <= 3, "split_item must be 0 to 3, but got ",
               split_item);
  args.require(group_type == kNoGroups || group_type == kSplitRows || group_type == kSplitSum,
               "The group type must be -1, 0 or 2, but got ", group_type);
  const bool splits = group_type != kNoGroups && xs.size() == 1;
  args.require(std::ranges::all_of(xs,
                                   [&](const Tensor& x) {
                                     return x.dim() == 2 ||
                                            (x.dim() > 2 && split_item == 0 && !splits);
                                   }),
               "x must be 2-D, unless split_item is 0 and nothing is split");

  weights = unstacked(weights, 2);
  if (splits) {
    const int64_t dim = group_type == kSplitSum ? 1 : 0;
    const auto sizes = group_sizes(args, first_x.size(dim));
    xs = split(first_x, sizes, dim);
    weights =
        group_type == kSplitSum && weights.size() == 1 ? split(weights[0], sizes, 0) : weights;
  }
  args.require(weights.size() == xs.size() && (biases.empty() || biases.size() == xs.size()),
               "got ", xs.size(), " groups, ", weights.size(), " weights and ", biases.size(),
               " biases");

  Tensors products;
  for (size_t i = 0; i < xs.size(); ++i) {
    args.require(weights[i].dim() == 2, "weight must be 2-D tensors or a single 3-D one");
    const Tensor product = rules::product(xs[i], weights[i]);
    products.push_back(
        (biases.empty() ? product : product.add_(biases[i])).to(first_x.scalar_type()));
  }
  if (split_item < 2) {
    return {products};
  }
  Tensor joined = group_type == kSplitSum ? at::stack(products) : at::cat(products);
  if (splits && group_type == kSplitRows && joined.size(0) < first_x.size(0)) {
    joined = at::constant_pad_nd(joined, {0, 0, 0, first_x.size(0) - joined.size(0)});
  }
  return {Tensors{joined}};
}

op::Results grouped_shapes(const op::Args& args) {
  const Tensors xs = args["x"].toTensorVector();
  const Tensors weights = args["weight"].toTensorVector();
  const c10::IValue& groups = args["group_list"];
  const int64_t group_type = option(args, "group_type", groups.isNone() ? kNoGroups : kSplitRows);
  const bool splits = group_type != kNoGroups && xs.size() == 1;
  const bool joins = option(args, "split_item", 0) >= 2;
  args.require_simulated(joins || !splits || !groups.isTensor(),
                         "tracing with output shapes that depend on group_list");
  const auto product = [&](size_t group, std::vector<c10::SymInt> shape) {
    shape.back() = weights.at(weights.size() == 1 ? 0 : group).sym_size(-1);
    return xs.at(0).new_empty_symint(shape);
  };
  const auto sizes =
      splits && !groups.isTensor() ? group_sizes(args, INT64_MAX) : std::vector<int64_t>();
  const c10::SymInt count =
      !splits ? std::ssize(xs)
              : (groups.isTensor() ? groups.toTensor().sym_size(0) : std::ssize(sizes));
  Tensors results;
  if (joins && group_type == kSplitSum) {
    results = {product(0, {count, xs.at(0).sym_size(0), 0})};
  } else if (joins) {
    const auto add_rows = [](const c10::SymInt& rows, const Tensor& x) {
      return rows + x.sym_size(0);
    };
    results = {product(0, {std::accumulate(xs.begin(), xs.end(), c10::SymInt(0), add_rows), 0})};
  }
  for (int64_t i = 0; !joins && i < count; ++i) {
    auto shape = xs.at(splits ? 0 : i).sym_sizes().vec();
    shape[0] = splits && group_type == kSplitRows ? sizes[i] : shape[0];
    results.push_back(product(i, shape));
  }
  return {results};
}

const op::Kernels kGroupedMatmulKernels{
    {"npu::npu_grouped_matmul", grouped_matmul, grouped_shapes}};

}  // namespace
}  // namespace npu_sim::npu
