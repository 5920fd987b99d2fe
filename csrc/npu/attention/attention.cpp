// npu_fusion_attention, in its three versions. As on the chip, the backward op rebuilds the
// probabilities from the statistics that it is given.
#include <ATen/ops/zeros_like.h>

#include "npu/attention/problem.h"
#include "npu/bits.h"
#include "runtime/generator.h"

namespace npu_sim::npu::attention {
namespace {

using Group = AttentionProblem::Group;

struct Draw {
  int64_t seed;
  int64_t offset;
};

// The third version passes the seed and the offset as tensors, and does not return `numels`.
bool has_seed_tensors(const op::Args& args) { return args.short_name().ends_with("_v3"); }

Draw given_draw(const op::Args& args) {
  const auto number = [&](std::string_view name) {
    if (!has_seed_tensors(args)) {
      return args.integer(name);
    }
    const std::vector<int64_t> items = listed(args, name_among(args, {name}));
    return items.empty() ? 0 : items[0];
  };
  return {number("seed"), number("offset")};
}

Draw next_draw(c10::DeviceIndex card) {
  const at::Generator& generator = runtime::default_generator(card);
  const Draw draw{static_cast<int64_t>(generator.current_seed()),
                  static_cast<int64_t>(generator.get_offset())};
  runtime::next_host_generator(generator);
  return draw;
}

// As on the chip, _npu_dropout_gen_mask draws the mask, so a caller can draw it again.
Tensor drawn_bits(const op::Args& args, const AttentionProblem& problem, Draw draw) {
  constexpr std::string_view kName = "npu::_npu_dropout_gen_mask";
  static const op::Spec kMask(
      op::find_op(c10::str(kName, ".Tensor")),
      std::ranges::find(op::declarations(), kName, &op::Declaration::op)->kernel);
  c10::Stack stack{problem.query, std::vector{problem.scores}, 1 - problem.keep_prob, draw.seed,
                   draw.offset};
  kMask.handle.schema().checkAndNormalizeInputs(stack);
  return kMask.kernel(op::Args(kMask, stack, args.card))[0].toTensor();
}

// Undefined without dropout.
Tensor kept_scores(const op::Args& args, const AttentionProblem& problem, Draw draw) {
  const Tensor given = tensor_among(args, {"dropout_mask"});
  if (problem.keep_prob >= 1) {
    return {};
  }
  const Tensor bits = given.defined() ? given : drawn_bits(args, problem, draw);
  args.require(bits.scalar_type() == at::kByte && bits.numel() * kBits >= problem.scores,
               "dropout_mask must be uint8, with a bit for each of ", problem.scores,
               " scores, but is ", bits.dtype(), " of ", bits.sizes());
  return unpacked_bits(bits.flatten());
}

// A trace would take the seed for a constant.
void require_no_dropout(const op::Args& args) {
  args.require_simulated(args.real("keep_prob") >= 1,
                         "tracing or transforming with keep_prob below 1");
}

op::Results empty_results(const op::Args& args, Draw draw, int64_t dropout_scores) {
  const Tensor& query = args.tensor("query");
  const auto statistic = [&] { return query.new_empty_symint(statistic_shape(args), at::kFloat); };
  op::Results results{query.new_empty_symint(output_shape(args)), statistic(), statistic(),
                      query.new_empty({0})};
  for (const int64_t number : {draw.seed, draw.offset}) {
    results.push_back(has_seed_tensors(args) ? c10::IValue(query.new_full({1}, number, at::kLong))
                                             : c10::IValue(number));
  }
  if (!has_seed_tensors(args)) {
    results.emplace_back(dropout_scores);
  }
  return results;
}

op::Results fusion_forward(const op::Args& args) {
  const AttentionProblem problem(args);
  if (!problem.query.is_cpu()) {
    require_no_dropout(args);
  }
  Draw draw = given_draw(args);
  if (problem.keep_prob < 1 && draw.seed == 0 && draw.offset == 0 &&
      !tensor_among(args, {"dropout_mask"}).defined()) {
    draw = next_draw(args.card);
  }
  const Tensor kept = kept_scores(args, problem, draw);
  args.require_unseen_unset();

  op::Results results = empty_results(args, draw, kept.defined() ? problem.scores : 0);
  const Tensor output = results[0].toTensor().zero_();
  const Tensor softmax_max = results[1].toTensor().zero_();
  const Tensor softmax_sum = results[2].toTensor().zero_();
  for (const Group& group : problem.groups) {
    const Step step(problem.operands(group, kept));
    problem.queries_of(output, group).copy_(step.output());
    problem.statistic_of(softmax_max, group).copy_(step.statistics.max);
    problem.statistic_of(softmax_sum, group).copy_(step.statistics.sum.detach());
  }
  return results;
}

op::Results traced_shapes(const op::Args& args) {
  require_no_dropout(args);
  return empty_results(args, given_draw(args), 0);
}

// The inputs that have gradients, in the order of the backward op's results.
std::vector<std::string_view> differentiable(const op::Args& args) {
  if (name_among(args, {"query_rope"}).empty()) {
    return {"query", "key", "value", "pse", "sink"};
  }
  return {"query", "key", "value", "pse", "query_rope", "key_rope", "sink"};
}

Tensor no_gradient(const op::Args& args, std::string_view name) {
  const Tensor& query = args.tensor("query");
  return query.new_empty({0}, name == "sink" ? at::kFloat : query.scalar_type());
}

op::Results backward_shapes(const op::Args& args) {
  op::Results results;
  for (const std::string_view name : differentiable(args)) {
    results.emplace_back(args.tensor(name).defined() ? args.empty_like(name)
                                                     : no_gradient(args, name));
  }
  return results;
}

// Undefined for None.
Tensor optional_input(const op::Args& args, const char* name,
                      const std::vector<c10::SymInt>& shape) {
  return args.tensor(name).defined()
             ? op::widened(args.shaped(name, C10_AS_INTARRAYREF_SLOW(shape))).contiguous()
             : Tensor();
}

op::Results fusion_backward(const op::Args& args) {
  const AttentionProblem problem(args);
  args.ignore({"softmax_in", "numels"});
  const Tensor kept = kept_scores(args, problem, given_draw(args));
  const Tensor grad_output = optional_input(args, "dy", output_shape(args));
  const Tensor output = optional_input(args, "attention_in", output_shape(args));
  const Tensor max = optional_input(args, "softmax_max", statistic_shape(args));
  const Tensor sum = optional_input(args, "softmax_sum", statistic_shape(args));
  args.require(max.defined() == sum.defined(),
               "softmax_max and softmax_sum must be given together");

  std::unordered_map<std::string_view, Tensor> sums;
  for (const std::string_view name : differentiable(args)) {
    if (args.tensor(name).defined()) {
      sums[name] = at::zeros_like(args.tensor(name), at::kFloat);
    }
  }
  for (const Group& group : problem.groups) {
    const auto own = [&](const Tensor& statistic) {
      return statistic.defined() ? problem.statistic_of(statistic, group).narrow(-1, 0, 1)
                                 : Tensor();
    };
    const Step::Gradients grads =
        Step(problem.operands(group, kept), {own(max), own(sum)})
            .backward(problem.queries_of(grad_output, group),
                      output.defined() ? problem.queries_of(output, group) : Tensor());
    const Tensor grad_query = problem.queries_of(sums["query"], group);
    const int64_t size = grad_query.size(3);  // The features of the rope come after these.
    grad_query.copy_(grads.q.slice(3, 0, size));
    problem.keys_of(sums["key"], group).add_(grads.k.slice(3, 0, size));
    problem.keys_of(sums["value"], group).add_(grads.v);
    if (problem.query_rope.defined()) {
      problem.queries_of(sums["query_rope"], group).copy_(grads.q.slice(3, size));
      problem.keys_of(sums["key_rope"], group).add_(grads.k.slice(3, size));
    }
    if (problem.has_bias()) {
      const Tensor grad_pse = problem.bias_of(sums["pse"], group);
      grad_pse.add_(grads.bias.sum_to_size(grad_pse.sizes()), problem.bias_factor());
    }
    if (problem.sink.defined()) {
      sums["sink"].add_(grads.sink);
    }
  }
  op::Results results;
  for (const std::string_view name : differentiable(args)) {
    results.emplace_back(sums.contains(name) ? args.like(name, sums[name])
                                             : no_gradient(args, name));
  }
  return results;
}

const op::Kernels kAttentionKernels{
    {"npu::npu_fusion_attention", fusion_forward, traced_shapes},
    {"npu::npu_fusion_attention_v2", fusion_forward, traced_shapes},
    {"npu::npu_fusion_attention_v3.default", fusion_forward, traced_shapes},
    {"npu::npu_fusion_attention_grad", fusion_backward, backward_shapes},
    {"npu::npu_fusion_attention_grad_v2", fusion_backward, backward_shapes},
    {"npu::npu_fusion_attention_grad_v3.default", fusion_backward, backward_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::attention
