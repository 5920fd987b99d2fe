// The matrix product of quantised operands, which the plain, grouped and fused ops share.
#pragma once

#include "npu/quant/mx.h"

namespace npu_sim::npu::quant {

// A matrix, or a batch of them, as it is stored. Packed values run along the axis that is dense
// in memory, so a transposed view packs its rows.
struct Operand {
  // It must be quantised.
  static Operand of(const op::Args& args, const Tensor& stored, std::string_view dtype_name);

  // It may also be plain floats.
  static Operand any(const op::Args& args, const Tensor& stored, std::string_view dtype_name);

  [[nodiscard]] Shape shape() const;
  [[nodiscard]] Tensor values() const;

  Tensor stored;
  std::optional<Codec> codec;
};

// Whether the axes `first` and `first + 1` are swapped in memory.
bool is_transposed(const Tensor& tensor, int64_t first = -2);

Shape product_shape(const op::Args& args, const Operand& left, const Operand& right);

// For an argument that names the dtype of a product. hifloat8 is stored as uint8.
at::ScalarType product_dtype(const op::Args& args, std::string_view name, at::ScalarType unset);

// Rounds and saturates `values` into `result`, whose dtype comes from that function.
Tensor store(const Tensor& result, const Tensor& values);

// The matrix unit takes a scale and an offset as one int64. The offset may be undefined.
Tensor encoded_scale(const Tensor& scale, const Tensor& offset);
Tensor offset_in(const Tensor& encoded);

inline bool is_encoded(const Tensor& scale) {
  return scale.defined() && (scale.dtype() == at::kLong || scale.dtype() == at::kUInt64);
}

inline bool is_mx(const Tensor& scale) { return scale.defined() && scale.itemsize() == 1; }

// The axis over which a product sums, in its left and in its right operand.
enum class Side : int8_t { kLeft = -1, kRight = -2 };

// How many places share a scale, along that axis and across it. 0 leaves it to the shapes.
struct Block {
  int64_t along = 0;
  int64_t across = 0;
};

// Scales or offsets, in fp32 and shaped to broadcast over `values`. There may be one, a vector
// across the sum, or a matrix of blocks; as floats, encoded, or as e8m0. Undefined passes through.
Tensor expanded(const op::Args& args, std::string_view name, const Tensor& given,
                const Tensor& values, Side side, Block block = {});

// Decoded values, and their expanded scale if they have one.
struct Factor {
  Tensor values;
  Tensor scale;
};

// In the order in which they are added. Any may be undefined.
struct Addends {
  Tensor to_sums;
  Tensor between_scales;  // After the right factor's scale, before the left one's.
  Tensor last;

  // An integer bias is added before the scales, and a float one after.
  static Addends of_bias(const Tensor& bias) {
    return bias.defined() && bias.is_floating_point() ? Addends{.last = bias}
                                                      : Addends{.to_sums = bias};
  }
};

Tensor dequantized(const Tensor& sums, const Tensor& left_scale, const Tensor& right_scale,
                   const Addends& addends);

// In fp32, or in int32 for integers that nothing scales.
Tensor scaled_product(const Factor& left, const Factor& right, const Addends& addends = {});

// The chip multiplies int8 by int4 in two halves of four bits, which leaves the int8 values this
// much too small. The caller makes up for it with 8 * (weight * scale).sum(0).
inline constexpr int kHalvesShortfall = 8;

// A weight for a product with floats, which the chip makes in their dtype.
Tensor restored_weight(const Tensor& values, const Tensor& scale, const Tensor& offset,
                       at::ScalarType dtype);

// One value for each of a product's columns, as a vector. Undefined passes through.
Tensor column_values(const op::Args& args, std::string_view name, const Tensor& given,
                     int64_t columns);

// Checks the fp32 tensor that an accumulating op adds `term` to, and adds it.
Tensor accumulate(const op::Args& args, const Tensor& total, const Tensor& term);

// The two forms of such an op.
template <Tensor (*kTerm)(const op::Args&), bool kInPlace>
op::Results accumulating(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  return {accumulate(args, kInPlace ? input : input.clone(), kTerm(args))};
}

}  // namespace npu_sim::npu::quant
