// npu_ffn: two linear layers around an activation, for one expert or for several.
#include <ATen/ops/gelu.h>

#include <numeric>

#include "npu/layers/formulas.h"
#include "npu/moe/rows.h"
#include "npu/quant/product.h"
#include "op/registry.h"
#include "rules/precision.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

struct Activation {
  std::string_view name;
  Tensor (*function)(const Tensor&);
  bool gated;  // The right half of the features, activated, scales the left.
};

Tensor tanh_gelu(const Tensor& x) { return at::gelu(x, "tanh"); }
Tensor sigmoid_gelu(const Tensor& x) { return swish(x, kFastGeluSlope); }
Tensor unit_swish(const Tensor& x) { return swish(x, 1); }
Tensor rectified(const Tensor& x) { return x.relu(); }

// clang-format off
constexpr auto kFfnActivations = std::to_array<Activation>({
    {"gelu", tanh_gelu,  false}, {"geglu",  tanh_gelu,  true}, {"fastgelu", sigmoid_gelu, false},
    {"silu", unit_swish, false}, {"swiglu", unit_swish, true},
    {"relu", rectified,  false}, {"reglu",  rectified,  true},
});
// clang-format on

Activation activation_of(const op::Args& args) {
  std::string name = args["activation"].toStringRef();
  std::ranges::transform(name, name.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  const auto* found = std::ranges::find(kFfnActivations, name, &Activation::name);
  args.require(found != kFfnActivations.end(), "there is no activation '", name, "'");
  return *found;
}

// The rows of each expert. Empty if there are no experts.
std::vector<int64_t> rows_by_expert(const op::Args& args, int64_t rows) {
  const bool has_ends = !args["expert_tokens_index"].isNone();
  args.require(args["expert_tokens"].isNone() || !has_ends,
               "expert_tokens and expert_tokens_index should not have the value simultaneously.");
  const char* name = has_ends ? "expert_tokens_index" : "expert_tokens";
  if (args[name].isNone()) {
    return {};
  }
  auto sizes = quant::group_sizes(args, name, args[name],
                                  has_ends ? quant::Listing::kEnds : quant::Listing::kCounts, rows);
  const int64_t covered = std::reduce(sizes.begin(), sizes.end());
  args.require(sizes.empty() || covered == rows, name, " covers ", covered, " rows, but x has ",
               rows);
  return sizes;
}

at::ScalarType ffn_dtype(const op::Args& args) {
  const auto asked = args["output_dtype"].toOptional<at::ScalarType>();
  return args.tensor("deq_scale1").defined() ? asked.value_or(at::kHalf)
                                             : args.tensor("x").scalar_type();
}

// One expert's share of the parameters, or all of them if there are no experts.
struct Expert {
  [[nodiscard]] Tensor parameter(const std::string& name) const {
    const Tensor& given = args->tensor(name);
    args->require(given.defined(), name, " must be a tensor, not None");
    if (count == 0) {
      return given;
    }
    args->require(given.dim() > 0 && given.size(0) == count, name,
                  " must have an item for each of ", count, " experts, but has the shape ",
                  given.sizes());
    return given[index];
  }

  [[nodiscard]] Tensor by_column(const std::string& name, int64_t columns, bool may_be_one) const {
    Tensor found = parameter(name);
    args->require(
        found.dim() <= 1 && (found.numel() == columns || (may_be_one && found.numel() == 1)), name,
        " must have ", columns, " columns, but has the shape ", args->tensor(name).sizes());
    return found;
  }

  // The weights as the matrix unit gets them.
  [[nodiscard]] Tensor weight(const std::string& layer, const Tensor& x) const {
    Tensor stored = parameter("weight" + layer);
    args->require(stored.dim() == 2 && stored.size(0) == x.size(1), "weight", layer,
                  " must be a matrix of ", x.size(1), " rows", count > 0 ? " for each expert" : "",
                  ", but has the shape ", args->tensor("weight" + layer).sizes());
    if (stored.dtype() == x.dtype()) {
      return stored;
    }
    args->require(stored.scalar_type() == at::kChar, "weight", layer, " must be int8 or ",
                  x.dtype(), ", but got ", stored.dtype());
    const auto factor = [&](const char* name) {
      return by_column(name + layer, stored.size(1), /*may_be_one=*/false).to(x.scalar_type());
    };
    return quant::restored_weight(stored, factor("antiquant_scale"), factor("antiquant_offset"),
                                  x.scalar_type());
  }

  // In the result's dtype, as the chip holds it between the steps.
  [[nodiscard]] Tensor linear(const std::string& layer, const Tensor& x) const {
    const Tensor matrix = weight(layer, x);
    const auto vector = [&](const char* name) {
      return by_column(name + layer, matrix.size(1), /*may_be_one=*/false);
    };
    const Tensor bias = args->tensor("bias" + layer).defined() ? vector("bias") : Tensor();
    if (x.is_floating_point()) {
      const Tensor y = rules::product(x, matrix);
      return (bias.defined() ? y.add(bias) : y).to(x.scalar_type());
    }
    const Tensor scale = quant::expanded(*args, "deq_scale" + layer, vector("deq_scale"), matrix,
                                         quant::Side::kRight);
    return quant::scaled_product({.values = x}, {.values = matrix, .scale = scale},
                                 {.to_sums = bias})
        .to(ffn_dtype(*args));
  }

  [[nodiscard]] Tensor operator()(const Tensor& x, const Activation& activation) const {
    Tensor hidden = op::widened(linear("1", x));
    if (activation.gated) {
      args->require(hidden.size(1) % 2 == 0, "a gated activation needs an even number of columns ",
                    "in weight1, but it has ", hidden.size(1));
      const auto halves = hidden.tensor_split(2, 1);
      hidden = activation.function(halves[1]).mul_(halves[0]);
    } else {
      hidden = activation.function(hidden);
    }
    if (x.is_floating_point()) {
      return linear("2", hidden.to(x.scalar_type()));
    }
    const auto factor = [&](const char* name, int64_t columns) {
      return by_column(name, columns, /*may_be_one=*/true).to(at::kHalf);
    };
    const Tensor scaled =
        hidden.to(at::kHalf).mul_(factor("scale", hidden.size(1))).add_(factor("offset", 1));
    return linear("2", quant::kInt8.encode(op::widened(scaled)));
  }

  const op::Args* args;
  int64_t index;
  int64_t count;
};

op::Results ffn_shapes(const op::Args& args) {
  const Tensor& x = args.tensor("x");
  args.require(x.dim() >= 2, "x shape dims should be 2~8, but it is ", x.dim());
  auto shape = x.sym_sizes().vec();
  shape.back() = args.tensor("weight2").sym_size(-1);
  return {x.new_empty_symint(shape, ffn_dtype(args))};
}

void check_ffn(const op::Args& args, const Activation& activation, int64_t experts) {
  constexpr int64_t kMostFfnExperts = 256;
  constexpr int64_t kLongestSum = 65535;
  const Tensor& x = args.tensor("x");
  const bool fast = integer_in(args, "inner_precise", 0, 1) == 1;
  args.require(c10::isFloatingType(ffn_dtype(args)),
               "an int8 x needs deq_scale1 and a floating-point output_dtype");
  args.require(x.scalar_type() == at::kChar || args.floats("x").scalar_type() == ffn_dtype(args),
               "only an int8 x takes deq_scale1");
  rules::check(args, "sizes", experts <= kMostFfnExperts, "there may be at most 256 experts.");
  rules::check(args, "sizes", std::max(x.size(-1), args.tensor("weight2").size(-2)) <= kLongestSum,
               "each weight may have at most 65535 rows.");
  rules::check(args, "sizes", args.tensor("weight2").size(-1) == x.size(-1),
               "weight2 must have as many columns as weight1 has rows.");
  const at::ScalarType bias_dtype = x.scalar_type() == at::kChar
                                        ? at::kInt
                                        : (x.scalar_type() == at::kHalf ? at::kHalf : at::kFloat);
  for (const char* name : {"bias1", "bias2"}) {
    rules::check(args, "bias_dtype",
                 !args.tensor(name).defined() || args.tensor(name).scalar_type() == bias_dtype,
                 "a bias must be float16 for float16, float32 for bfloat16 and int32 for int8.");
  }
  rules::check(args, "gates",
               !activation.gated || (fast && experts == 0 && x.scalar_type() == at::kHalf),
               "a gated activation needs float16, inner_precise=1 and no experts.");
}

op::Results ffn(const op::Args& args) {
  const Tensor result = ffn_shapes(args)[0].toTensor();
  const Tensor x = args.tensor("x").flatten(0, -2);
  const Activation activation = activation_of(args);
  std::vector<int64_t> sizes = rows_by_expert(args, x.size(0));
  Expert expert{.args = &args, .index = 0, .count = std::ssize(sizes)};
  check_ffn(args, activation, expert.count);
  if (sizes.empty()) {
    sizes = {x.size(0)};
  }
  std::vector<Tensor> outputs;
  for (const Tensor& rows : x.split_with_sizes(sizes)) {
    outputs.push_back(expert(rows, activation));
    ++expert.index;
  }
  return {at::cat(outputs).view_as(result)};
}

const op::Kernels kFeedForwardKernels{{"npu::npu_ffn", ffn, ffn_shapes}};

}  // namespace
}  // namespace npu_sim::npu
