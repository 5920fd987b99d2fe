// npu_rotary_mul: x * r1 + rot(x) * r2.
#include <ATen/ExpandUtils.h>
#include <ATen/ceil_div.h>

#include "npu/rotation.h"
#include "op/registry.h"
#include "rules/precision.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

Mode mode_of(const op::Args& args) {
  constexpr std::array kNames{"half", "interleave", "quarter", "interleave-half"};
  const std::string& name = args["rotary_mode"].toStringRef();
  const auto* found = std::ranges::find(kNames, name);
  args.require(found != kNames.end(), "rotary_mode must be one of ", c10::Join(", ", kNames),
               ", but got '", name, "'");
  const auto mode = static_cast<Mode>(found - kNames.begin());
  rules::check(args, "half_only", mode == Mode::kHalf, "aclop only support rotary_mode with half.");
  if (mode > Mode::kInterleave) {
    const std::string message =
        "The rotary_mode of npu_rotary_mul should be half or interleave, but got " + name + ".";
    rules::check(args, "two_modes", /*holds=*/false, message.c_str());
  }
  return mode;
}

// Reads the last dimension as a matrix of this shape, column by column.
Tensor reordered(Mode mode, const Tensor& x, at::IntArrayRef shape) {
  return mode == Mode::kInterleaveHalf ? x.unflatten(-1, shape).mT().flatten(-2) : x;
}

// The chip takes r1 of shape [1, 1, S, D] to mean the BNSD layout, and declines it where it is
// slow.
bool is_slow_bnsd(const Tensor& x, const Tensor& r1) {
  constexpr int64_t kBlockBytes = 32;
  if (x.size(0) == r1.size(0) || x.size(1) == r1.size(1) || r1.size(2) == 1) {
    return false;
  }
  const int64_t repeats = x.size(0) * x.size(1);
  if (x.size(3) / 2 * x.element_size() % kBlockBytes == 0) {
    return repeats > 8 * x.size(2);
  }
  const int64_t cores = std::max(runtime::rules().chip.vector_cores.value_or(1), 1);
  return x.size(3) < 80 && 2 * repeats > at::ceil_div(x.size(2), cores);
}

bool varies_along_one_axis(const Tensor& x, const Tensor& r1) {
  const int64_t rows = r1.size(0) * r1.size(1) * r1.size(2);
  return std::ranges::any_of(std::array{0, 1, 2}, [&](int64_t axis) {
    return r1.size(axis) == rows && x.size(axis) == rows;
  });
}

void check_layout(const op::Args& args, Mode mode) {
  const Tensor& x = args.tensor("input");
  const Tensor& r1 = args.tensor("r1");
  if (x.dim() != 4 || r1.dim() != 4 || x.numel() == 0 || args.tensor("rotate").defined()) {
    return;
  }
  rules::check(args, "layouts", r1.sizes() == args.tensor("r2").sizes(),
               "cos shape and sin shape should be equal.");
  rules::check(args, "layouts", mode != Mode::kHalf || !is_slow_bnsd(x, r1),
               "when input is BNSD layout and B * N is large or D is not aligned, please do not "
               "use RotaryPositionEmbedding fusion operator.");
  rules::check(args, "layouts", mode != Mode::kInterleave || varies_along_one_axis(x, r1),
               "The shape of the input x, cos and sin is not supported. To interleave, r1 and r2 "
               "must be [S, 1, 1, D], [1, S, 1, D] or [1, 1, S, D].");
}

// The chip casts the factors to the input's dtype.
struct Operands {
  explicit Operands(const op::Args& args)
      : mode(mode_of(args)),
        x(op::widened(args.floats("input"))),
        r1(factor(args, "r1")),
        r2(factor(args, "r2")) {
    const int64_t parts = mode == Mode::kQuarter ? 4 : 2;
    args.require(x.size(-1) % parts == 0, "the last dimension must be a multiple of ", parts,
                 ", but is ", x.size(-1));
    x = reordered(mode, x, {-1, 2});
  }

  [[nodiscard]] Tensor factor(const op::Args& args, const char* name) const {
    const Tensor& given = args.floats(name);
    args.require(given.dim() > 0 && at::is_expandable_to(given.sizes(), x.sizes()) &&
                     given.size(-1) == x.size(-1),
                 name, "'s shape ", given.sizes(), " must broadcast to the input's ", x.sizes(),
                 " and share its last dimension");
    return op::widened(args.like("input", given));
  }

  Mode mode;
  Tensor x;
  Tensor r1;
  Tensor r2;
};

op::Results rotary_mul(const op::Args& args) {
  const auto [mode, x, r1, r2] = Operands(args);
  check_layout(args, mode);
  const Tensor& matrix = args.tensor("rotate");
  args.require(!matrix.defined() || matrix.sizes() == at::IntArrayRef{x.size(-1), x.size(-1)},
               "rotate must be a square matrix over the last dimension");
  const Tensor turned = matrix.defined() ? rules::product(x, matrix) : rotated(mode, x);
  return {args.like("input", turned.mul_(r2).addcmul_(x, r1))};
}

op::Results rotary_mul_backward(const op::Args& args) {
  const auto [mode, x, r1, r2] = Operands(args);
  const Tensor grad = op::widened(args.shaped("grad", x.sizes()));
  const Tensor grad_x = grad.mul(r1).sub_(rotated(mode, grad.mul(r2)));
  return {args.like("input", reordered(mode, grad_x, {2, -1})),
          args.like("r1", grad.mul(x).sum_to_size(r1.sizes())),
          args.like("r2", rotated(mode, x).mul_(grad).sum_to_size(r2.sizes()))};
}

const op::Kernels kRotaryKernels{
    {"npu::npu_rotary_mul", rotary_mul,
     [](const op::Args& args) { return op::Results{args.empty_like("input")}; }},
    {"npu::npu_rotary_mul_backward", rotary_mul_backward,
     [](const op::Args& args) {
       return op::Results{args.empty_like("input"), args.empty_like("r1"), args.empty_like("r2")};
     }},
};

}  // namespace
}  // namespace npu_sim::npu
