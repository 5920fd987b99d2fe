// npu_fusion_attention. As on the chip, the backward op rebuilds the probabilities from the
// statistics that it is given.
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

constexpr double kNearlyOne = 1 - 1e-5;

Tensor part(const Tensor& by_head, const Group& group, AttentionProblem::Span span) {
  return span.of(group.batch.of(by_head, 0), 2);
}

// The forward op's softmax_max and softmax_sum. Ring attention merges them over several calls.
struct Statistics {
  Tensor max;
  Tensor sum;
};

// One group in fp32, with keys and values repeated for each query head that shares them.
struct Step {
  Step(const AttentionProblem& problem, const Group& group, double scale,
       const at::Generator& dropout, const Statistics& given = {})
      : q(op::widened(
            part(problem.by_head(problem.query, problem.heads), group, group.query_rows()))),
        k(shared(problem, problem.key, group)),
        v(shared(problem, problem.value, group)) {
    weights = rules::product(q.mul(scale), k.mT());
    if (problem.pse.defined()) {
      weights.add_(op::widened(group.bias_of(problem.pse)), scale);
    }
    if (const Tensor hidden = problem.hidden(group); hidden.defined()) {
      weights.add_(at::zeros_like(hidden, at::kFloat)
                       .masked_fill_(hidden, problem.zeroes_empty_rows ? -INFINITY : -FLT_MAX));
    }
    if (given.max.defined()) {
      weights.sub_(problem.statistic_of(given.max, group).narrow(-1, 0, 1)).exp_();
      row_sum = problem.statistic_of(given.sum, group).narrow(-1, 0, 1);
    } else {
      row_max = weights.detach().amax(-1, /*keepdim=*/true).clamp_min_(-FLT_MAX);
      row_sum = weights.sub_(row_max).exp_().sum(-1, /*keepdim=*/true);
    }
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

  // The sum is 0 in a row that is to be zero.
  [[nodiscard]] Tensor divisor() const { return row_sum.masked_fill(row_sum.eq(0), 1); }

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
  const Tensor softmax_max = results[1].toTensor().zero_();
  const Tensor softmax_sum = results[2].toTensor().zero_();
  for (const Group& group : problem.groups) {
    const Step step(problem, group, scale, dropout);
    part(output, group, group.query_rows())
        .copy_(rules::product(step.after_dropout(step.weights), step.v).div_(step.divisor()));
    problem.statistic_of(softmax_max, group).copy_(step.row_max);
    problem.statistic_of(softmax_sum, group).copy_(step.row_sum.detach());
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

Statistics given_statistics(const op::Args& args) {
  const auto checked = [&](const char* name) {
    const auto shape = statistic_shape(args);
    return op::widened(args.shaped(name, C10_AS_INTARRAYREF_SLOW(shape))).contiguous();
  };
  const bool has_max = args.tensor("softmax_max").defined();
  return has_max ? Statistics{checked("softmax_max"), checked("softmax_sum")} : Statistics{};
}

op::Results attention_backward(const op::Args& args) {
  const AttentionProblem problem(args);
  const double scale = args.real("scale_value");
  args.ignore({"softmax_in", "numels"});
  const at::Generator dropout =
      dropout_generator(problem, args.integer("seed"), args.integer("offset"));
  const auto like_output = [&](const char* name) {
    const auto shape = output_shape(args);
    return problem.by_head(op::widened(args.shaped(name, C10_AS_INTARRAYREF_SLOW(shape))),
                           problem.heads);
  };
  const Tensor grad_output = like_output("dy");
  const Statistics statistics = given_statistics(args);
  const Tensor along_output =
      args.tensor("attention_in").defined()
          ? grad_output.mul(like_output("attention_in")).sum(-1, /*keepdim=*/true).mul_(scale)
          : Tensor();
  const std::array grads{at::zeros_like(problem.query), at::zeros_like(problem.key, at::kFloat),
                         at::zeros_like(problem.value, at::kFloat)};
  const Tensor grad_pse =
      problem.pse.defined() ? at::zeros_like(problem.pse, at::kFloat) : Tensor();
  for (const Group& group : problem.groups) {
    const Step step(problem, group, scale, dropout, statistics);
    const auto add_to_shared = [&](const Tensor& grad, const Tensor& per_query_head) {
      part(problem.by_head(grad, problem.key_heads), group, group.keys)
          .add_(per_query_head.unflatten(1, {problem.key_heads, -1}).sum(2));
    };
    const Tensor probabilities = step.weights.div_(step.divisor());
    const Tensor grad = part(grad_output, group, group.query_rows());
    add_to_shared(grads[2], rules::product(step.after_dropout(probabilities).mT(), grad));

    const Tensor grad_scores =
        step.after_dropout(rules::product(grad.mul(scale), step.v.mT())).mul_(probabilities);
    Tensor mean = grad_scores.sum(-1, /*keepdim=*/true);
    if (along_output.defined()) {
      // attention_in is rounded, so it serves only for rows that also attend to other calls' keys.
      mean = mean.where(probabilities.sum(-1, /*keepdim=*/true).gt(kNearlyOne),
                        part(along_output, group, group.query_rows()));
    }
    grad_scores.addcmul_(probabilities, mean, -1);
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

const op::Kernels kAttentionKernels{
    {"npu::npu_fusion_attention", attention, traced_shapes},
    {"npu::npu_fusion_attention_grad", attention_backward, backward_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
