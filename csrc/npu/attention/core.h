// The softmax attention that every op of this folder computes with. Tensors are
// [batch, heads, length, size], and consecutive query heads share a head of key and value.
#pragma once

#include "op/args.h"

namespace npu_sim::npu::attention {

using at::Tensor;

// The chip gives each row's softmax_max and softmax_sum this many times.
inline constexpr int64_t kStatisticCopies = 8;

// A step holds about this many scores, unless that would be very few rows.
inline constexpr int64_t kScoresPerStep = 1 << 18;

// The values of sparse_mode.
inline constexpr int64_t kMaskAndWindow = 0;
inline constexpr int64_t kWholeMask = 1;
inline constexpr int64_t kCausalFromTopLeft = 2;
inline constexpr int64_t kCausalFromBottomRight = 3;
inline constexpr int64_t kBand = 4;
inline constexpr int64_t kCompressedMaskSize = 2048;  // Of the triangle that modes 2 to 4 take.

// A bit of inner_precise.
inline constexpr int64_t kZeroEmptyRows = 2;

struct Span {
  int64_t start;
  int64_t length;

  // A dim of size 1 is broadcast.
  [[nodiscard]] Tensor of(const Tensor& tensor, int64_t dim) const {
    const int64_t size = tensor.size(dim);
    return size == length || size == 1 ? tensor : tensor.narrow(dim, start, length);
  }
};

// The blocks of rows in which a long sequence goes, to keep its scores small.
std::vector<Span> row_blocks(int64_t heads, int64_t queries, int64_t keys);

// Query i may see the keys from i - before to i + after.
struct Window {
  int64_t before;
  int64_t after;

  static Window of_mode(int64_t sparse_mode, Window band, int64_t queries, int64_t keys);

  [[nodiscard]] bool has_empty_rows(int64_t queries, int64_t keys) const {
    return before < queries - keys || after < 0;
  }

  // [rows, keys], on the device of `like`.
  [[nodiscard]] Tensor outside(const Tensor& like, Span rows, int64_t keys) const;
};

// ALiBi's |i + shift - j| or its root, as [rows, keys].
Tensor distances(const Tensor& like, Span rows, int64_t keys, int64_t shift, bool root);

// [batch, heads, ...] times [batch, key heads, ...], in fp32.
Tensor shared_product(const Tensor& by_query_head, const Tensor& by_key_head);

// Those after `scale` may be undefined, and broadcast to the scores.
struct Operands {
  // The features that carry positions count in the scores like any others.
  void append_rope(const Tensor& query_rope, const Tensor& key_rope);

  Tensor q;
  Tensor k;
  Tensor v;
  double scale = 1;
  Tensor bias;                    // Added after scaling.
  Tensor hidden;                  // True where a query may not see a key.
  Tensor sink;                    // [heads]: one more score, which has no value.
  Tensor kept;                    // Dropout's factors.
  bool zeroes_empty_rows = true;  // Otherwise a query that sees no key gets the mean of all values.
  bool has_int8_weights = false;  // Each row's weights are rounded to 127ths of the largest.
};

// Of each row of scores. The sum is 0 in a row that is to be zero.
struct Statistics {
  Tensor max;
  Tensor sum;

  static Statistics from_log_sum_exp(const Tensor& lse) {
    return {lse, lse.new_full_symint(lse.sym_sizes(), 1)};
  }

  [[nodiscard]] Tensor divisor() const { return sum.masked_fill(sum.eq(0), 1); }
  [[nodiscard]] Tensor log_sum_exp() const { return divisor().log().add(max); }
};

// One block of scores, in fp32.
class Step {
 public:
  struct Gradients {
    Tensor q;
    Tensor k;
    Tensor v;
    Tensor bias;
    Tensor sink;
  };

  // Given statistics may cover more keys than these, as in ring attention.
  explicit Step(Operands operands, Statistics given = {});

  [[nodiscard]] Tensor output() const;

  // `whole_output`, over all the keys that the statistics cover, may be undefined.
  [[nodiscard]] Gradients backward(const Tensor& grad, const Tensor& whole_output) const;

  Statistics statistics;

 private:
  [[nodiscard]] Tensor after_dropout(const Tensor& tensor) const;

  Operands in_;
  Tensor weights_;  // The softmax before it is divided by the sum.
};

struct Attended {
  Tensor output;
  Statistics statistics;
};

// Sets the bias and the mask for these rows of the sequence.
using Masking = c10::function_ref<void(Operands& block, Span rows)>;

Operands block_of(const Operands& sequence, Span rows, Masking masking);

// A whole sequence, in as many steps as it needs. With no keys, the output is zero.
Attended attend(const Operands& sequence, Masking masking);

// One attention from several over different keys, which are stacked along the first dim.
struct Merge {
  explicit Merge(const Statistics& parts);

  [[nodiscard]] Tensor of(const Tensor& outputs) const {
    return op::widened(outputs).mul(shares).sum(0);
  }

  Statistics statistics;
  Tensor shares;  // Of each part in the whole. They are 0 if no part saw a key.
};

}  // namespace npu_sim::npu::attention
