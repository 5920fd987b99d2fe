// The number formats in which the routing ops hand rows to the experts.
#pragma once

#include "npu/quant/quantize.h"

namespace npu_sim::npu {

class RoutedFormat {
 public:
  // From the argument quant_mode.
  explicit RoutedFormat(const op::Args& args);

  // Empty results for this many rows of x.
  [[nodiscard]] quant::Quantized empty(const c10::SymInt& rows) const;

  // Row i holds token[i] for expert[i], one of `experts`. A row whose token is -1 holds zeros.
  [[nodiscard]] quant::Quantized rows(const at::Tensor& token, const at::Tensor& expert,
                                      int64_t experts) const;

  enum class Scaling : uint8_t {
    kCopy,         // The rows keep their dtype, and a scale for each token goes with them.
    kCast,         // There is no scale.
    kGiven,        // One for all.
    kByRow,        // Each row gets its own, after smoothing.
    kMx,           // Blocks of 32 share an e8m0.
    kPairedBlock,  // Blocks of 128 share an fp32, and the scales come in pairs.
    kPowerBlock,   // Blocks of 128 share a power of two in fp32.
  };

  struct Mode {
    int64_t number;
    Scaling scaling;
    const quant::Codec* codec;
    double least_peak = 0;
  };

 private:
  [[nodiscard]] quant::Codec codec() const;
  [[nodiscard]] quant::Quantized empty_copies(const c10::SymInt& rows) const;
  [[nodiscard]] quant::Quantized copied(const at::Tensor& token) const;
  [[nodiscard]] at::Tensor by_given_scale(const at::Tensor& x) const;
  [[nodiscard]] at::Tensor smoothed(const at::Tensor& x, const at::Tensor& expert,
                                    int64_t experts) const;
  [[nodiscard]] quant::Quantized by_block(const at::Tensor& x) const;

  const op::Args* args_;
  Mode mode_;
};

}  // namespace npu_sim::npu
