// The gated delta rule: linear attention, whose memory is one matrix for each head.
#include "npu/attention/sequences.h"

namespace npu_sim::npu::attention {
namespace {

class DeltaRule {
 public:
  // `states` names the argument of [count, value heads, value size, key size].
  DeltaRule(const op::Args& args, const char* states) {
    const auto key_shape = of_rank(args, "query", 3).sizes();
    const auto shape = of_rank(args, "value", 3).sizes();
    args.require(shape[0] == key_shape[0] && key_shape[1] > 0 && shape[1] % key_shape[1] == 0,
                 "value must have the tokens of query and a multiple of its heads, but they are ",
                 shape, " and ", key_shape);
    args.require(!args["scale"].isNone(), "scale must be given");
    std::ignore =
        args.shaped(states, {of_rank(args, states, 4).size(0), shape[1], shape[2], key_shape[2]});
    const auto for_each_value_head = [&](const char* name) {
      return op::widened(args.shaped(name, key_shape))
          .repeat_interleave(shape[1] / key_shape[1], 1)
          .unsqueeze(-1);
    };
    query_ = for_each_value_head("query").mul_(args.real("scale"));
    key_ = for_each_value_head("key");
    value_ = op::widened(args.floats("value")).unsqueeze(-1);
    beta_ = op::widened(args.shaped("beta", shape.slice(0, 2))).view({shape[0], shape[1], 1, 1});
    Tensor gate = value_.new_zeros({shape[0], shape[1], 1});
    if (const Tensor by_head = wide_if_given(args, "g", shape.slice(0, 2)); by_head.defined()) {
      gate = by_head.unsqueeze(-1);
    }
    if (tensor_among(args, {"gk"}).defined()) {
      gate = gate.add(args.shaped("gk", {shape[0], shape[1], key_shape[2]}));
    }
    decay_ = gate.exp().unsqueeze(2);
    output = value_.new_zeros(shape);
    sequences = Sequences::from_counts(args, "actual_seq_lengths",
                                       listed(args, "actual_seq_lengths"), shape[0])
                    .spans;
  }

  // Updates an fp32 state with one token, and writes the token's output.
  void step(const Tensor& state, int64_t token) const {
    const Tensor key = key_[token];
    const Tensor error = value_[token].sub(state.mul_(decay_[token]).bmm(key));
    state.addcmul_(error.mul_(beta_[token]), key.mT());
    output[token].copy_(state.bmm(query_[token]).squeeze(-1));
  }

  std::vector<Span> sequences;
  Tensor output;

 private:
  Tensor query_;
  Tensor key_;
  Tensor value_;
  Tensor beta_;
  Tensor decay_;
};

Tensor wide_copy(const Tensor& state) {
  return state.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
}

// Each token's state is saved, and a sequence resumes from that of its last accepted token.
Tensor recur(const op::Args& args, const Tensor& states) {
  const DeltaRule rule(args, "state");
  within(args, "ssm_state_indices", integers(args, "ssm_state_indices"), 0, states.size(0));
  const std::vector<int64_t> places = listed(args, "ssm_state_indices");
  args.require(std::ssize(places) >= rule.output.size(0),
               "ssm_state_indices must have an item for each of ", rule.output.size(0),
               " tokens, but has ", places.size());
  std::vector<int64_t> accepted = listed(args, "num_accepted_tokens");
  if (accepted.empty()) {
    accepted.resize(rule.sequences.size(), 1);
  }
  args.require(accepted.size() == rule.sequences.size(),
               "num_accepted_tokens must have an item for each of ", rule.sequences.size(),
               " sequences, but has ", accepted.size());
  for (size_t i = 0; i < accepted.size(); ++i) {
    const auto [start, length] = rule.sequences[i];
    if (length == 0) {
      continue;
    }
    args.require(accepted[i] >= 1 && accepted[i] <= length, "num_accepted_tokens holds ",
                 accepted[i], ", which is out of range for a sequence of ", length);
    const Tensor state = wide_copy(states[places[start + accepted[i] - 1]]);
    for (int64_t token = start; token < start + length; ++token) {
      rule.step(state, token);
      states[places[token]].copy_(state);
    }
  }
  return args.like("value", rule.output);
}

op::Results recurrent(const op::Args& args) { return {recur(args, args.tensor("state"))}; }

op::Results recurrent_on_copy(const op::Args& args) {
  const Tensor states = args.tensor("state").clone();
  return {recur(args, states), states};
}

op::Results chunked(const op::Args& args) {
  const DeltaRule rule(args, "initial_state");
  const Tensor states = wide_copy(args.tensor("initial_state"));
  args.require(states.size(0) == std::ssize(rule.sequences),
               "initial_state must have a state for each of ", rule.sequences.size(),
               " sequences, but has ", states.size(0));
  for (int64_t i = 0; i < states.size(0); ++i) {
    const auto [start, length] = rule.sequences[i];
    for (int64_t token = start; token < start + length; ++token) {
      rule.step(states[i], token);
    }
  }
  return {args.like("value", rule.output), args.like("initial_state", states)};
}

op::Results delta_shapes(const op::Args& args) {
  op::Results results{args.empty_like("value")};
  if (args.op.returned.size() > 1) {
    const std::string_view name = name_among(args, {"state", "initial_state"});
    results.emplace_back(args.floats(name).new_empty_symint(args.tensor(name).sym_sizes()));
  }
  return results;
}

const op::Kernels kDeltaRuleKernels{
    {"npu::npu_recurrent_gated_delta_rule", recurrent, delta_shapes},
    {"npu::npu_recurrent_gated_delta_rule_functional", recurrent_on_copy, delta_shapes},
    {"npu::npu_chunk_gated_delta_rule", chunked, delta_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::attention
