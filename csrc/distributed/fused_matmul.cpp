// torch_npu's matrix products with a collective before or after them.
#include <ATen/ops/cat.h>

#include "distributed/group.h"
#include "op/registry.h"

namespace npu_sim::distributed {
namespace {

using at::Tensor;
using op::Args;

// Each of the two most used ops has a later form, for fp8 and fp4, which returns one more result.
bool is_later_form(const Args& args) {
  return args.short_name().find("_quant_") != std::string_view::npos;
}

const Tensor& with_rank(const Args& args, const char* name, int64_t rank) {
  const Tensor& found = args.tensor(name);
  args.require(found.dim() == rank, name, " is required to be ", rank, "D, but is ", found.dim(),
               "D");
  return found;
}

void check_inner(const Args& args, const c10::SymInt& left) {
  const c10::SymInt right = with_rank(args, "x2", 2).sym_size(0);
  args.require(left == right, "The K-axis in the two inputs of Matmul must be equal, but is ", left,
               " and ", right);
}

// torch_npu takes only powers of two.
int64_t world_size(const Args& args, int64_t most) {
  const int64_t ranks = args.integer("world_size");
  args.require(ranks >= 2 && ranks <= most && std::has_single_bit(static_cast<uint64_t>(ranks)),
               "world_size should be in [2, 4, 8, ..., ", most, "], but the actual value is ",
               ranks);
  return ranks;
}

c10::SymInt share_of(const Args& args, const c10::SymInt& size, int64_t ranks, const char* what) {
  args.require(size % ranks == 0, what, " should be divisible by world_size, but is ", size);
  return size / ranks;
}

void check_sum(const Args& args) {
  const std::string& reduction = args["reduce_op"].toStringRef();
  args.require(reduction == "sum", "reduce_op must be 'sum', but is '", reduction, "'");
}

Tensor product(const Args& args, const Tensor& left) {
  const Tensor& right = args.tensor("x2");
  args.require(left.dtype() == right.dtype(), "both operands must have one dtype, but have ",
               left.dtype(), " and ", right.dtype());
  const Tensor& bias = args.tensor("bias");
  return bias.defined() ? bias.to(left.dtype()).addmm(left, right) : left.mm(right);
}

c10::IValue number_of(at::ScalarType dtype) { return static_cast<int64_t>(dtype); }

at::ScalarType result_dtype(const Args& args) {
  const std::optional<at::ScalarType> asked =
      args.dtype(is_later_form(args) ? "y_dtype" : "output_dtype");
  const Tensor& scale = args.tensor("x2_scale");
  if (!scale.defined()) {
    return args.tensor("input").scalar_type();
  }
  return scale.scalar_type() == at::kLong ? at::kHalf : asked.value_or(at::kBFloat16);
}

// A column of scales for the rows, or a row of them for the columns, as npu_quant_matmul's vector.
c10::IValue as_vector(const Tensor& scale, int64_t unit_axis) {
  if (!scale.defined()) {
    return {};
  }
  return scale.dim() == 2 && scale.size(unit_axis) == 1 ? scale.flatten() : scale;
}

Tensor scaled_product(const Args& args, const Tensor& left, const Tensor& left_scale) {
  const at::ScalarType dtype = result_dtype(args);
  const std::optional<std::string> mode = args["comm_mode"].toOptional<std::string>();
  args.ignore({"comm_turn"});  // It tunes the overlap of the two steps.
  if (!args.tensor("x2_scale").defined()) {
    args.require(!left_scale.defined(), "x1_scale needs x2_scale");
    return product(args, left);
  }
  std::unordered_map<std::string, c10::IValue> options{{"bias", args["bias"]},
                                                       {"output_dtype", number_of(dtype)}};
  const bool by_blocks = is_later_form(args) && !args["group_sizes"].isNone();
  options["pertoken_scale"] = by_blocks ? c10::IValue(left_scale) : as_vector(left_scale, 1);
  if (is_later_form(args)) {
    options.insert({{"x1_dtype", args["x1_dtype"]},
                    {"x2_dtype", args["x2_dtype"]},
                    {"pertoken_scale_dtype", args["x1_scale_dtype"]},
                    {"scale_dtype", args["x2_scale_dtype"]},
                    {"group_sizes", args["group_sizes"]}});
  } else {
    rules::check(args, "quantised_mode", mode.value_or("ai_cpu") != "ai_cpu",
                 "When comm_mode is ai_cpu, quantization not supported.");
  }
  const c10::IValue scale = by_blocks ? args["x2_scale"] : as_vector(args.tensor("x2_scale"), 0);
  return call_op("npu::npu_quant_matmul", {left, args["x2"], scale}, options)[0].toTensor();
}

op::Results with_amax(const Args& args, op::Results results) {
  if (is_later_form(args)) {
    results.emplace_back(Tensor());
  }
  return results;
}

op::Results gather_shapes(const Args& args) {
  const Tensor& left = with_rank(args, "input", 2);
  check_inner(args, left.sym_size(1));
  const c10::SymInt rows = left.sym_size(0) * world_size(args, is_later_form(args) ? 64 : 32);
  return with_amax(
      args, {left.new_empty_symint({rows, args.tensor("x2").sym_size(1)}, result_dtype(args)),
             args.flag("gather_output") ? left.new_empty_symint({rows, left.sym_size(1)})
                                        : left.new_empty({0})});
}

op::Results gather_matmul(const Args& args) {
  op::Results results = gather_shapes(args);
  const Group group(args, "hcom", "world_size");
  const Tensor left = group.gather(args.tensor("input"));
  const Tensor& scale = args.tensor("x1_scale");
  const bool has_rows = scale.defined() && scale.dim() >= 2;
  results[0] = scaled_product(args, left, has_rows ? group.gather(scale) : scale);
  if (args.flag("gather_output")) {
    results[1] = left;
  }
  return results;
}

op::Results scatter_shapes(const Args& args) {
  const Tensor& left = with_rank(args, "input", 2);
  check_inner(args, left.sym_size(1));
  check_sum(args);
  const int64_t ranks = world_size(args, is_later_form(args) ? 64 : 32);
  return with_amax(args,
                   {left.new_empty_symint({share_of(args, left.sym_size(0), ranks, "The M-axis"),
                                           args.tensor("x2").sym_size(1)},
                                          result_dtype(args))});
}

op::Results matmul_scatter(const Args& args) {
  op::Results results = scatter_shapes(args);
  const Group group(args, "hcom", "world_size");
  results[0] = group.sum_share(scaled_product(args, args.tensor("input"), args.tensor("x1_scale")));
  return results;
}

op::Results reduce_shapes(const Args& args) {
  const Tensor& left = args.tensor("x1");
  args.require(left.dim() == 2 || left.dim() == 3, "x1 must be 2D or 3D, but is ", left.dim(), "D");
  check_inner(args, left.sym_size(-1));
  check_sum(args);
  const Tensor& scale = args.tensor("dequant_scale");
  at::ScalarType dtype = left.scalar_type() == at::kChar ? at::kHalf : left.scalar_type();
  dtype = scale.defined() && scale.scalar_type() == at::kBFloat16 ? at::kBFloat16 : dtype;
  std::vector<c10::SymInt> shape = left.sym_sizes().vec();
  shape.back() = args.tensor("x2").sym_size(1);
  return {left.new_empty_symint(shape, dtype)};
}

op::Results matmul_reduce(const Args& args) {
  const Tensor result = reduce_shapes(args)[0].toTensor();
  const Tensor& addend = args.tensor("x3");
  args.require(
      !addend.defined() || (addend.is_same_size(result) && addend.dtype() == result.dtype()),
      "x3 must have the output's shape and dtype, ", result.sizes(), " and ", result.dtype());
  args.ignore({"comm_turn", "comm_mode"});
  const Group group(args, "hcom");
  const Tensor left = args.tensor("x1").flatten(0, -2);
  Tensor own;
  if (args.tensor("dequant_scale").defined()) {
    own = call_op("npu::npu_quant_matmul",
                  {left, args["x2"], as_vector(args.tensor("dequant_scale"), 0)},
                  {{"pertoken_scale", args["pertoken_scale"]},
                   {"bias", args["bias"]},
                   {"output_dtype", number_of(result.scalar_type())}})[0]
              .toTensor();
  } else if (args.tensor("antiquant_scale").defined()) {
    const Tensor& bias = args.tensor("bias");
    const bool wide_bias = bias.defined() && left.scalar_type() == at::kBFloat16;
    own = call_op("npu::npu_weight_quant_batchmatmul", {left, args["x2"], args["antiquant_scale"]},
                  {{"antiquant_offset", args["antiquant_offset"]},
                   {"bias", wide_bias ? bias.to(at::kFloat) : args["bias"]},
                   {"antiquant_group_size", args["antiquant_group_size"]}})[0]
              .toTensor();
  } else {
    args.require(left.is_floating_point(), "an integer x1 needs dequant_scale");
    own = product(args, left);
  }
  own = own.view(result.sizes());
  return {group.sum(addend.defined() ? own.add_(addend) : own)};
}

// The only axes that the chip exchanges.
void check_axes(const Args& args, at::IntArrayRef axes) {
  const auto given = args["all2all_axes"].toOptional<std::vector<int64_t>>();
  args.require(!given || given->empty() || axes.equals(*given), "all2all_axes must be ", axes);
  args.ignore({"comm_mode"});
}

op::Results then_exchange_shapes(const Args& args) {
  const Tensor& left = with_rank(args, "x1", 2);
  check_inner(args, left.sym_size(1));
  check_axes(args, {-1, -2});
  const int64_t ranks = world_size(args, 16);
  return {
      left.new_empty_symint({left.sym_size(0) * ranks, share_of(args, args.tensor("x2").sym_size(1),
                                                                ranks, "The x2 second-axis")})};
}

op::Results matmul_then_exchange(const Args& args) {
  then_exchange_shapes(args);
  const Group group(args, "hcom", "world_size");
  return {group.exchange(at::cat(product(args, args.tensor("x1")).tensor_split(group.size(), 1)))};
}

op::Results exchange_first_shapes(const Args& args) {
  const Tensor& left = with_rank(args, "x1", 2);
  const int64_t ranks = world_size(args, 16);
  const c10::SymInt rows = share_of(args, left.sym_size(0), ranks, "The x1 first-axis");
  check_inner(args, left.sym_size(1) * ranks);
  check_axes(args, {-2, -1});
  return {left.new_empty_symint({rows, args.tensor("x2").sym_size(1)}),
          args.flag("all2all_out_flag") ? left.new_empty_symint({rows, left.sym_size(1) * ranks})
                                        : Tensor()};
}

op::Results exchange_then_matmul(const Args& args) {
  exchange_first_shapes(args);
  const Group group(args, "hcom", "world_size");
  const Tensor left = at::cat(group.exchange(args.tensor("x1")).tensor_split(group.size()), 1);
  return {product(args, left), args.flag("all2all_out_flag") ? left : Tensor()};
}

const op::Kernels kFusedMatmulKernels{
    {"npu::npu_all_gather_base_mm", gather_matmul, gather_shapes},
    {"npu::npu_all_gather_quant_mm", gather_matmul, gather_shapes},
    {"npu::npu_mm_reduce_scatter_base", matmul_scatter, scatter_shapes},
    {"npu::npu_quant_mm_reduce_scatter", matmul_scatter, scatter_shapes},
    {"npu::npu_mm_all_reduce_base", matmul_reduce, reduce_shapes},
    {"npu::npu_matmul_all_to_all", matmul_then_exchange, then_exchange_shapes},
    {"npu::npu_all_to_all_matmul", exchange_then_matmul, exchange_first_shapes},
};

}  // namespace
}  // namespace npu_sim::distributed
