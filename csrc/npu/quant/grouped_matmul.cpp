// npu_grouped_matmul, and the ops that add its results to a weight's gradient.
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include "npu/arguments.h"
#include "npu/layers/formulas.h"
#include "npu/quant/experts.h"
#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu::quant {
namespace {

// The values of group_type.
constexpr int64_t kNoGroups = -1;
constexpr int64_t kSplitRows = 0;
constexpr int64_t kSplitSum = 2;

constexpr ExpertNames kGroupedNames{
    .x_scale = "per_token_scale", .weight_scale = "scale", .bias = "bias", .offset = "offset"};

// How a call of npu_grouped_matmul divides its operands and joins its products.
struct Plan {
  explicit Plan(const op::Args& args)
      : xs(tensors_of(args, "x")),
        weights(tensors_of(args, "weight")),
        type(option(args, "group_type", args["group_list"].isNone() ? kNoGroups : kSplitRows)),
        splits(type != kNoGroups && xs.size() == 1 && (type != kSplitSum || weights.size() == 1)),
        joins(integer_in(args, "split_item", 0, 3) >= 2) {
    args.require(!xs.empty() && !weights.empty(), "x and weight must not be empty");
    args.require(type == kNoGroups || type == kSplitRows || type == kSplitSum,
                 "The group type must be -1, 0 or 2, but got ", type);
    args.require(std::ranges::all_of(xs,
                                     [&](const Tensor& x) {
                                       return x.dim() == 2 || (x.dim() > 2 && !joins && !splits);
                                     }),
                 "x must be 2-D, unless split_item is 0 and nothing is split");
    dtype = product_dtype(args, "output_dtype", xs[0].scalar_type());
  }

  // Whether the columns of one x go to a list of weights.
  [[nodiscard]] bool deals_columns() const {
    return type == kSplitSum && xs.size() == 1 && weights.size() > 1;
  }

  Tensors xs;
  Tensors weights;
  int64_t type;
  bool splits;
  bool joins;
  at::ScalarType dtype = at::kFloat;
};

void check_limits(const op::Args& args, const Plan& plan, const std::optional<Codec>& codec) {
  const bool is_quantised = codec.has_value();
  const bool lists_groups = args.op.handle.schema().overload_name() == "List";
  rules::check(args, "group_type", lists_groups || !args["group_type"].isNone(),
               "Requires manual passing group_type, current is None.");
  const at::ScalarType dtype = plan.xs[0].scalar_type();
  args.require(is_quantised || plan.dtype == dtype,
               "without quantisation, output_dtype must be the dtype of x");
  args.require(plan.dtype != at::kInt || (codec && codec->is_integer),
               "only integers have an int32 product");
  const int64_t stacked = plan.weights[0].dim() == 3 ? plan.weights[0].size(0) : 1;
  const std::string count_message =
      c10::str("weight[0].size(0), the number of experts, must be in the range [1, 1024], but got ",
               stacked, ".");
  rules::check(args, "experts", lists_groups || (stacked >= 1 && stacked <= 1024),
               count_message.c_str());
  const auto suits = [&](const Tensor& bias) {
    return is_quantised || bias.scalar_type() == (dtype == at::kBFloat16 ? at::kFloat : dtype);
  };
  rules::check(args, "bias_dtype", std::ranges::all_of(tensors_of(args, "bias"), suits),
               "GMM: bias dtype does not match with required dtype. It must be float32 for "
               "bfloat16 x, and otherwise that of x.");
  rules::check(args, "one_fp16_product", dtype == at::kHalf,
               "Only float16 is supported on Ascend310P platforms.");
  rules::check(args, "one_fp16_product",
               !lists_groups && plan.splits && plan.weights.size() == 1 &&
                   plan.type == kSplitRows && plan.joins,
               "x, weight and the result must each be one tensor, with group_type=0 and a tensor "
               "as group_list.");
  const bool has_scale = !tensors_of(args, "scale").empty();
  args.require(!is_quantised || has_scale || plan.dtype == at::kInt ||
                   !tensors_of(args, "antiquant_scale").empty(),
               "a quantised x needs scale, unless output_dtype is int32");
  rules::check(args, "activation", has_scale || option(args, "act_type", 0) == 0,
               "When the activation function is enabled, scaleOptional cannot be nullptr.");
}

Tensor activated(const op::Args& args, const Tensor& x) {
  const int64_t type = option(args, "act_type", 0);
  switch (type) {
    case 0:
      return x;
    case 1:
      return x.relu();
    case 2:
      return at::gelu(x, "tanh");
    case 4:
      return swish(x, kFastGeluSlope);
    default:
      args.require(type == 5, "act_type must be 0, 1, 2, 4 or 5, but got ", type);
      return at::silu(x);
  }
}

Tensors grouped_products(const op::Args& args, const Plan& plan, const Experts& experts) {
  if (plan.splits && plan.type == kSplitSum) {
    return experts.by_sums(experts.x().values());
  }
  if (plan.splits) {
    return experts.by_rows(groups_of(args, experts.x().shape()[0].expect_int()));
  }
  Tensors products;
  if (plan.deals_columns()) {
    const Tensor x = experts.x().values();
    const std::vector<Group> groups = groups_of(args, x.size(1));
    for (const Group& group : groups) {
      products.push_back(experts.product({x.narrow(1, group.start, group.size)}, group.expert,
                                         std::ssize(groups)));
    }
    return products;
  }
  for (int64_t i = 0; i < std::ssize(plan.xs); ++i) {
    products.push_back(experts.product(experts.scaled_x(i), i, std::ssize(plan.xs)));
  }
  return products;
}

op::Results grouped_matmul(const op::Args& args) {
  args.ignore({"group_list_type", "tuning_config", "scale_dtype", "per_token_scale_dtype"});
  const Plan plan(args);
  const Experts experts(args, kGroupedNames, /*scales=*/plan.dtype != at::kInt);
  check_limits(args, plan, experts.x().codec);
  Tensors products = grouped_products(args, plan, experts);
  for (Tensor& product : products) {
    product = store(product.new_empty(product.sizes(), plan.dtype), activated(args, product));
  }
  if (!plan.joins) {
    return {products};
  }
  if (plan.type == kSplitSum) {
    return {Tensors{at::stack(products)}};
  }
  const Tensor joined = at::cat(products);
  return {Tensors{plan.splits ? padded(joined, 0, experts.x().shape()[0].expect_int()) : joined}};
}

op::Results grouped_shapes(const op::Args& args) {
  const Plan plan(args);
  const Experts experts(args, kGroupedNames);
  const c10::IValue& list = args["group_list"];
  const bool cuts_rows = plan.splits && plan.type == kSplitRows;
  args.require_simulated(plan.joins || !cuts_rows || !list.isTensor(),
                         "tracing with output shapes that depend on group_list");
  const auto product = [&](size_t group, Shape shape) {
    shape.back() = experts.weight(plan.weights.size() == 1 ? 0 : group).shape().back();
    return plan.xs[0].new_empty_symint(shape, plan.dtype);
  };
  const auto groups =
      plan.splits && !list.isTensor() ? groups_of(args, INT64_MAX) : std::vector<Group>();
  c10::SymInt count = std::ssize(plan.deals_columns() ? plan.weights : plan.xs);
  if (plan.splits) {
    count = list.isTensor() ? list.toTensor().sym_size(0) : std::ssize(groups);
  }
  if (plan.joins && plan.type == kSplitSum) {
    return {Tensors{product(0, {count, experts.x().shape()[0], 0})}};
  }
  if (plan.joins) {
    c10::SymInt rows = 0;
    for (size_t i = 0; i < plan.xs.size(); ++i) {
      rows += experts.x(i).shape()[0];
    }
    return {Tensors{product(0, {rows, 0})}};
  }
  Tensors results;
  for (int64_t i = 0; i < count; ++i) {
    Shape shape = experts.x(plan.xs.size() == 1 ? 0 : i).shape();
    shape[0] = cuts_rows ? groups[i].size : shape[0];
    results.push_back(product(i, shape));
  }
  return {results};
}

Tensor weight_gradients(const op::Args& args) {
  args.require(args.flag("transpose_x") && !args.flag("transpose_weight") &&
                   args.integer("group_type") == kSplitSum,
               "only transpose_x=True, transpose_weight=False and group_type=2 are supported");
  (void)args.floats("x");
  return at::stack(Experts(args, {}).by_sums(of_rank(args, "x", 2).t()));
}

Tensor quantised_weight_gradients(const op::Args& args) {
  args.ignore({"x1_scale_dtype", "x2_scale_dtype"});
  args.require(args["group_sizes"].isNone(), "group_sizes is not supported currently.");
  const Experts experts(args, {"x1", "x1_dtype", "x1_scale", "x2", "x2_dtype", "x2_scale"});
  return at::stack(experts.by_sums(experts.x().values()));
}

const op::Kernels kGroupedMatmulKernels{
    {"npu::npu_grouped_matmul", grouped_matmul, grouped_shapes},
    {"npu::npu_grouped_matmul_add", accumulating<weight_gradients, false>, like_first},
    {"npu::npu_grouped_matmul_add_", accumulating<weight_gradients, true>, first_itself},
    {"npu::npu_add_quant_gmm", accumulating<quantised_weight_gradients, false>, like_first},
    {"npu::npu_add_quant_gmm_", accumulating<quantised_weight_gradients, true>, first_itself},
};

}  // namespace
}  // namespace npu_sim::npu::quant
