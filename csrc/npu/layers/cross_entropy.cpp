// Cross entropy: over a whole vocabulary, and with its linear layer over one that is split among
// ranks. There, the caller reduces the statistics between the ops.
#include "npu/arguments.h"
#include "npu/bits.h"
#include "op/registry.h"
#include "rules/precision.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

// What the loss of each token counts for.
struct Targets {
  Targets(const op::Args& args, const Tensor& logits)
      : reduction(args["reduction"].toStringRef()), smoothing(args.real("label_smoothing")) {
    args.require(reduction == "mean" || reduction == "sum" || reduction == "none",
                 "reduction must be mean, sum or none, but is ", reduction);
    args.require(smoothing >= 0 && smoothing <= 1, "label_smoothing must be from 0 to 1, but is ",
                 smoothing);
    const int64_t classes = logits.size(1);
    const Tensor target = integers(args, "target", {logits.size(0)}).unsqueeze(1);
    ignored = target.eq(args.integer("ignore_index"));
    columns = within(args, "target", target.masked_fill(ignored, 0), 0, classes);
    const Tensor given = wide_if_given(args, "weight", {classes});
    class_weights = given.defined() ? given.detach() : logits.new_ones({classes});
    weights = class_weights.take(columns).masked_fill_(ignored, 0);
  }

  std::string reduction;
  double smoothing;
  Tensor ignored;
  Tensor columns;
  Tensor class_weights;
  Tensor weights;
};

Tensor float_matrix(const op::Args& args, const char* name) {
  of_rank(args, name, 2);
  return op::widened(args.floats(name));
}

op::Results whole_loss(const op::Args& args) {
  const Tensor log_probs = float_matrix(args, "input").log_softmax(1);
  const Targets targets(args, log_probs);
  Tensor losses =
      log_probs.gather(1, targets.columns).mul(targets.weights.mul(targets.smoothing - 1));
  if (targets.smoothing > 0) {
    losses = losses.sub(log_probs.mul(targets.class_weights).mean(1, /*keepdim=*/true),
                        targets.smoothing);
  }
  losses = losses.masked_fill(targets.ignored, 0);
  Tensor reduced = targets.reduction == "none" ? losses.squeeze(1) : losses.sum(0);
  if (targets.reduction == "mean") {
    reduced = reduced.div(targets.weights.sum());
  }
  const Tensor& input = args.tensor("input");
  return {args.like("input", reduced), args.like("input", log_probs.detach()), input.new_empty({0}),
          input.new_empty({0})};
}

op::Results whole_loss_shapes(const op::Args& args) {
  const Tensor& input = of_rank(args, "input", 2);
  const bool each = args["reduction"].toStringRef() == "none";
  return {input.new_empty_symint({each ? input.sym_size(0) : 1}), args.empty_like("input"),
          input.new_empty({0}), input.new_empty({0})};
}

op::Results whole_loss_backward(const op::Args& args) {
  const Tensor log_probs = float_matrix(args, "log_prob");
  const Targets targets(args, log_probs);
  const int64_t losses = targets.reduction == "none" ? log_probs.size(0) : 1;
  args.require(args.floats("grad_loss").numel() == losses, "grad_loss must have ", losses,
               " elements, but has the shape ", args.tensor("grad_loss").sizes());
  args.ignore({"grad_zloss", "lse_for_zloss"});
  const Tensor grad = args.wide("grad_loss").reshape({losses, 1});
  const Tensor labels =
      targets.class_weights.mul(targets.smoothing / static_cast<double>(log_probs.size(1)))
          .expand_as(log_probs)
          .scatter_add(1, targets.columns, targets.weights.mul(1 - targets.smoothing));
  const Tensor slopes = log_probs.exp().mul_(labels.sum(1, /*keepdim=*/true)).sub_(labels);
  slopes.mul_(targets.reduction == "mean" ? grad.div(targets.weights.sum()) : grad);
  return {args.like("grad_loss", slopes.masked_fill_(targets.ignored, 0))};
}

op::Results whole_loss_backward_shapes(const op::Args& args) {
  return {args.tensor("grad_loss").new_empty_symint(args.tensor("log_prob").sym_sizes())};
}

// Returns the number of tokens.
int64_t check_layer(const op::Args& args, const char* target_name) {
  const Tensor& input = args.floats("input");
  const Tensor& weight = args.tensor("weight");
  const Tensor& target = args.tensor(target_name);
  args.require(input.dim() == 2 && weight.dim() == 2 && weight.size(0) > 0 &&
                   weight.size(1) == input.size(1) && weight.dtype() == input.dtype(),
               "expected input [T, H] and weight [V, H] of one dtype, but got ", input.sizes(),
               " and ", weight.sizes());
  args.require(target.dim() == 1 && target.size(0) == input.size(0) &&
                   (target.scalar_type() == at::kInt || target.scalar_type() == at::kLong),
               target_name, " must be int32 or int64 with an element for each token");
  return input.size(0);
}

Tensor as_columns(const op::Args& args, const Tensor& target) {
  const int64_t words = args.tensor("weight").size(0);
  args.require(target.ge(0).logical_and_(target.lt(words)).all().item<bool>(),
               "a target is out of range for the ", words, " rows of weight");
  return target.to(at::kLong).unsqueeze(1);
}

Tensor linear_logits(const op::Args& args) {
  return rules::product(args.tensor("input"), args.tensor("weight").t());
}

Tensor softmax_of(const op::Args& args, const Tensor& logits) {
  const auto column = [&](const char* name) {
    return op::widened(args.shaped(name, {logits.size(0)})).unsqueeze(1);
  };
  return logits.sub(column("logits_max")).exp_().div_(column("sum_exp_logits"));
}

op::Results max_and_sum(const op::Args& args) {
  check_layer(args, "target");
  const int64_t start = args.integer("vocab_start_index");
  const int64_t end = args.integer("vocab_end_index");
  args.require(start >= 0 && start <= end, "expected 0 <= vocab_start_index <= vocab_end_index");
  // The vendor's kernel leaves the end out, although its manual counts it in.
  const Tensor& target = args.tensor("target");
  const Tensor elsewhere = target.lt(start).logical_or_(target.ge(end));
  const Tensor own_target = target.sub(start).masked_fill_(elsewhere, 0);
  const Tensor logits = linear_logits(args);
  const Tensor largest = logits.amax(1);
  const Tensor shifted = logits.sub(largest.unsqueeze(1));
  return {largest,
          shifted.exp().sum(1),
          shifted.gather(1, as_columns(args, own_target)).squeeze(1).masked_fill_(elsewhere, 0),
          packed_bits(elsewhere, /*padding=*/true),
          own_target,
          args.flag("return_logits") ? args.like("input", logits) : Tensor()};
}

op::Results max_and_sum_shapes(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  const c10::SymInt tokens = input.sym_size(0);
  const auto statistic = [&] { return input.new_empty_symint({tokens}, at::kFloat); };
  return {statistic(),
          statistic(),
          statistic(),
          input.new_empty_symint({bytes_for(tokens)}, at::kByte),
          args.empty_like("target"),
          args.flag("return_logits")
              ? input.new_empty_symint({tokens, args.tensor("weight").sym_size(0)})
              : Tensor()};
}

op::Results loss(const op::Args& args) {
  const int64_t tokens = args.tensor("logits_max").numel();
  const auto statistic = [&](const char* name) { return op::widened(args.shaped(name, {tokens})); };
  statistic("logits_max");
  const Tensor logits = args.wide("vocab_parallel_logits");
  args.require(!logits.defined() || (logits.dim() == 2 && logits.is_floating_point()),
               "vocab_parallel_logits must be a matrix of floats");
  return {statistic("sum_exp_logits").log().sub_(statistic("predicted_logits")),
          logits.defined() ? softmax_of(args, logits).to(at::kFloat) : Tensor()};
}

op::Results loss_shapes(const op::Args& args) {
  const auto in_fp32 = [&](const char* name) {
    const Tensor& like = args.tensor(name);
    return like.defined() ? like.new_empty_symint(like.sym_sizes(), at::kFloat) : like;
  };
  return {in_fp32("logits_max"), in_fp32("vocab_parallel_logits")};
}

op::Results loss_backward(const op::Args& args) {
  const int64_t tokens = check_layer(args, "masked_target");
  const Tensor& weight = args.tensor("weight");
  const Tensor& mask = args.tensor("target_mask");
  args.require_simulated(mask.scalar_type() != at::kBool, "a bool target_mask");
  args.require(mask.dim() == 1 && mask.scalar_type() == at::kByte && mask.numel() * kBits >= tokens,
               "target_mask must be uint8 with a bit for each token");
  args.ignore({"logits_max", "sum_exp_logits"});
  const Tensor softmax = args.tensor("softmax").defined()
                             ? op::widened(args.shaped("softmax", {tokens, weight.size(0)}))
                             : softmax_of(args, linear_logits(args));
  const Tensor at_target = unpacked_bits(mask).narrow(0, 0, tokens).to(at::kFloat).sub_(1);
  const Tensor grad =
      softmax.scatter_add(1, as_columns(args, args.tensor("masked_target")), at_target.unsqueeze(1))
          .mul_(args.shaped("grad", {tokens}).unsqueeze(1));
  return {args.like("input", rules::product(grad, weight)),
          args.like("input", rules::product(grad.t(), args.tensor("input")))};
}

const op::Kernels kCrossEntropyKernels{
    {"npu::npu_cross_entropy_loss", whole_loss, whole_loss_shapes},
    {"npu::npu_cross_entropy_loss_backward", whole_loss_backward, whole_loss_backward_shapes},
    {"npu::npu_fused_linear_online_max_sum", max_and_sum, max_and_sum_shapes},
    {"npu::npu_fused_cross_entropy_loss_with_max_sum", loss, loss_shapes},
    {"npu::npu_fused_linear_cross_entropy_loss_with_max_sum_backward", loss_backward,
     [](const op::Args& args) {
       return op::Results{args.empty_like("input"), args.empty_like("weight")};
     }},
};

}  // namespace
}  // namespace npu_sim::npu
