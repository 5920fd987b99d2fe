#include "npu/moe/routed_formats.h"

#include "npu/moe/rows.h"
#include "npu/quant/mx.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;
using quant::Quantized;
using Scaling = RoutedFormat::Scaling;

constexpr int64_t kFp8Block = 128;
constexpr double kLeastPeak = 1e-4;

// clang-format off
constexpr auto kRoutedModes = std::to_array<RoutedFormat::Mode>({
    {-1, Scaling::kCopy,        nullptr},
    {0,  Scaling::kGiven,       &quant::kInt8},
    {1,  Scaling::kByRow,       &quant::kInt8},
    {2,  Scaling::kMx,          &quant::kE5M2},
    {3,  Scaling::kMx,          &quant::kE4M3},
    {4,  Scaling::kPowerBlock,  &quant::kE5M2},
    {5,  Scaling::kPowerBlock,  &quant::kE4M3},
    {6,  Scaling::kCast,        &quant::kHiFloat8},
    {7,  Scaling::kGiven,       &quant::kHiFloat8},
    {8,  Scaling::kByRow,       &quant::kHiFloat8},
    {9,  Scaling::kMx,          &quant::kE2M1},
    {11, Scaling::kPairedBlock, &quant::kE5M2},
    {12, Scaling::kPairedBlock, &quant::kE4M3},
    {13, Scaling::kByRow,       &quant::kInt4},
    {14, Scaling::kPowerBlock,  &quant::kE5M2, kLeastPeak},
    {15, Scaling::kPowerBlock,  &quant::kE4M3, kLeastPeak},
    {16, Scaling::kMx,          &quant::kE5M2, kLeastPeak},
    {17, Scaling::kMx,          &quant::kE4M3, kLeastPeak},
});
// clang-format on

RoutedFormat::Mode routed_mode(const op::Args& args) {
  const int64_t number = args.integer("quant_mode");
  const auto* found = std::ranges::find(kRoutedModes, number, &RoutedFormat::Mode::number);
  args.require(found != kRoutedModes.end(), "there is no quant_mode ", number);
  args.require(number != 1 || quant::option(args, "x_dtype", 0) != quant::kInt4.number,
               "INT4 dynamic quantization uses quant_mode=13. quant_mode=1 only supports INT8.");
  return *found;
}

// Scales for fp8 round up, so that nothing saturates.
quant::Mx powers_of_two(const RoutedFormat::Mode& mode) {
  return {.codec = *mode.codec,
          .ceiling = mode.codec->is_packed ? 0 : mode.codec->most,
          .least_peak = mode.least_peak};
}

// The width of x in values, if its scales are those of an MX format.
std::optional<c10::SymInt> mx_width(const op::Args& args) {
  const Tensor& x = args.tensor("x");
  if (quant::option(args, "x_dtype", 0) == quant::kE2M1.number) {
    return x.sym_size(1) * 2;
  }
  return c10::isFloat8Type(x.scalar_type()) ? std::optional(x.sym_size(1)) : std::nullopt;
}

}  // namespace

RoutedFormat::RoutedFormat(const op::Args& args) : args_(&args), mode_(routed_mode(args)) {}

quant::Codec RoutedFormat::codec() const {
  return mode_.codec->is_packed ? mode_.codec->stored_as(at::kByte) : *mode_.codec;
}

Quantized RoutedFormat::empty_copies(const c10::SymInt& rows) const {
  const Tensor& x = args_->tensor("x");
  const auto width = args_->tensor("scale").defined() ? mx_width(*args_) : std::nullopt;
  return {x.new_empty_symint({rows, x.sym_size(1)}),
          width ? x.new_empty_symint({rows, quant::blocks_in(*width, quant::kMxPair), 2}, at::kByte)
                : x.new_empty_symint({rows}, at::kFloat)};
}

Quantized RoutedFormat::empty(const c10::SymInt& rows) const {
  if (mode_.scaling == Scaling::kCopy) {
    return empty_copies(rows);
  }
  const Tensor& x = args_->floats("x");
  const c10::SymInt width = x.sym_size(1);
  Quantized result = quant::empty_rows(x, {rows, width}, codec());
  if (mode_.scaling == Scaling::kMx) {
    const c10::SymInt pairs = quant::blocks_in(width, quant::kMxPair);
    result.scale = codec().is_packed ? x.new_empty_symint({rows, pairs, 2}, at::kByte)
                                     : x.new_empty_symint({rows, pairs * 2}, at::kFloat8_e8m0fnu);
  } else if (mode_.scaling == Scaling::kPairedBlock) {
    result.scale =
        x.new_empty_symint({rows, quant::blocks_in(width, 2 * kFp8Block), 2}, at::kFloat);
  } else if (mode_.scaling == Scaling::kPowerBlock) {
    result.scale = x.new_empty_symint({rows, quant::blocks_in(width, kFp8Block)}, at::kFloat);
  }
  return result;
}

Quantized RoutedFormat::copied(const Tensor& token) const {
  const Tensor& x = args_->tensor("x");
  const Tensor& given = args_->tensor("scale");
  const Tensor like = empty_copies(x.size(0)).scale;
  args_->require(
      !given.defined() || (given.sizes() == like.sizes() && given.itemsize() == like.itemsize()),
      "without quantisation, scale must be a ", like.dtype(), " tensor of the shape ",
      like.sizes());
  return {rows_or_zeros(x, token),
          rows_or_zeros(given.defined() ? given.view(like.scalar_type()) : like.zero_(), token)};
}

Tensor RoutedFormat::by_given_scale(const Tensor& x) const {
  const Tensor scale = args_->shaped("scale", {1});
  if (!codec().is_integer) {
    return x.mul(scale);
  }
  // The older of the two ops computes in fp16.
  const auto dtype = quant::has_argument(*args_, "x_dtype") ? at::kFloat : at::kHalf;
  return x.to(dtype)
      .mul(scale.to(dtype))
      .add_(args_->shaped("offset", {1}).to(dtype))
      .to(at::kFloat);
}

Tensor RoutedFormat::smoothed(const Tensor& x, const Tensor& expert, int64_t experts) const {
  if (!args_->tensor("scale").defined() || !codec().is_integer) {
    return x;
  }
  const bool shared = of_rank(*args_, "scale", 2).size(0) == 1;
  const Tensor& scale = args_->shaped("scale", {shared ? 1 : experts, x.size(1)});
  return x.mul(shared ? scale : rows_or_zeros(scale, expert));
}

Quantized RoutedFormat::by_block(const Tensor& x) const {
  const Tensor peaks = quant::block_peaks(x.abs(), 1, kFp8Block);
  const bool paired = mode_.scaling == Scaling::kPairedBlock;
  const Tensor scale = paired ? peaks.div(codec().most)
                              : quant::kE8M0.decode(powers_of_two(mode_).exponents(peaks))
                                    .masked_fill_(peaks.clamp_min(mode_.least_peak).eq(0), 0);
  return {codec().encode(x.div(quant::spread(scale, 1, kFp8Block, x.size(1)))),
          paired ? quant::padded(scale, 1, scale.size(1) + scale.size(1) % 2) : scale};
}

Quantized RoutedFormat::rows(const Tensor& token, const Tensor& expert, int64_t experts) const {
  args_->ignore({"scale", "offset", "x_dtype"});
  if (mode_.scaling == Scaling::kCopy) {
    return copied(token);
  }
  const Tensor x = op::widened(rows_or_zeros(args_->floats("x"), token));
  const Tensor like = empty(token.numel()).scale;
  Quantized result;
  switch (mode_.scaling) {
    case Scaling::kCast:
      return {codec().encode(x), like.zero_()};
    case Scaling::kGiven:
      return {codec().encode(by_given_scale(x).masked_fill_(token.lt(0).unsqueeze(1), 0)),
              like.zero_()};
    case Scaling::kByRow:
      return quant::quantized_rows(smoothed(x, expert, experts), codec());
    case Scaling::kMx:
      result = powers_of_two(mode_).quantized(x);
      break;
    default:
      result = by_block(x);
  }
  return {result.values, result.scale.view(like.scalar_type()).reshape(like.sizes())};
}

}  // namespace npu_sim::npu
