// npu_rotary_mul: x * r1 + rot(x) * r2.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "op/registry.h"
#include "rules/precision.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

bool interleaves(const op::Args& args) {
  const std::string& mode = args["rotary_mode"].toStringRef();
  args.require(mode == "half" || mode == "interleave",
               "rotary_mode must be 'half' or 'interleave', but got '", mode, "'");
  return mode == "interleave";
}

// Each pair (a, b) becomes (-b, a). Its transpose is its negative.
Tensor rotated(const op::Args& args, const Tensor& x) {
  if (interleaves(args)) {
    const auto pair = x.unflatten(-1, {-1, 2}).unbind(-1);
    return at::stack({pair[1].neg(), pair[0]}, -1).flatten(-2);
  }
  const auto pair = x.chunk(2, -1);
  return at::cat({pair[1].neg(), pair[0]}, -1);
}

// The chip takes r1 of shape [1, 1, S, D] to mean the BNSD layout.
bool has_too_many_bnsd_batches(const op::Args& args) {
  constexpr int64_t kBlockBytes = 32;
  const Tensor& x = args.tensor("input");
  const Tensor& r1 = args.tensor("r1");
  return x.dim() == 4 && r1.dim() == 4 && !interleaves(args) && x.size(0) != r1.size(0) &&
         x.size(1) != r1.size(1) && r1.size(2) != 1 &&
         x.size(3) / 2 * x.element_size() % kBlockBytes == 0 &&
         x.size(0) * x.size(1) > 8 * x.size(2);
}

// The chip casts the factors to the input's dtype.
struct Operands {
  explicit Operands(const op::Args& args)
      : x(op::widened(args.floats("input"))), r1(factor(args, "r1")), r2(factor(args, "r2")) {
    args.require(x.size(-1) % 2 == 0, "the last dimension must be even, but is ", x.size(-1));
  }

  [[nodiscard]] Tensor factor(const op::Args& args, const char* name) const {
    const Tensor& given = args.floats(name);
    args.require(given.dim() > 0 && at::is_expandable_to(given.sizes(), x.sizes()) &&
                     given.size(-1) == x.size(-1),
                 name, "'s shape ", given.sizes(), " must broadcast to the input's ", x.sizes(),
                 " and share its last dimension");
    return op::widened(args.like("input", given));
  }

  Tensor x;
  Tensor r1;
  Tensor r2;
};

op::Results rotary_mul(const op::Args& args) {
  const auto [x, r1, r2] = Operands(args);
  rules::check(args, "bnsd_batch", !has_too_many_bnsd_batches(args),
               "in the BNSD layout, B * N must be at most 8 * S.");
  const Tensor& matrix = args.tensor("rotate");
  args.require(!matrix.defined() || matrix.sizes() == at::IntArrayRef{x.size(-1), x.size(-1)},
               "rotate must be a square matrix over the last dimension");
  args.ignore({"rotary_mode"});
  const Tensor turned = matrix.defined() ? rules::product(x, matrix) : rotated(args, x);
  return {args.like("input", turned.mul_(r2).addcmul_(x, r1))};
}

op::Results rotary_mul_backward(const op::Args& args) {
  const auto [x, r1, r2] = Operands(args);
  const Tensor grad = op::widened(args.shaped("grad", x.sizes()));
  return {args.like("input", grad.mul(r1).sub_(rotated(args, grad.mul(r2)))),
          args.like("r1", grad.mul(x).sum_to_size(r1.sizes())),
          args.like("r2", rotated(args, x).mul_(grad).sum_to_size(r2.sizes()))};
}

const op::Kernels kKernels{
    {"npu::npu_rotary_mul", rotary_mul,
     [](const op::Args& args) { return op::Results{args.empty_like("input")}; }},
    {"npu::npu_rotary_mul_backward", rotary_mul_backward,
     [](const op::Args& args) {
       return op::Results{args.empty_like("input"), args.empty_like("r1"), args.empty_like("r2")};
     }},
};

}  // namespace
}  // namespace npu_sim::npu
