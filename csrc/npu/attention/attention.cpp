// npu_fusion_attention. The backward pass recomputes the probabilities, as the chip's does.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>

#include <cfloat>
#include <cmath>

#include "npu/attention/problem.h"
#include "op/registry.h"
#include "rules/precision.h"
#include "runtime/generator.h"

namespace npu_sim::npu {
namespace {

using Group = AttentionProblem::Group;

Tensor part(const Tensor& by_head, const Group& group, AttentionProblem::Span span) {
  return span.of(group.batch.of(by_head, 0), 2);
}

// One group in fp32, with keys and values repeated for each query head that shares them.
struct Step {
  Step(const AttentionProblem& problem, const Group& group, double scale,
       const at::Generator& dropout)
      : q(op::widened(
            part(problem.by_head(problem.query, problem.heads), group, group.query_rows()))),
        k(shared(problem, problem.key, group)),
        v(shared(problem, problem.value, group)) {
    weights = rules::product(q.mul(scale), k.mT());
    if (problem.pse.defined()) {
      weights.add_(op::widened(group.bias_of(problem.pse)), scale);
    }
    if (const Tensor hidden = problem.hidden(group); hidden.defined()) {
      weights.add_(at::zeros_like(hidden, at::kFloat).masked_fill_(hidden, -INFINITY));
    }
    // A fully masked row gets weights of zero.
    row_max = weights.detach().amax(-1, /*keepdim=*/true).clamp_min_(-FLT_MAX);
    row_sum = weights.sub_(row_max).exp_().sum(-1, /*keepdim=*/true);
    if (problem.keep_prob < 1) {
      kept = at::empty_like(weights).bernoulli_(problem.keep_prob, dropout).div_(problem.keep_prob);
    }
  }

  static Tensor shared(const AttentionProblem& problem, const Tensor& tensor, const Group& group) {
    const Tensor own =
        op::widened(part(problem.by_head(tensor, problem.key_heads), group, group.keys));
    const int64_t sharers = problem.heads / problem.key_heads;
    return sharers == 1 ? own : own.unsqueeze(2).expand({-1, -1, sharers, -1, -1}).flatten(1, 2);
  }

  [[nodiscard]] Tensor after_dropout(const Tensor& tensor) const {
    return kept.defined() ? tensor.mul(kept) : tensor;
  }

  // The sum is at least 1, or 0 in a fully masked row.
  [[nodiscard]] Tensor divisor() const { return row_sum.clamp_min(0.5); }

  Tensor q;
  Tensor k;
  Tensor v;
  Tensor weights;  // The softmax before it is divided by row_sum.
  Tensor row_max;
  Tensor row_sum;
  Tensor kept;
};

// Undefined without dropout, since seeding one is slow.
at::Generator dropout_generator(const AttentionProblem& problem, int64_t seed, int64_t offset) {
  return problem.keep_prob < 1 ? runtime::host_generator(seed, offset) : at::Generator();
}

int64_t draw_seed(c10::DeviceIndex card) {
  const at::Generator& generator = runtime::next_host_generator(runtime::default_generator(card));
  return static_cast<int64_t>(generator.get<at::CPUGeneratorImpl>()->random64() >> 1);
}

// The seed is a plain number, which a trace would take for a constant.
void require_no_dropout(const op::Args& args) {
  args.require_simulated(args.real("keep_prob") >= 1,
                         "tracing or transforming with keep_prob below 1");
}

op::Results attention(const op::Args& args) {
  const AttentionProblem problem(args);
  const double scale = args.real("scale");
  args.require_unseen_unset();
  if (!problem.query.is_cpu()) {
    require_no_dropout(args);
  }
  op::Results results = attention_shapes(args);
  c10::IValue& seed = results[4];
  seed = problem.keep_prob < 1 && seed.toInt() == 0 ? draw_seed(args.card) : seed;
  const at::Generator dropout = dropout_generator(problem, seed.toInt(), args.integer("offset"));

  const Tensor output = problem.by_head(results[0].toTensor().zero_(), problem.heads);
  const Tensor softmax_max = problem.statistic_by_head(results[1].toTensor().zero_());
  const Tensor softmax_sum = problem.statistic_by_head(results[2].toTensor().zero_());
  for (const Group& group : problem.groups) {
    const Step step(problem, group, scale, dropout);
    const auto rows_of = [&](const Tensor& by_head) {
      return part(by_head, group, group.query_rows());
    };
    rows_of(output).copy_(
        rules::product(step.after_dropout(step.weights), step.v).div_(step.divisor()));
    rows_of(softmax_max).copy_(step.row_max);
    rows_of(softmax_sum).copy_(step.row_sum.detach());
    results[6] = results[6].toInt() + (step.kept.defined() ? step.kept.numel() : 0);
  }
  return results;
}

op::Results traced_shapes(const op::Args& args) {
  require_no_dropout(args);
  return attention_shapes(args);
}

// The last is for `sink`.
op::Results backward_shapes(const op::Args& args) {
  const auto none = [&] { return args.tensor("query").new_empty({0}); };
  return {args.empty_like("query"), args.empty_like("key"), args.empty_like("value"),
          args.tensor("pse").defined() ? args.empty_like("pse") : none(), none()};
}

op::Results attention_backward(const op::Args& args) {
  const AttentionProblem problem(args);
  const double scale = args.real("scale_value");
  args.ignore({"softmax_max", "softmax_sum", "softmax_in", "attention_in", "numels"});
  const at::Generator dropout =
      dropout_generator(problem, args.integer("seed"), args.integer("offset"));
  const Tensor grad_output = problem.by_head(
      op::widened(args.shaped("dy", C10_AS_INTARRAYREF_SLOW(output_shape(args)))), problem.heads);
  const std::array grads{at::zeros_like(problem.query), at::zeros_like(problem.key, at::kFloat),
                         at::zeros_like(problem.value, at::kFloat)};
  const Tensor grad_pse =
      problem.pse.defined() ? at::zeros_like(problem.pse, at::kFloat) : Tensor();
  for (const Group& group : problem.groups) {
    const Step step(problem, group, scale, dropout);
    const auto add_to_shared = [&](const Tensor& grad, const Tensor& per_query_head) {
      part(problem.by_head(grad, problem.key_heads), group, group.keys)
          .add_(per_query_head.unflatten(1, {problem.key_heads, -1}).sum(2));
    };
    const Tensor probabilities = step.weights.div_(step.divisor());
    const Tensor grad = part(grad_output, group, group.query_rows());
    add_to_shared(grads[2], rules::product(step.after_dropout(probabilities).mT(), grad));

    const Tensor grad_scores =
        step.after_dropout(rules::product(grad.mul(scale), step.v.mT())).mul_(probabilities);
    grad_scores.addcmul_(probabilities, grad_scores.sum(-1, /*keepdim=*/true), -1);
    part(problem.by_head(grads[0], problem.heads), group, group.query_rows())
        .copy_(rules::product(grad_scores, step.k));
    add_to_shared(grads[1], rules::product(grad_scores.mT(), step.q));
    if (grad_pse.defined()) {
      const Tensor own = group.bias_of(grad_pse);
      own.add_(grad_scores.sum_to_size(own.sizes()));
    }
  }
  const auto none = [&] { return problem.query.new_empty({0}); };
  return {grads[0], args.like("key", grads[1]), args.like("value", grads[2]),
          grad_pse.defined() ? args.like("pse", grad_pse) : none(), none()};
}

const op::Kernels kKernels{
    {"npu::npu_fusion_attention", attention, traced_shapes},
    {"npu::npu_fusion_attention_grad", attention_backward, backward_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
