// npu_fusion_attention. The backward pass recomputes the probabilities, as the chip's does.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>

#include <cfloat>
#include <cmath>

#include "fused/attention_problem.h"
#include "host/scope.h"
#include "runtime/generator.h"

namespace npu_sim::fused {
namespace {

using Group = AttentionProblem::Group;

Tensor part(const Tensor& by_head, const Group& group, AttentionProblem::Span span) {
  return span.of(group.batch.of(by_head, 0), 2);
}

// One group in fp32, with keys and values repeated for each query head that shares them.
struct Step {
  Step(const AttentionProblem& problem, const Group& group, const at::Generator& dropout)
      : q(widened(part(problem.by_head(problem.query, problem.heads), group, group.query_rows()))),
        k(shared(problem, problem.key, group)),
        v(shared(problem, problem.value, group)) {
    weights = q.mul(problem.scale).matmul(k.mT());
    if (problem.pse.defined()) {
      weights.add_(widened(group.bias_of(problem.pse)), problem.scale);
    }
    if (const Tensor hidden = problem.hidden(group); hidden.defined()) {
      weights.add_(at::zeros_like(hidden, at::kFloat).masked_fill_(hidden, -INFINITY));
    }
    // A fully masked row gets weights of zero.
    row_max = weights.amax(-1, /*keepdim=*/true).clamp_min_(-FLT_MAX);
    row_sum = weights.sub_(row_max).exp_().sum(-1, /*keepdim=*/true);
    if (problem.keep_prob < 1) {
      kept = at::empty_like(weights).bernoulli_(problem.keep_prob, dropout).div_(problem.keep_prob);
    }
  }

  static Tensor shared(const AttentionProblem& problem, const Tensor& tensor, const Group& group) {
    const Tensor own = widened(part(problem.by_head(tensor, problem.key_heads), group, group.keys));
    const int64_t sharers = problem.heads / problem.key_heads;
    return sharers == 1 ? own : own.unsqueeze(2).expand({-1, -1, sharers, -1, -1}).flatten(1, 2);
  }

  [[nodiscard]] Tensor after_dropout(const Tensor& tensor) const {
    return kept.defined() ? tensor.mul(kept) : tensor;
  }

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
  return problem.keep_prob < 1
             ? at::detail::createCPUGenerator(static_cast<uint64_t>(seed) + offset)
             : at::Generator();
}

int64_t draw_seed() {
  const at::Generator& generator =
      runtime::next_host_generator(runtime::default_generator(host::Scope::card()));

  return static_cast<int64_t>(generator.get<at::CPUGeneratorImpl>()->random64() >> 1);
}

c10::Stack attention(const Arguments& arguments) {
  const AttentionProblem problem(arguments);
  const bool drops = problem.keep_prob < 1;
  arguments.require_simulated(!drops || !problem.query.is_meta(), "tracing with keep_prob below 1");
  const int64_t seed =
      drops && arguments["seed"].toInt() == 0 ? draw_seed() : arguments["seed"].toInt();
  const at::Generator dropout = dropout_generator(problem, seed, arguments["offset"].toInt());

  const Tensor output = problem.new_output();
  const Tensor softmax_max = problem.new_statistic();
  const Tensor softmax_sum = problem.new_statistic();
  int64_t scores = 0;
  for (const Group& group : problem.groups) {
    const Step step(problem, group, dropout);
    const auto rows_of = [&](const Tensor& by_head) {
      return part(by_head, group, group.query_rows());
    };
    rows_of(problem.by_head(output, problem.heads))
        .copy_(step.after_dropout(step.weights).matmul(step.v).div_(step.row_sum.clamp_min(1)));
    rows_of(problem.statistic_by_head(softmax_max)).copy_(step.row_max);
    rows_of(problem.statistic_by_head(softmax_sum)).copy_(step.row_sum);
    scores += step.weights.numel();
  }
  return {output, softmax_max,         softmax_sum, output.new_empty({0}),
          seed,   arguments["offset"], scores};
}

std::vector<Tensor> attention_backward(const Arguments& arguments) {
  const AttentionProblem problem(arguments);
  const at::Generator dropout =
      dropout_generator(problem, arguments["seed"].toInt(), arguments["offset"].toInt());
  const Tensor grad_output = problem.by_head(widened(arguments.tensor("grad")), problem.heads);
  std::vector<Tensor> grads{at::zeros_like(problem.query), at::zeros_like(problem.key, at::kFloat),
                            at::zeros_like(problem.value, at::kFloat)};
  const Tensor grad_pse =
      problem.pse.defined() ? at::zeros_like(problem.pse, at::kFloat) : Tensor();
  for (const Group& group : problem.groups) {
    const Step step(problem, group, dropout);
    const auto add_to_shared = [&](const Tensor& grad, const Tensor& per_query_head) {
      part(problem.by_head(grad, problem.key_heads), group, group.keys)
          .add_(per_query_head.unflatten(1, {problem.key_heads, -1}).sum(2));
    };
    const Tensor probabilities = step.weights.div_(step.row_sum.clamp_min(1));
    const Tensor grad = part(grad_output, group, group.query_rows());
    add_to_shared(grads[2], step.after_dropout(probabilities).mT().matmul(grad));

    const Tensor grad_scores =
        step.after_dropout(grad.mul(problem.scale).matmul(step.v.mT())).mul_(probabilities);
    grad_scores.addcmul_(probabilities, grad_scores.sum(-1, /*keepdim=*/true), -1);
    part(problem.by_head(grads[0], problem.heads), group, group.query_rows())
        .copy_(grad_scores.matmul(step.k));
    add_to_shared(grads[1], grad_scores.mT().matmul(step.q));
    if (grad_pse.defined()) {
      const Tensor own = group.bias_of(grad_pse);
      own.add_(grad_scores.sum_to_size(own.sizes()));
    }
  }
  if (grad_pse.defined()) {
    grads.push_back(grad_pse);
  }
  for (Tensor& grad : grads) {
    grad = grad.to(problem.query.scalar_type());
  }
  return grads;
}

const bool kDefined = define<attention, attention_backward>(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,"
    " Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.,"
    " float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647,"
    " int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None,"
    " int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    " bool sync=False, str softmax_layout='', Tensor? sink=None, Tensor? dropout_mask=None,"
    " int seed=0, int offset=0) -> (Tensor out, Tensor softmax_max, Tensor softmax_sum,"
    " Tensor unused, int seed, int offset, int numels)");

}  // namespace
}  // namespace npu_sim::fused
