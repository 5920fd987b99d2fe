// The arguments of npu_fusion_attention, checked and reduced to one form: a list of groups of
// sequences, each with [batch, heads, length, size] views.
#pragma once

#include "npu/attention/call.h"
#include "npu/attention/core.h"

namespace npu_sim::npu::attention {

// Sizes may be symbolic.
std::vector<c10::SymInt> output_shape(const op::Args& args);
std::vector<c10::SymInt> statistic_shape(const op::Args& args);

class AttentionProblem {
 public:
  // The work of one step. Short sequences go together, to spread the fixed cost of each op, and a
  // long one goes a block of rows at a time, to keep its scores small.
  struct Group {
    Span batch;
    Span queries;
    Span keys;
    Span rows;            // Counted from the first query.
    Span sequences;       // The same as `batch`, except in TND.
    int64_t first_score;  // Of its first sequence, among all the scores of the call.
    Window window;
  };

  explicit AttentionProblem(const op::Args& args);

  // The group's part of a tensor in the call's layout, as [batch, heads, length, size].
  [[nodiscard]] Tensor queries_of(const Tensor& tensor, const Group& group) const;
  [[nodiscard]] Tensor keys_of(const Tensor& tensor, const Group& group) const;

  // The group's rows of a contiguous softmax_max or softmax_sum, as [batch, heads, rows, 8].
  [[nodiscard]] Tensor statistic_of(const Tensor& statistic, const Group& group) const;

  // The group's part of pse, or of its gradient.
  [[nodiscard]] Tensor bias_of(const Tensor& tensor, const Group& group) const;

  // `kept` has a flag for each score of the call, or is undefined.
  [[nodiscard]] Operands operands(const Group& group, const Tensor& kept) const;

  // Whether pse is added to the scores. Otherwise any pse holds the slopes of ALiBi.
  [[nodiscard]] bool has_bias() const { return pse.defined() && pse_type_ <= kAddThenScale; }
  [[nodiscard]] double bias_factor() const { return pse_type_ == kAddThenScale ? scale_ : 1; }

  Tensor query;
  Tensor key;
  Tensor value;
  Tensor query_rope;
  Tensor key_rope;
  Tensor pse;
  Tensor sink;
  double keep_prob;
  int64_t scores = 0;
  std::vector<Group> groups;

 private:
  static constexpr int64_t kAddThenScale = 1;  // A value of pse_type.

  [[nodiscard]] bool has_prefix() const;
  [[nodiscard]] Window window(int64_t sequence, int64_t queries, int64_t keys) const;
  [[nodiscard]] Tensor scores_of(const Tensor& flat, const Group& group) const;
  [[nodiscard]] Tensor hidden(const Group& group) const;
  [[nodiscard]] Tensor bias(const Group& group) const;
  void check_window(Window own, int64_t queries, int64_t keys);
  void check_shapes();
  void list_groups();
  void add_groups(Span sequences, Span queries, Span keys);
  void check_mask() const;
  void check_pse() const;

  const op::Args& args_;
  std::string layout_;
  int64_t heads_;
  int64_t key_heads_ = 0;
  int64_t sequences_ = 0;
  double scale_;
  bool zeroes_empty_rows_;
  Tensor mask_;
  int64_t sparse_mode_;
  Window band_;
  int64_t cut_sequence_ = -1;
  std::vector<int64_t> prefix_;
  int64_t pse_type_;
  int64_t alibi_shift_ = 0;
  std::string softmax_layout_;
};

}  // namespace npu_sim::npu::attention
