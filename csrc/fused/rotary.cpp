// npu_rotary_mul: x * r1 + rot(x) * r2.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "fused/definition.h"
#include "runtime/rules.h"

namespace npu_sim::fused {
namespace {

bool interleaves(const Arguments& arguments) {
  const std::string& mode = arguments["rotary_mode"].toStringRef();
  arguments.require(mode == "half" || mode == "interleave",
                    "rotary_mode must be 'half' or 'interleave', but got '", mode, "'");
  return mode == "interleave";
}

// Each pair (a, b) becomes (-b, a). Its transpose is its negative.
Tensor rotated(const Arguments& arguments, const Tensor& x) {
  if (interleaves(arguments)) {
    const auto pair = x.unflatten(-1, {-1, 2}).unbind(-1);
    return at::stack({pair[1].neg(), pair[0]}, -1).flatten(-2);
  }
  const auto pair = x.chunk(2, -1);
  return at::cat({pair[1].neg(), pair[0]}, -1);
}

void check_limits(const Arguments& arguments, const Tensor& x) {
  arguments.limit(x.dim() == 3 || x.dim() == 4, "the input must have 3 or 4 dimensions.");
  if (!runtime::rules().chip.family->limits_rotary_sizes) {
    return;
  }
  arguments.limit(x.size(-1) < 896, "the last dimension must be below 896.");
  // The layout is not given, but batch and heads are the dims along which r1 is shared.
  const Tensor r1 = arguments.tensor("r1");
  int64_t shared = 1;
  for (int64_t dim = -2; x.dim() == 4 && r1.dim() == 4 && dim >= -4; --dim) {
    if (r1.size(dim) == 1) {
      shared = interleaves(arguments) ? shared * x.size(dim) : std::max(shared, x.size(dim));
    }
  }
  arguments.limit(shared < 1000,
                  "batch and heads (interleaved: their product) must be below 1000.");
}

c10::Stack rotary_mul(const Arguments& arguments) {
  const Tensor input = arguments.floats("input");
  for (const char* name : {"r1", "r2"}) {
    const Tensor factor = arguments.floats(name);
    arguments.require(factor.dtype() == input.dtype(), name, " must have the input's dtype ",
                      input.dtype(), ", but got ", factor.dtype());
    arguments.require(factor.dim() > 0 && at::is_expandable_to(factor.sizes(), input.sizes()) &&
                          factor.size(-1) == input.size(-1),
                      name, "'s shape ", factor.sizes(), " must broadcast to the input's ",
                      input.sizes(), " and share its last dimension");
  }
  arguments.require(input.size(-1) % 2 == 0, "the last dimension must be even, but is ",
                    input.size(-1));
  check_limits(arguments, input);
  const Tensor x = widened(input);
  const Tensor matrix = widened(arguments.tensor("rotate"));
  arguments.require(!matrix.defined() || (matrix.dim() == 2 && matrix.size(1) == x.size(-1)),
                    "rotate must be a square matrix over the last dimension");
  const Tensor turned = matrix.defined() ? x.matmul(matrix) : rotated(arguments, x);
  return {turned.mul_(widened(arguments.tensor("r2")))
              .addcmul_(x, widened(arguments.tensor("r1")))
              .to(input.scalar_type())};
}

std::vector<Tensor> rotary_mul_backward(const Arguments& arguments) {
  arguments.require(!arguments.tensor("rotate").defined(), "there is no gradient with `rotate`");
  const at::ScalarType dtype = arguments.tensor("input").scalar_type();
  const Tensor x = widened(arguments.tensor("input"));
  const Tensor r1 = widened(arguments.tensor("r1"));
  const Tensor r2 = widened(arguments.tensor("r2"));
  const Tensor grad = widened(arguments.tensor("grad"));
  return {grad.mul(r1).sub_(rotated(arguments, grad.mul(r2))).to(dtype),
          grad.mul(x).sum_to_size(r1.sizes()).to(dtype),
          rotated(arguments, x).mul_(grad).sum_to_size(r2.sizes()).to(dtype)};
}

const bool kDefined = define<rotary_mul, rotary_mul_backward>(
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? "
    "rotate=None)"
    " -> Tensor");

}  // namespace
}  // namespace npu_sim::fused
