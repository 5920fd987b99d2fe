// The arguments of npu_fusion_attention, checked and reduced to one form: a list of groups of
// sequences, each with [batch, heads, length, size] views.
#pragma once

#include "op/args.h"

namespace npu_sim::npu {

constexpr int64_t kWholeMask = 1;      // A value of sparse_mode.
constexpr int64_t kZeroEmptyRows = 2;  // A value of inner_precise.

using at::Tensor;

// The forward op's results, unwritten. Sizes may be symbolic.
op::Results attention_shapes(const op::Args& args);
std::vector<c10::SymInt> output_shape(const op::Args& args);
std::vector<c10::SymInt> statistic_shape(const op::Args& args);

class AttentionProblem {
 public:
  struct Span {
    int64_t start;
    int64_t length;

    // A dim of size 1 is broadcast.
    [[nodiscard]] Tensor of(const Tensor& tensor, int64_t dim) const {
      const int64_t size = tensor.size(dim);
      return size == length || size == 1 ? tensor : tensor.narrow(dim, start, length);
    }
  };

  // The work of one step. Short sequences go together, to spread the fixed cost of each op, and a
  // long one goes a block of rows at a time, to keep its scores small.
  struct Group {
    Span batch;
    Span queries;
    Span keys;
    Span rows;  // Counted from the first query.

    [[nodiscard]] Span query_rows() const { return {queries.start + rows.start, rows.length}; }
    // Of a tensor that broadcasts to the scores.
    [[nodiscard]] Tensor bias_of(const Tensor& tensor) const {
      return rows.of(batch.of(tensor, 0), 2);
    }
  };

  explicit AttentionProblem(const op::Args& args);

  // A tensor in the call's layout as [batch, heads, length, size]. TND is one long batch entry.
  [[nodiscard]] Tensor by_head(const Tensor& tensor, int64_t head_count) const;

  // The group's rows of a contiguous softmax_max or softmax_sum, as [batch, heads, rows, 8].
  [[nodiscard]] Tensor statistic_of(const Tensor& statistic, const Group& group) const;

  // True where a query may not see a key. Undefined if it sees all.
  [[nodiscard]] Tensor hidden(const Group& group) const;

  Tensor query;
  Tensor key;
  Tensor value;
  Tensor pse;
  int64_t heads;
  int64_t key_heads = 0;
  double keep_prob;
  bool zeroes_empty_rows;  // Otherwise a query that sees no key gets the mean of all values.
  std::vector<Group> groups;

 private:
  // Query i may see the keys from i - before to i + after.
  struct Window {
    int64_t before;
    int64_t after;
  };

  [[nodiscard]] Window window(int64_t queries, int64_t keys) const;
  void check_window(int64_t queries, int64_t keys);
  void check_shapes();
  void list_groups();
  void add_groups(int64_t batches, Span queries, Span keys);
  void check_mask() const;

  const op::Args& args_;
  std::string layout_;
  Tensor mask_;
  int64_t sparse_mode_;
  std::string softmax_layout_;
};

}  // namespace npu_sim::npu
