// The narrow number formats of quantised tensors, and how values get into and out of them.
#pragma once

#include "op/args.h"

namespace npu_sim::npu::quant {

using at::Tensor;
using Shape = std::vector<c10::SymInt>;

// In the order of the vendor's numbers for them. kRint takes ties to even, and kRound away from 0.
enum class Rounding : uint8_t { kRint, kRound, kFloor, kCeil, kTrunc };

struct Codec {
  std::string_view name;
  int64_t number;  // As in torch_npu.hifloat8 and its kin.
  at::ScalarType storage;
  double least;
  double most;
  bool is_integer = false;
  bool is_packed = false;  // Four bits each along the last axis, the first in the lowest bits.

  // For the formats that PyTorch lacks: the value of each code.
  const std::vector<float>& (*table)() = nullptr;

  // Rounds floats and saturates them. NaN becomes 0. hifloat8 always takes ties away from 0.
  [[nodiscard]] Tensor encode(const Tensor& values, Rounding rounding = Rounding::kRint) const;

  // The same, except that hifloat8 keeps NaN and overflows to Inf.
  [[nodiscard]] Tensor cast(const Tensor& values) const;

  // Integers stay integers, and floats become fp32. Packed values may be stored in any dtype.
  [[nodiscard]] Tensor decode(const Tensor& stored) const;

  // An empty result for values of this shape, on the device of `like`.
  [[nodiscard]] Tensor empty(const Tensor& like, Shape shape) const;
  [[nodiscard]] Tensor empty_like(const Tensor& values) const {
    return empty(values, values.sym_sizes().vec());
  }

  [[nodiscard]] int64_t values_per_item(at::ScalarType stored) const {
    return is_packed ? 2 * static_cast<int64_t>(c10::elementSize(stored)) : 1;
  }

  // Whether PyTorch cannot compute with it.
  [[nodiscard]] bool is_foreign() const { return is_packed || table != nullptr; }

  [[nodiscard]] Codec stored_as(at::ScalarType dtype) const {
    Codec other = *this;
    other.storage = dtype;
    return other;
  }

  bool operator==(const Codec& other) const { return number == other.number; }
};

extern const Codec kInt4, kInt8, kUInt8, kInt32, kE4M3, kE5M2, kHiFloat8, kE2M1, kE1M2, kE8M0;

// torch.float4_e2m1fn_x2, or uint8 in a torch that lacks it.
inline constexpr int kFloat4Number = 45;
inline constexpr at::ScalarType kFloat4 =
    kFloat4Number < static_cast<int>(at::ScalarType::Undefined)
        ? static_cast<at::ScalarType>(kFloat4Number)
        : at::kByte;

// The codec that a dtype argument names, if any. An op need not have the argument.
std::optional<Codec> named_codec(const op::Args& args, std::string_view name);

// The same, where it must be one of `allowed`. None means the first, and int32 means packed int4
// if only that is allowed.
Codec target(const op::Args& args, std::string_view name, std::initializer_list<Codec> allowed);

// That of a quantised tensor: the one that `dtype_name` names, or else the one its dtype implies.
Codec codec_of(const op::Args& args, const Tensor& stored, std::string_view dtype_name);

// From the argument round_mode, a name or a number.
Rounding rounding_of(const op::Args& args, const Codec& codec);

inline bool has_argument(const op::Args& args, std::string_view name) {
  return args.op.handle.schema().argumentIndexWithName(name).has_value();
}

// For an optional integer, which an op need not have.
inline int64_t option(const op::Args& args, std::string_view name, int64_t unset) {
  return has_argument(args, name) ? args[name].toOptional<int64_t>().value_or(unset) : unset;
}

inline double real_option(const op::Args& args, std::string_view name) {
  return has_argument(args, name) ? args[name].toOptional<double>().value_or(0) : 0;
}

// For an argument that names the dtype of a dequantised result.
inline at::ScalarType float_dtype(const op::Args& args, std::string_view name,
                                  at::ScalarType unset) {
  const at::ScalarType dtype = args.dtype(name).value_or(unset);
  args.require(dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat, name,
               " must be float16, bfloat16 or float32, but got ", dtype);
  return dtype;
}

}  // namespace npu_sim::npu::quant
