// npu_sign_bits_pack and npu_sign_bits_unpack: eight signs to a byte, the first in the lowest bit.
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

constexpr int64_t kBits = 8;

Tensor bit_places() { return at::arange(kBits, at::kByte); }

// An empty result of `size` rows.
Tensor rows_for(const op::Args& args, const c10::SymInt& elements, at::ScalarType dtype) {
  const Tensor& input = args.tensor("input");
  const int64_t size = args.integer("size");
  args.require(input.dim() == 1, "input must be one-dimensional");
  args.require(size > 0 && elements % size == 0, "size must be positive and divide the result's ",
               elements, " elements, but is ", size);
  return input.new_empty_symint({size, elements / size}, dtype);
}

void require_half_or_float(const op::Args& args, at::ScalarType dtype) {
  args.require(dtype == at::kHalf || dtype == at::kFloat,
               "only supports torch.float16 and torch.float32, but got ", dtype);
}

Tensor empty_packed(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  require_half_or_float(args, input.scalar_type());
  return rows_for(args, (input.sym_numel() + kBits - 1) / kBits, at::kByte);
}

Tensor empty_unpacked(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  const at::ScalarType dtype = args["dtype"].toScalarType();
  args.require(input.scalar_type() == at::kByte, "input only supports torch.uint8");
  require_half_or_float(args, dtype);
  return rows_for(args, input.sym_numel() * kBits, dtype);
}

op::Results pack(const op::Args& args) {
  const Tensor result = empty_packed(args);
  const Tensor signs = args.tensor("input").lt(0).logical_not_().to(at::kByte);
  const Tensor bits = at::constant_pad_nd(signs, {0, result.numel() * kBits - signs.numel()});
  return {result.copy_(
      bits.view({result.size(0), result.size(1), kBits}).bitwise_left_shift(bit_places()).sum(2))};
}

op::Results unpack(const op::Args& args) {
  const Tensor result = empty_unpacked(args);
  const Tensor bits = args.tensor("input").unsqueeze(1).bitwise_right_shift(bit_places());
  return {result.copy_(bits.bitwise_and(1).reshape(result.sizes())).mul_(2).sub_(1)};
}

const op::Kernels kKernels{
    {"npu::npu_sign_bits_pack", pack,
     [](const op::Args& args) { return op::Results{empty_packed(args)}; }},
    {"npu::npu_sign_bits_unpack", unpack,
     [](const op::Args& args) { return op::Results{empty_unpacked(args)}; }},
};

}  // namespace
}  // namespace npu_sim::npu
