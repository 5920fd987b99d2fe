#include "npu/quant/experts.h"

#include <ATen/ops/cat.h>

#include "npu/arguments.h"

namespace npu_sim::npu::quant {
namespace {

// fp32 scales of 8-bit blocks are for 1 by this many values of x, and squares of a weight.
constexpr int64_t kTileSide = 128;

constexpr int64_t kListedByExpert = 2;

}  // namespace

Tensors tensors_of(const op::Args& args, std::string_view name) {
  if (!has_argument(args, name) || args[name].isNone()) {
    return {};
  }
  if (args[name].isTensor()) {
    return args.tensor(name).defined() ? Tensors{args.tensor(name)} : Tensors();
  }
  return args[name].toTensorVector();
}

Tensor untiled(const Tensor& weight) {
  return weight.dim() == 5 ? weight.permute({0, 2, 3, 1, 4}).flatten(3).flatten(1, 2) : weight;
}

std::vector<Group> groups_of(const op::Args& args, int64_t available) {
  c10::IValue list = args["group_list"];
  args.require(!list.isNone(), "group_list is needed to split a single x");
  const int64_t type = option(args, "group_list_type", 0);
  args.require(type >= 0 && type <= kListedByExpert, "group_list_type must be 0, 1 or 2, but got ",
               type);
  Tensor experts;
  if (type == kListedByExpert) {
    const Tensor pairs = integers(args, "group_list");
    args.require(pairs.dim() == 2 && pairs.size(1) == 2,
                 "with group_list_type=2, group_list must be [E, 2], but is ", pairs.sizes());
    experts = within(args, "group_list", pairs.select(1, 0), 0, pairs.size(0));
    list = pairs.select(1, 1);
  }
  const Listing listing = type == 0 ? Listing::kEnds : Listing::kCounts;
  std::vector<Group> groups;
  int64_t start = 0;
  for (const int64_t size : group_sizes(args, "group_list", list, listing, available)) {
    const int64_t index = std::ssize(groups);
    groups.push_back({experts.defined() ? experts[index].item<int64_t>() : index, start, size});
    start += size;
  }
  args.require(!groups.empty(), "group_list must not be empty");
  return groups;
}

Experts::Experts(const op::Args& args, const ExpertNames& names, bool scales)
    : args_(&args),
      names_(names),
      scales_(scales),
      xs_(tensors_of(args, names.x)),
      weights_(tensors_of(args, names.weight)) {
  args.require(!xs_.empty() && !weights_.empty(), "x and weight must not be empty");
  std::ranges::transform(weights_, weights_.begin(), untiled);
}

Operand Experts::x(size_t index) const {
  return Operand::any(*args_, xs_.at(index), names_.x_dtype);
}

Operand Experts::weight(size_t index) const {
  args_->require(index < weights_.size(), "there are more groups than the ", weights_.size(),
                 " weights");
  // Beside another dtype, fp32 holds packed fp4.
  const Tensor& stored = weights_[index];
  const bool is_packed = stored.dtype() == at::kFloat && xs_[0].dtype() != at::kFloat;
  return (is_packed ? Operand::of : Operand::any)(*args_, stored, names_.weight_dtype);
}

// One tensor for each expert: a list, or else stacked, unless the only weight is not.
Tensor Experts::own(std::string_view name, int64_t expert, int64_t count) const {
  const Tensors given = tensors_of(*args_, name);
  if (given.empty()) {
    return {};
  }
  const bool is_stacked =
      given.size() == 1 && given[0].dim() > 0 && (count > 1 || weights_[0].dim() == 3);
  if (is_stacked && (count > 1 || given[0].size(0) == 1)) {
    args_->require(given[0].size(0) == count, "got ", count, " groups, but ", name,
                   " has the shape ", given[0].sizes());
    return given[0][expert];
  }
  args_->require(std::ssize(given) == count, "got ", count, " groups, but ", given.size(), " of ",
                 name);
  return given[expert];
}

Block Experts::tile(Side side) const {
  const bool has_tiles = x().codec && weight().codec && !weight().codec->is_packed;
  return has_tiles ? Block{kTileSide, side == Side::kLeft ? 1 : kTileSide} : Block();
}

Factor Experts::scaled_x(size_t index) const {
  const Tensor values = x(index).values();
  const Tensors scales = tensors_of(*args_, names_.x_scale);
  if (scales.empty() || !scales_) {
    return {values};
  }
  args_->require(scales.size() == xs_.size(), "each x needs its own ", names_.x_scale);
  return {values,
          expanded(*args_, names_.x_scale, scales[index], values, Side::kLeft, tile(Side::kLeft))};
}

Tensor Experts::product(const Factor& rows, int64_t expert, int64_t count) const {
  const op::Args& args = *args_;
  const bool is_stacked = weights_.size() == 1 && weights_[0].dim() == 3;
  const int64_t available = is_stacked ? weights_[0].size(0) : std::ssize(weights_);
  args.require(available == count, "got ", count, " groups and ", available, " weights");
  Operand matrix = weight(is_stacked ? 0 : expert);
  matrix.stored = is_stacked ? matrix.stored[expert] : matrix.stored;
  args.require(matrix.stored.dim() == 2, "weight must be 2-D tensors or a single 3-D one");
  const Shape shape = product_shape(args, {rows.values}, matrix);
  const std::optional<Codec> codec = x().codec;
  const Tensor scale = own(names_.weight_scale, expert, count);
  const Tensor antiquant_scale = own("antiquant_scale", expert, count);
  const Tensor bias =
      column_values(args, names_.bias, own(names_.bias, expert, count), shape.back().expect_int());
  args.require(codec ? matrix.codec.has_value()
                     : !scale.defined() && !rows.scale.defined() &&
                           (matrix.codec || matrix.stored.dtype() == rows.values.dtype()),
               "x of ", xs_[0].dtype(), " cannot have a weight of ", matrix.stored.dtype(),
               scale.defined() || rows.scale.defined() ? " with these scales" : "");
  args.require(antiquant_scale.defined() ? matrix.codec.has_value() : codec || !matrix.codec,
               "a float x needs antiquant_scale if its weight is quantised, and only then");
  const bool has_integers = codec && codec->is_integer;
  args.require_simulated(!has_integers || !antiquant_scale.defined(),
                         "antiquant_scale with an integer x");

  // An expert with no rows is not worth decoding, and most have none when one token is served.
  if (rows.values.numel() == 0 && rows.values.size(-1) != 0) {
    args.ignore({names_.offset, "antiquant_offset"});
    return rows.values.new_empty_symint(shape, scales_ ? at::kFloat : at::kInt);
  }
  const Tensor values = matrix.values();
  const auto of_weight = [&](std::string_view name) {
    return expanded(args, name, own(name, expert, count), values, Side::kRight, tile(Side::kRight));
  };
  if (antiquant_scale.defined()) {
    const Tensor restored =
        restored_weight(values, of_weight("antiquant_scale"), of_weight("antiquant_offset"),
                        codec ? at::kFloat : rows.values.scalar_type());
    return scaled_product(rows, {restored}, {.last = bias});
  }
  const Factor columns{values, scales_ ? of_weight(names_.weight_scale) : Tensor()};
  if (codec == kInt8 && matrix.codec == kInt4 && bias.defined()) {
    const Tensor offset = of_weight(names_.offset);
    const Tensor shift = offset.defined()
                             ? bias.add(scaled_product({rows.values}, {offset.expand_as(values)}))
                             : bias;
    return scaled_product({rows.values.to(at::kShort).sub_(kHalvesShortfall), rows.scale}, columns,
                          {.between_scales = shift});
  }
  args.require_simulated(!own(names_.offset, expert, count).defined(),
                         "offset without an int8 x, an int4 weight and a bias");
  const bool bias_first = is_encoded(scale) && !has_integers;
  return scaled_product(rows, columns,
                        bias_first ? Addends{.to_sums = bias} : Addends::of_bias(bias));
}

Tensors Experts::by_rows(const std::vector<Group>& groups) const {
  args_->require(xs_[0].dim() == 2, "x must be 2-D to be split, but has the shape ",
                 xs_[0].sizes());
  const int64_t count = std::ssize(groups);
  const Tensors scales = tensors_of(*args_, names_.x_scale);
  // Narrow floats may have one scale for each group, in the place of one for each row.
  const bool has_group_scales = scales.size() == 1 && !is_mx(scales[0]) && x().codec &&
                                !x().codec->is_integer && scales[0].numel() == count &&
                                scales[0].dim() > 0 && scales[0].size(0) != xs_[0].size(0);
  const Factor rows = has_group_scales ? Factor{x().values()} : scaled_x();
  Tensors products;
  for (const Group& group : groups) {
    Factor own_rows{rows.values.narrow(0, group.start, group.size), rows.scale};
    if (has_group_scales) {
      own_rows.scale = scales[0].reshape({count, 1, 1})[group.expert].to(at::kFloat);
    } else if (rows.scale.defined() && rows.scale.size(0) != 1) {
      own_rows.scale = rows.scale.narrow(0, group.start, group.size);
    }
    products.push_back(product(own_rows, group.expert, count));
  }
  return products;
}

Tensor Experts::joined_rows(const std::vector<Group>& groups) const {
  return padded(at::cat(by_rows(groups)), 0, x().shape()[0].expect_int());
}

Tensors Experts::by_sums(const Tensor& left) const {
  const op::Args& args = *args_;
  const Tensor right = weight().values();
  args.require(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0),
               "expected x [M, K] and weight [K, N], but they hold ", left.sizes(), " and ",
               right.sizes(), " values");
  args.require(x().codec ? weight().codec.has_value() : left.dtype() == right.dtype(), "x of ",
               xs_[0].dtype(), " cannot have a weight of ", weights_[0].dtype());
  const std::vector<Group> groups = groups_of(args, left.size(1));
  const int64_t count = std::ssize(groups);
  const Tensors left_scales = tensors_of(args, names_.x_scale);
  const bool has_tiles =
      !left_scales.empty() && left_scales[0].dim() == 2 &&
      left_scales[0].sizes() == at::IntArrayRef{left.size(0), left.size(1) / kTileSide + count};

  const auto part = [&](const Tensor& whole, std::string_view name, Side side, const Group& group) {
    const int64_t axis = side == Side::kLeft ? 1 : 0;
    const Tensor values = whole.narrow(axis, group.start, group.size);
    const Tensors scales = tensors_of(args, name);
    if (scales.empty() || group.size == 0) {
      return Factor{values};
    }
    if (!is_mx(scales[0]) && !has_tiles) {
      return Factor{values, expanded(args, name, own(name, group.expert, count), values, side)};
    }
    const int64_t block = is_mx(scales[0]) ? kMxPair : kTileSide;
    const int64_t blocks = whole.size(axis) / block + count;
    args.require(scales[0].dim() >= 2 && scales[0].size(axis) == blocks, name, " must have ",
                 blocks, " blocks along axis ", axis, ", but has the shape ", scales[0].sizes());
    const Tensor scale = scales[0].narrow(axis, first_block(group.expert, group.start, block),
                                          blocks_in(group.size, block));
    return Factor{values, expanded(args, name, scale, values, side, tile(side))};
  };
  Tensors products;
  for (const Group& group : groups) {
    const Tensor bias =
        column_values(args, names_.bias, own(names_.bias, group.expert, count), right.size(1));
    products.push_back(scaled_product(part(left, names_.x_scale, Side::kLeft, group),
                                      part(right, names_.weight_scale, Side::kRight, group),
                                      Addends::of_bias(bias)));
  }
  return products;
}

}  // namespace npu_sim::npu::quant
