// npu_sign_bits_pack and npu_sign_bits_unpack: eight signs to a byte.
#include "npu/bits.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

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
  return rows_for(args, bytes_for(input.sym_numel()), at::kByte);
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
  const Tensor signs = args.tensor("input").lt(0).logical_not_();
  return {packed_bits(signs, /*padding=*/false).view_as(result)};
}

op::Results unpack(const op::Args& args) {
  const Tensor result = empty_unpacked(args);
  return {result.copy_(unpacked_bits(args.tensor("input")).view_as(result)).mul_(2).sub_(1)};
}

const op::Kernels kSignBitsKernels{
    {"npu::npu_sign_bits_pack", pack,
     [](const op::Args& args) { return op::Results{empty_packed(args)}; }},
    {"npu::npu_sign_bits_unpack", unpack,
     [](const op::Args& args) { return op::Results{empty_unpacked(args)}; }},
};

}  // namespace
}  // namespace npu_sim::npu
