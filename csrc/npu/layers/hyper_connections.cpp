// Manifold-constrained hyper-connections: x holds several residual streams, as [..., N, D]. The
// first op mixes them into a layer's input, and the second mixes its output back in.
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "npu/arguments.h"
#include "npu/derived_gradient.h"
#include "op/registry.h"
#include "rules/precision.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

struct Streams {
  explicit Streams(const op::Args& args) : x(args.floats("x")) {
    args.require(x.dim() == 3 || x.dim() == 4, "x dim must be 3 or 4, but got ", x.dim());
    count = x.sym_size(-2);
    width = x.sym_size(-1);
  }

  // The axes of the tokens, and then these.
  [[nodiscard]] std::vector<c10::SymInt> shape(c10::SymIntArrayRef rest) const {
    auto sizes = x.sym_sizes().slice(0, x.dim() - 2).vec();
    sizes.insert(sizes.end(), rest.begin(), rest.end());
    return sizes;
  }

  [[nodiscard]] Tensor empty(c10::SymIntArrayRef rest, at::ScalarType dtype = at::kFloat) const {
    return x.new_empty_symint(shape(rest), dtype);
  }

  // An argument of that shape, in fp32.
  [[nodiscard]] Tensor read(const op::Args& args, const char* name,
                            c10::SymIntArrayRef rest) const {
    const auto sizes = shape(rest);
    args.require(args.floats(name).sym_sizes() == c10::SymIntArrayRef(sizes), name,
                 " shape must be ", c10::SymIntArrayRef(sizes), ", but got ",
                 args.tensor(name).sym_sizes());
    return args.wide(name);
  }

  Tensor x;
  c10::SymInt count;
  c10::SymInt width;
};

// Each token's coefficients: those into the layer, out of it, and perhaps from stream to stream.
struct Mixing {
  Mixing(const op::Args& args, const Streams& streams) {
    const int64_t count = streams.count.expect_int();
    const Tensor alpha = op::widened(args.floats("alpha")).flatten();
    args.require(alpha.numel() == 2 || alpha.numel() == 3,
                 "alpha must have 3 or 2 elements, but got ", alpha.numel());
    args.require_simulated(integer_in(args, "inner_precise", 0, 1) == 0, "inner_precise=1");
    sizes = {count, count, count * count};
    sizes.resize(alpha.numel());
    std::vector<Tensor> each(alpha.numel());
    for (int64_t part = 0; part < alpha.numel(); ++part) {
      each[part] = alpha[part].expand({sizes[part]});
    }
    gain = at::cat(each);
    features = op::widened(streams.x).flatten(-2);
    phi = op::widened(args.shaped("phi", {gain.numel(), features.size(-1)}));
    gamma = wide_if_given(args, "gamma", {count, streams.width.expect_int()});
    gamma = gamma.defined() ? gamma.flatten() : phi.new_ones({phi.size(1)});
  }

  std::vector<int64_t> sizes;
  Tensor gain;  // The element of alpha for each coefficient.
  Tensor features;
  Tensor phi;
  Tensor gamma;
};

op::Results mix_in(const op::Args& args) {
  const Streams streams(args);
  const Mixing mixing(args, streams);
  const Tensor rstd =
      mixing.features.square().mean(-1, /*keepdim=*/true).add(args.real("norm_eps")).rsqrt();
  const Tensor raw = rules::product(mixing.features.mul(mixing.gamma), mixing.phi.t());
  const auto parts = raw.mul(rstd)
                         .mul(mixing.gain)
                         .add(args.shaped("bias", mixing.gain.sizes()))
                         .split_with_sizes(mixing.sizes, -1);
  const Tensor into_layer = parts[0].sigmoid().add(args.real("hc_eps"));
  const bool saves = integer_in(args, "out_flag", 0, 1) == 1;
  const auto saved = [&](const Tensor& value) { return saves ? value.detach() : Tensor(); };
  return {args.like("x", into_layer.unsqueeze(-1).mul(streams.x).sum(-2)),
          parts[1].sigmoid().mul(2),
          parts.size() == 3 ? parts[2].unflatten(-1, {mixing.sizes[0], mixing.sizes[0]})
                            : raw.new_zeros({1}),
          saved(rstd.squeeze(-1)),
          saved(raw),
          saved(into_layer)};
}

op::Results mix_in_shapes(const op::Args& args) {
  const Streams streams(args);
  const auto saved = [&](c10::SymIntArrayRef rest) {
    return args.integer("out_flag") == 1 ? streams.empty(rest) : Tensor();
  };
  return {streams.empty({streams.width}, streams.x.scalar_type()),
          streams.empty({streams.count}),
          args.tensor("alpha").sym_numel() == 3 ? streams.empty({streams.count, streams.count})
                                                : streams.x.new_empty({1}, at::kFloat),
          saved({}),
          saved({args.tensor("phi").sym_size(0)}),
          saved({streams.count})};
}

op::Results mix_in_backward(const op::Args& args) {
  const Streams streams(args);
  const Mixing mixing(args, streams);
  args.require(mixing.sizes.size() == 3, "alpha must have 3 elements");
  const auto by_stream = [&](const char* name) {
    return streams.read(args, name, {streams.count});
  };
  const Tensor input_grad = streams.read(args, "grad_h_in", {streams.width}).unsqueeze(-2);
  const Tensor gate = by_stream("h_pre").sub(args.real("hc_eps"));
  const Tensor post = by_stream("h_post");
  // From here on, a row is a token.
  const Tensor logit_grad =
      at::cat({input_grad.mul(streams.x).sum(-1).mul_(gate).mul_(gate.neg().add_(1)),
               by_stream("grad_h_post").mul(post).mul_(post.div(-2).add_(1)),
               streams.read(args, "grad_h_res", {streams.count, streams.count}).flatten(-2)},
              -1)
          .flatten(0, -2);
  const Tensor features = mixing.features.flatten(0, -2);
  const Tensor rstd = streams.read(args, "inv_rms", {}).flatten().unsqueeze(1);
  const Tensor normed = streams.read(args, "h_mix", {mixing.gain.numel()}).flatten(0, -2).mul(rstd);
  const Tensor raw_grad = logit_grad.mul(mixing.gain).mul_(rstd);
  const Tensor scaled_grad = rules::product(raw_grad, mixing.phi);
  const Tensor through_rstd =
      raw_grad.mul(normed).sum(1, /*keepdim=*/true).mul_(rstd).div_(-features.size(1));
  const Tensor x_grad = scaled_grad.mul(mixing.gamma)
                            .addcmul_(features, through_rstd)
                            .view(streams.x.sizes())
                            .addcmul_(by_stream("h_pre").unsqueeze(-1), input_grad);
  if (args.tensor("grad_x_post").defined()) {
    x_grad.add_(args.shaped("grad_x_post", x_grad.sizes()));
  }
  const auto gains = logit_grad.mul(normed).split_with_sizes(mixing.sizes, 1);
  const Tensor gamma_grad = scaled_grad.mul_(features).sum(0).view({mixing.sizes[0], -1});
  return {args.like("x", x_grad), rules::product(raw_grad.t(), features.mul(mixing.gamma)),
          at::stack({gains[0].sum(), gains[1].sum(), gains[2].sum()}), logit_grad.sum(0),
          args.tensor("gamma").defined() ? gamma_grad : gamma_grad.zero_()};
}

op::Results mix_in_backward_shapes(const op::Args& args) {
  const Streams streams(args);
  const c10::SymInt coefficients = streams.count * (streams.count + 2);
  const auto empty = [&](c10::SymIntArrayRef shape) {
    return streams.x.new_empty_symint(shape, at::kFloat);
  };
  return {args.empty_like("x"), empty({coefficients, streams.count * streams.width}), empty({3}),
          empty({coefficients}), empty({streams.count, streams.width})};
}

// The operands of the second op, in fp32. Without `carry`, each stream keeps to itself.
struct LayerOutput {
  LayerOutput(const op::Args& args, const Streams& streams)
      : value(streams.read(args, "h_out", {streams.width}).unsqueeze(-2)),
        share(streams.read(args, "h_post", {streams.count}).unsqueeze(-1)),
        carry(args.tensor("h_res").defined()
                  ? streams.read(args, "h_res", {streams.count, streams.count})
                  : Tensor()) {
    require_dtype_of(args, "x", {"h_out"});
    for (const char* name : {"h_post", "h_res"}) {
      const Tensor& given = args.tensor(name);
      args.require(!given.defined() || given.scalar_type() == at::kFloat, name,
                   " dtype must be FLOAT32, but got ", given.dtype());
    }
  }

  Tensor value;
  Tensor share;
  Tensor carry;
};

op::Results mix_out(const op::Args& args) {
  const Streams streams(args);
  const auto [value, share, carry] = LayerOutput(args, streams);
  const Tensor x = op::widened(streams.x);
  return {
      args.like("x", (carry.defined() ? rules::product(carry.mT(), x) : x).addcmul(share, value))};
}

op::Results mix_out_backward(const op::Args& args) {
  const Streams streams(args);
  args.require(streams.x.scalar_type() != at::kFloat,
               "x dtype must be FLOAT16 or BFLOAT16, but got ", streams.x.dtype());
  args.require(args.floats("grad_y").sizes() == streams.x.sizes(),
               "grad_y shape must be the same as x shape.");
  const auto [value, share, carry] = LayerOutput(args, streams);
  const Tensor grad = args.wide("grad_y");
  return {args.like("x", carry.defined() ? rules::product(carry, grad) : grad.clone()),
          rules::product(streams.x, grad.mT()), args.like("h_out", grad.mul(share).sum(-2)),
          grad.mul(value).sum(-1)};
}

op::Results mix_out_backward_shapes(const op::Args& args) {
  const Streams streams(args);
  return {args.empty_like("x"), streams.empty({streams.count, streams.count}),
          args.empty_like("h_out"), args.empty_like("h_post")};
}

op::Results sinkhorn_shapes(const op::Args& args) {
  return {args.empty_like("x"), Tensor(), Tensor()};
}

// Brings the coefficients between streams near a doubly stochastic matrix.
op::Results sinkhorn(const op::Args& args) {
  const Streams streams(args);
  args.require(streams.count == streams.width, "x must hold square matrices, but has the shape ",
               streams.x.sizes());
  const double epsilon = args.real("eps");
  const Tensor y = op::widened(streams.x).softmax(-1).add_(epsilon);
  const int64_t steps = 2 * integer_in(args, "num_iters", 1, INT32_MAX) - 1;
  for (int64_t step = 0; step < steps; ++step) {
    y.div_(y.sum(step % 2 == 0 ? -2 : -1, /*keepdim=*/true).add_(epsilon));
  }
  return {args.like("x", y), Tensor(), Tensor()};
}

const DifferentiableResults kInputAndCoefficients("npu::npu_mhc_pre", {0, 1, 2});

const op::Kernels kHyperConnectionsKernels{
    {"npu::npu_mhc_pre", mix_in, mix_in_shapes},
    {"npu::npu_mhc_pre_backward", mix_in_backward, mix_in_backward_shapes},
    {"npu::npu_mhc_post", mix_out, like_first},
    {"npu::npu_mhc_post_backward", mix_out_backward, mix_out_backward_shapes},
    {"npu::npu_mhc_sinkhorn", sinkhorn, sinkhorn_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
