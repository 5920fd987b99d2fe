// Filters and draws for the sampling of tokens, and the masks of dropout.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <c10/util/accumulate.h>
#include <c10/util/hash.h>

#include "npu/arguments.h"
#include "npu/bits.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

Tensor logits_of(const op::Args& args) {
  of_rank(args, "logits", 2);
  args.require(args.floats("logits").size(1) > 0, "the vocabulary must not be empty");
  return args.wide("logits");
}

// A float for each row of the logits.
Tensor column(const op::Args& args, const char* name) {
  return op::widened(args.shaped(name, {args.tensor("logits").size(0)})).unsqueeze(1);
}

op::Results top_k_top_p(const op::Args& args) {
  const Tensor logits = logits_of(args);
  args.require(args.tensor("p").defined() || args.tensor("k").defined(),
               "The inputs, p and k, should not be None at the same time.");
  const int64_t words = logits.size(1);
  const auto [rising, order] = logits.sort(/*stable=*/true, 1, /*descending=*/false);
  if (args.tensor("k").defined()) {
    const Tensor k =
        within(args, "k", integers(args, "k", {logits.size(0)}).clamp_max(words), 1, words + 1);
    rising.masked_fill_(rising.lt(rising.gather(1, k.neg().add_(words).unsqueeze(1))), -INFINITY);
  }
  if (args.tensor("p").defined()) {
    const Tensor in_tail = rising.softmax(1).cumsum(1).le(column(args, "p").neg().add_(1));
    in_tail.select(1, -1).zero_();
    rising.masked_fill_(in_tail, -INFINITY);
  }
  return {args.like("logits", rising.scatter(1, order, rising))};
}

// The words of each row, from the likeliest down.
struct Candidates {
  Tensor words;
  Tensor probabilities;
  Tensor dropped;
  Tensor is_sorted;  // By row. The chip sorts only for top-k or top-p.
};

Candidates filtered(const op::Args& args, const Tensor& logits, bool are_logits) {
  constexpr int64_t kMostK = 1024;
  constexpr int64_t kAlignment = 8;
  const int64_t wanted =
      args["ks_max"].isNone() ? kMostK : integer_in(args, "ks_max", 1, INT32_MAX);
  const int64_t most_k =
      std::min({(wanted + kAlignment - 1) / kAlignment * kAlignment, kMostK, logits.size(1)});
  const auto [falling, words] = logits.sort(/*stable=*/true, 1, /*descending=*/true);
  const Tensor k = integers(args, "top_k", {logits.size(0)}).unsqueeze(1);
  const Tensor uses_k = k.ge(1).logical_and_(k.le(most_k));
  const Tensor dropped = at::arange(logits.size(1), k.options()).ge(k).logical_and_(uses_k);
  const Tensor probabilities =
      are_logits ? falling.masked_fill(dropped, -INFINITY).softmax(1) : falling;
  const Tensor p = column(args, "top_p");
  dropped.logical_or_(probabilities.cumsum(1).sub_(probabilities).ge(p).logical_and_(p.lt(1)));
  if (args.tensor("min_ps").defined()) {
    const Tensor least = column(args, "min_ps");
    dropped
        .logical_or_(
            probabilities.lt(probabilities.narrow(1, 0, 1).mul(least)).logical_and_(least.gt(0)))
        .logical_or_(least.ge(1));
  }
  dropped.select(1, 0).zero_();
  return {.words = words,
          .probabilities = probabilities.masked_fill(dropped, 0),
          .dropped = dropped,
          .is_sorted = uses_k.logical_or(p.lt(1))};
}

// The kept words use the first columns of q, in the order in which the chip holds them.
Tensor noise_for(const op::Args& args, const Candidates& all) {
  constexpr double kDefaultEpsilon = 1e-8;
  const Tensor kept = all.dropped.logical_not();
  const Tensor by_rank = kept.cumsum(1);
  const Tensor by_word = kept.scatter(1, all.words, kept).cumsum(1).gather(1, all.words);
  return op::widened(args.shaped("q", kept.sizes()))
      .gather(1, by_rank.where(all.is_sorted, by_word).sub_(1).clamp_min_(0))
      .abs_()
      .add_(args["eps"].toOptional<double>().value_or(kDefaultEpsilon));
}

op::Results sample(const op::Args& args) {
  const Tensor logits = logits_of(args);
  const bool are_logits = args["input_is_logits"].toOptional<bool>().value_or(true);
  const Candidates all = filtered(args, logits, are_logits);
  args.ignore({"top_k_guess", "q", "eps", "generator"});
  Tensor rank = all.words.new_zeros({logits.size(0), 1});
  if (args["post_sample"].toOptional<std::string>() == "multiNomial") {
    rank = all.probabilities.multinomial(1, /*replacement=*/true, args["generator"].toGenerator());
  } else if (args.tensor("q").defined()) {
    rank = all.probabilities.div(noise_for(args, all))
               .masked_fill_(all.dropped, -INFINITY)
               .argmax(1, /*keepdim=*/true);
  }
  return {all.words.gather(1, rank).squeeze(1),
          args["is_need_logits"].toOptional<bool>().value_or(false)
              ? logits.masked_fill(all.dropped.scatter(1, all.words, all.dropped),
                                   are_logits ? -INFINITY : 0)
              : logits.new_zeros(logits.sizes())};
}

op::Results sample_shapes(const op::Args& args) {
  const Tensor& logits = of_rank(args, "logits", 2);
  return {logits.new_empty_symint({logits.sym_size(0)}, at::kLong),
          logits.new_empty_symint(logits.sym_sizes(), at::kFloat)};
}

op::Results exponential(const op::Args& args) {
  const double rate = args.real("lambd");
  args.require(rate > 0, "expects lambd > 0.0, but found lambd=", rate);
  const Tensor& input = args.floats("input");
  return {input.exponential_(rate, args["generator"].toGenerator())};
}

// A bit for each element, padded to a multiple of 128.
op::Results dropout_mask_shapes(const op::Args& args) {
  constexpr int64_t kAlignment = 128;
  c10::SymInt elements = 1;
  for (const c10::SymInt& size : args["size"].toSymIntVector()) {
    args.require(size >= 0, "size must not be negative, but holds ", size);
    elements *= size;
  }
  return {args.tensor("input").new_empty_symint(
      {bytes_for((elements + kAlignment - 1) / kAlignment * kAlignment)}, at::kByte)};
}

// It depends on the seed and the offset alone, so that a recomputation draws it again.
op::Results dropout_mask(const op::Args& args) {
  const double p = args.real("p");
  args.require(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  args.ignore({"parallel", "sync"});
  const Tensor bytes = dropout_mask_shapes(args)[0].toTensor();
  const at::Generator generator = at::detail::createCPUGenerator(c10::twang_mix64(
      c10::twang_mix64(args.integer("seed")) + static_cast<uint64_t>(args.integer("offset"))));
  return {packed_bits(bytes.new_empty({bytes.numel() * kBits}).bernoulli_(1 - p, generator),
                      /*padding=*/false)};
}

const op::Kernels kSamplingKernels{
    {"npu::npu_top_k_top_p", top_k_top_p, like_first},
    {"npu::npu_top_k_top_p_sample", sample, sample_shapes},
    {"npu::npu_sim_exponential_", exponential, first_itself},
    {"npu::_npu_dropout_gen_mask", dropout_mask, dropout_mask_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
