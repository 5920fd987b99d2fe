// The permutations of training that follow a routing map: a flag for each token and expert.
#include "npu/derived_gradient.h"
#include "npu/moe/rows.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

Tensor routing_map(const op::Args& args, int64_t tokens) {
  const Tensor& map = of_rank(args, "routing_map", 2);
  args.require(map.scalar_type() == at::kBool || map.scalar_type() == at::kChar,
               "routing_map must be bool or int8, but got ", map.dtype());
  args.require(map.size(0) == tokens, "routing_map must have a row for each of the ", tokens,
               " tokens, but has ", map.size(0));
  return map.ne(0);
}

// Without padding, the kernels count on the same number of choices for every token.
Tensor even_routing_map(const op::Args& args, int64_t tokens, int64_t rows) {
  Tensor map = routing_map(args, tokens);
  args.require(map.sum(1).mul_(tokens).eq(rows).all().item<bool>(), "the ", rows,
               " permuted rows need routing_map to choose ", rows / std::max<int64_t>(tokens, 1),
               " experts for each of its ", tokens, " tokens");
  return map;
}

// With padding, every expert has the same number of rows.
Tensor expert_of_rows(const op::Args& args, const Tensor& rows, int64_t experts) {
  args.require(experts > 0 && rows.numel() % experts == 0, "the ", rows.numel(),
               " permuted rows cannot be shared equally by ", experts, " experts");
  return rows.floor_divide(std::max<int64_t>(rows.numel() / experts, 1));
}

Tensor token_of_choices(const op::Args& args, const Tensor& choices, int64_t tokens) {
  args.require(tokens > 0 ? choices.numel() % tokens == 0 : choices.numel() == 0, "the ",
               choices.numel(), " indices cannot be shared equally by ", tokens, " tokens");
  return count_to(choices.numel(), choices)
      .floor_divide(choices.numel() > 0 ? choices.numel() / tokens : 1);
}

c10::SymInt mapped_rows(const op::Args& args) {
  const c10::SymInt unit =
      of_rank(args, "routing_map", 2).sym_size(args.flag("drop_and_pad") ? 1 : 0);
  const c10::SymInt wanted = args["num_out_tokens"].isNone()
                                 ? of_rank(args, "tokens", 2).sym_size(0)
                                 : args["num_out_tokens"].toSymInt();
  args.require(unit > 0, "routing_map must not be empty");
  args.require(wanted >= 0, "num_out_tokens must not be negative, but is ", wanted);
  return wanted / unit * unit;
}

op::Results map_permute(const op::Args& args) {
  const Tensor& tokens = float_rows(args, "tokens");
  const int64_t count = tokens.size(0);
  const int64_t rows = mapped_rows(args).expect_int();
  const bool padded = args.flag("drop_and_pad");
  const Tensor map = padded ? routing_map(args, count) : even_routing_map(args, count, rows);
  const int64_t experts = map.size(1);
  Tensor token;
  Tensor expert;
  if (padded) {
    args.require(rows / experts <= count, "the capacity ", rows / experts, " exceeds the ", count,
                 " tokens");
    token =
        map.t().logical_not().argsort(/*stable=*/true, 1).narrow(1, 0, rows / experts).flatten();
    expert = expert_of_rows(args, count_to(rows, map), experts);
  } else {
    const Tensor chosen = map.t().nonzero();
    token = chosen.select(1, 1);
    expert = chosen.select(1, 0);
  }
  const bool has_probs = args.tensor("probs").defined();
  return {tokens.index_select(0, token),
          has_probs ? args.shaped("probs", map.sizes()).take(expert.add(token, experts)) : Tensor(),
          (padded ? token : token.argsort(/*stable=*/true, 0)).to(at::kInt)};
}

op::Results map_permute_shapes(const op::Args& args) {
  const Tensor& tokens = of_rank(args, "tokens", 2);
  const Tensor& probs = args.tensor("probs");
  const c10::SymInt rows = mapped_rows(args);
  return {tokens.new_empty_symint({rows, tokens.sym_size(1)}),
          probs.defined() ? probs.new_empty_symint({rows}) : Tensor(),
          tokens.new_empty_symint({rows}, at::kInt)};
}

op::Results map_permute_grad(const op::Args& args) {
  const Tensor grad = op::widened(float_rows(args, "permuted_token_out_grad"));
  const int64_t rows = grad.size(0);
  const int64_t tokens = args.integer("tokens_num");
  const int64_t experts = args.integer("experts_num");
  const bool padded = args.flag("drop_and_pad");
  const Tensor indices = within(args, "sorted_indices", integers(args, "sorted_indices", {rows}), 0,
                                padded ? tokens : rows);
  const Tensor token = padded ? indices
                              : indices.new_zeros({rows}).scatter_(
                                    0, indices, token_of_choices(args, indices, tokens));
  Tensor probs_grad = wide_if_given(args, "probs_grad", {rows});
  if (probs_grad.defined()) {
    const Tensor expert = padded ? expert_of_rows(args, count_to(rows, grad), experts)
                                 : even_routing_map(args, tokens, rows).t().nonzero().select(1, 0);
    probs_grad =
        summed_into(tokens * experts,
                    within(args, "routing_map", expert, 0, experts).add(token, experts), probs_grad)
            .view({tokens, experts});
  }
  return {args.like("permuted_token_out_grad", summed_into(tokens, token, grad)),
          args.like("probs_grad", probs_grad)};
}

op::Results map_permute_grad_shapes(const op::Args& args) {
  const Tensor& grad = of_rank(args, "permuted_token_out_grad", 2);
  const Tensor& probs = args.tensor("probs_grad");
  const c10::SymInt tokens = args["tokens_num"].toSymInt();
  return {grad.new_empty_symint({tokens, grad.sym_size(1)}),
          probs.defined() ? probs.new_empty_symint({tokens, args["experts_num"].toSymInt()})
                          : Tensor()};
}

std::vector<c10::SymInt> restored_shape(const op::Args& args) {
  std::vector<c10::SymInt> shape = args["restore_shape"].toSymIntVector();
  args.require(shape.size() == 2 && shape[0] >= 0, "restore_shape must be [tokens, width]");
  return shape;
}

// The choices of all tokens, in the order of tokens.
struct Choices {
  Tensor row;
  Tensor token;

  // Where the weight of each is in probs.
  [[nodiscard]] Tensor cells(const op::Args& args, int64_t tokens) const {
    const int64_t experts = float_rows(args, "probs").size(1);
    const Tensor& probs = args.shaped("probs", {tokens, experts});
    if (args.flag("drop_and_pad")) {
      return expert_of_rows(args, within(args, "the index", row, 0, row.numel()), experts)
          .add(token, experts);
    }
    const Tensor map = even_routing_map(args, tokens, row.numel());
    args.require(map.sizes() == probs.sizes(), "probs must have routing_map's shape ", map.sizes(),
                 ", but has ", probs.sizes());
    return map.flatten().nonzero().flatten();
  }
};

op::Results map_unpermute_all(const op::Args& args) {
  const Tensor& permuted = float_rows(args, "permuted_tokens");
  const int64_t tokens = restored_shape(args)[0].expect_int();
  args.require(restored_shape(args)[1] == permuted.size(1), "restore_shape must end in ",
               permuted.size(1), ", the width of permuted_tokens");
  args.ignore({"routing_map"});
  const bool padded = args.flag("drop_and_pad");
  Choices choices;
  if (padded) {
    const Tensor indices = integers(args, "sorted_indices", {permuted.size(0)});
    std::tie(choices.token, choices.row) =
        within(args, "sorted_indices", indices, 0, tokens).sort(/*stable=*/true, 0, false);
  } else {
    choices.row = places_among(args, "sorted_indices", permuted.size(0));
    choices.token = token_of_choices(args, choices.row, tokens);
  }
  Tensor rows = op::widened(rows_or_zeros(permuted, choices.row));
  Tensor weights;
  if (const Tensor& probs = args.tensor("probs"); probs.defined()) {
    weights = probs.take(choices.cells(args, tokens));
    rows = rows.mul(op::widened(weights).unsqueeze(1));
    weights = padded ? weights.take(inverse_of(choices.row)) : weights;
  }
  return {args.like("permuted_tokens", summed_into(tokens, choices.token, rows)),
          args.like("sorted_indices", choices.row), args.like("sorted_indices", choices.token),
          weights};
}

op::Results map_unpermute_all_shapes(const op::Args& args) {
  const Tensor& probs = args.tensor("probs");
  return {args.tensor("permuted_tokens").new_empty_symint(restored_shape(args)),
          args.empty_like("sorted_indices"), args.empty_like("sorted_indices"),
          probs.defined() ? probs.new_empty_symint(args.tensor("sorted_indices").sym_sizes())
                          : Tensor()};
}

template <op::Declaration::Function kAll>
op::Results first_of(const op::Args& args) {
  return {kAll(args)[0]};
}

op::Results map_unpermute_grad(const op::Args& args) {
  const Tensor grad = op::widened(float_rows(args, "unpermuted_tokens_grad"));
  const int64_t tokens = grad.size(0);
  const int64_t rows = args.tensor("out_index").numel();
  const Tensor row = places_among(args, "out_index", rows);
  const Choices choices{
      .row = row,
      .token = args.flag("drop_and_pad")
                   ? within(args, "permuted_token_id", integers(args, "permuted_token_id", {rows}),
                            0, tokens)
                   : token_of_choices(args, row, tokens)};
  const Tensor each = grad.index_select(0, choices.token);
  Tensor probs_grad;
  if (const Tensor probs = args.wide("probs"); probs.defined()) {
    const Tensor cells = choices.cells(args, tokens);
    const Tensor permuted = rows_or_zeros(args.shaped("permuted_tokens", each.sizes()), row);
    probs_grad = summed_into(probs.numel(), cells, each.mul(permuted).sum(1)).view_as(probs);
    each.mul_(probs.take(cells).unsqueeze(1));
  }
  return {args.like("unpermuted_tokens_grad", summed_into(rows, row, each)),
          args.like("unpermuted_tokens_grad", probs_grad)};
}

op::Results map_unpermute_grad_shapes(const op::Args& args) {
  const Tensor& grad = of_rank(args, "unpermuted_tokens_grad", 2);
  const Tensor& probs = args.tensor("probs");
  return {grad.new_empty_symint({args.tensor("out_index").sym_numel(), grad.sym_size(1)}),
          probs.defined() ? grad.new_empty_symint(probs.sym_sizes()) : Tensor()};
}

const DifferentiableResults kTokensAndProbs("npu::npu_moe_token_permute_with_routing_map", {0, 1});

const op::Kernels kRoutingMapKernels{
    {"npu::npu_moe_token_permute_with_routing_map", map_permute, map_permute_shapes},
    {"npu::npu_moe_token_permute_with_routing_map_grad", map_permute_grad, map_permute_grad_shapes},
    {"npu::_npu_moe_token_unpermute_with_routing_map", map_unpermute_all, map_unpermute_all_shapes},
    {"npu::npu_moe_token_unpermute_with_routing_map", first_of<map_unpermute_all>,
     first_of<map_unpermute_all_shapes>},
    {"npu::npu_moe_token_unpermute_with_routing_map_grad", map_unpermute_grad,
     map_unpermute_grad_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
