// npu_grouped_matmul, without quantisation.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include <numeric>

#include "fused/definition.h"

namespace npu_sim::fused {
namespace {

using Tensors = std::vector<Tensor>;

constexpr size_t kMaxListItems = 128;

// The values of group_type.
constexpr int64_t kNoGroups = -1;
constexpr int64_t kSplitRows = 0;
constexpr int64_t kSplitSum = 2;

int64_t option(const Arguments& arguments, const char* name, int64_t unset) {
  return arguments[name].toOptional<int64_t>().value_or(unset);
}

// One tensor with an extra leading dim stands for a list.
Tensors unstacked(const Tensors& tensors, int64_t item_dims) {
  return tensors.size() == 1 && tensors[0].dim() == item_dims + 1 ? tensors[0].unbind() : tensors;
}

std::vector<int64_t> group_sizes(const Arguments& arguments, int64_t available) {
  const c10::IValue& groups = arguments["group_list"];
  arguments.require(!groups.isNone(), "group_list is needed to split a single x");
  const int64_t list_type = option(arguments, "group_list_type", 0);
  arguments.require_simulated(list_type == 0 || list_type == 1,
                              c10::str("group_list_type=", list_type));
  std::vector<int64_t> sizes;
  if (groups.isTensor()) {
    const Tensor list = groups.toTensor().contiguous();
    arguments.require(list.dim() == 1 && list.scalar_type() == at::kLong,
                      "group_list must be 1-D int64");
    arguments.require_simulated(!list.is_meta() || option(arguments, "split_item", 0) >= 2,
                                "tracing with output shapes that depend on group_list");
    sizes.resize(list.numel());
    if (!list.is_meta()) {
      std::copy_n(list.const_data_ptr<int64_t>(), list.numel(), sizes.begin());
    }
  } else {
    sizes = groups.toIntVector();
  }
  if (list_type == 0) {
    std::adjacent_difference(sizes.begin(), sizes.end(), sizes.begin());
  }
  arguments.require(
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

void check_operands(const Arguments& arguments, const Tensors& xs, const Tensors& weights) {
  arguments.require_unset({"scale", "offset", "antiquant_scale", "antiquant_offset",
                           "per_token_scale", "activation_input", "activation_quant_scale",
                           "activation_quant_offset"});
  arguments.require_simulated(option(arguments, "act_type", 0) == 0, "a fused activation");
  arguments.require(!xs.empty() && !weights.empty(), "x and weight must not be empty");
  arguments.limit(std::max(xs.size(), weights.size()) <= kMaxListItems,
                  "a list may hold at most 128 tensors.");
  const at::ScalarType dtype = xs[0].scalar_type();
  const auto is_plain = [&](const Tensor& tensor) { return tensor.scalar_type() == dtype; };
  arguments.require_simulated(
      (dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat) &&
          std::ranges::all_of(xs, is_plain) && std::ranges::all_of(weights, is_plain),
      "anything but one float dtype for x and weight");
  arguments.require(arguments["output_dtype"].toOptional<at::ScalarType>().value_or(dtype) == dtype,
                    "without quantisation, output_dtype must be the dtype of x");
}

c10::Stack grouped_matmul(const Arguments& arguments) {
  Tensors xs = arguments["x"].toTensorVector();
  Tensors weights = arguments["weight"].toTensorVector();
  check_operands(arguments, xs, weights);
  const Tensor first_x = xs[0];
  const int64_t split_item = option(arguments, "split_item", 0);
  const int64_t group_type =
      option(arguments, "group_type", arguments["group_list"].isNone() ? kNoGroups : kSplitRows);
  arguments.require(split_item >= 0 && split_item <= 3, "split_item must be 0 to 3, but got ",
                    split_item);
  arguments.require(group_type == kNoGroups || group_type == kSplitRows || group_type == kSplitSum,
                    "group_type must be -1, 0 or 2, but got ", group_type);
  const bool splits = group_type != kNoGroups && xs.size() == 1;
  arguments.require(std::ranges::all_of(xs,
                                        [&](const Tensor& x) {
                                          return x.dim() == 2 ||
                                                 (x.dim() > 2 && split_item == 0 && !splits);
                                        }),
                    "x must be 2-D, unless split_item is 0 and nothing is split");

  weights = unstacked(weights, 2);
  if (splits) {
    const int64_t dim = group_type == kSplitSum ? 1 : 0;
    const auto sizes = group_sizes(arguments, first_x.size(dim));
    xs = split(first_x, sizes, dim);
    weights =
        group_type == kSplitSum && weights.size() == 1 ? split(weights[0], sizes, 0) : weights;
  }
  const Tensors biases =
      arguments["bias"].isNone() ? Tensors() : unstacked(arguments["bias"].toTensorVector(), 1);
  arguments.require(weights.size() == xs.size() && (biases.empty() || biases.size() == xs.size()),
                    "got ", xs.size(), " groups, ", weights.size(), " weights and ", biases.size(),
                    " biases");

  Tensors products;
  for (size_t i = 0; i < xs.size(); ++i) {
    arguments.require(weights[i].dim() == 2, "weight must be 2-D tensors or a single 3-D one");
    const Tensor product = widened(xs[i]).matmul(widened(weights[i]));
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

bool define_overload(const std::string& name, const std::string& group_list_type) {
  return define<grouped_matmul>(
      (name +
       "(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None,"
       " Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None,"
       " Tensor[]? per_token_scale=None, " +
       group_list_type +
       "? group_list=None, Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None,"
       " Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None,"
       " int? group_list_type=0, int? act_type=0, ScalarType? output_dtype=None) -> Tensor[]")
          .c_str());
}

const bool kDefined = define_overload("npu_grouped_matmul", "Tensor") &&
                      define_overload("npu_grouped_matmul.List", "int[]");

}  // namespace
}  // namespace npu_sim::fused
