// Where the tokens of each sequence lie: padded to one length, packed end to end, or in the blocks
// of a cache. It serves any tensor of [entries or blocks, tokens, features...].
#pragma once

#include "npu/attention/call.h"
#include "npu/attention/core.h"

namespace npu_sim::npu::attention {

class Sequences {
 public:
  // `lengths` names the list: one count for each sequence, one for all, or None for full length.
  static Sequences padded(const op::Args& args, std::string_view lengths, int64_t batch,
                          int64_t tokens);
  static Sequences paged(const op::Args& args, std::string_view lengths, int64_t batch,
                         std::string_view table);

  // A fall in the running totals, as to padding of zeros, is an empty sequence.
  static Sequences from_totals(const op::Args& args, std::string_view totals, int64_t tokens);
  static Sequences from_counts(const op::Args& args, std::string_view name, at::IntArrayRef counts,
                               int64_t tokens);

  // From running totals if the layout has T, and otherwise padded. `tensor` is in BSND.
  static Sequences in_layout(const op::Args& args, std::string_view lengths,
                             std::string_view layout, const Tensor& tensor);

  // The same for keys, whose layout may also be PA_BSND, with block_table.
  static Sequences of_keys(const op::Args& args, std::string_view lengths, std::string_view layout,
                           const Tensor& tensor, const Sequences& queries);

  [[nodiscard]] int64_t size() const { return std::ssize(spans); }
  [[nodiscard]] int64_t length(int64_t i) const { return spans[i].length; }
  void require_size_of(const Sequences& queries) const;

  // [length, features...]. It is a view, unless the tensor is paged.
  [[nodiscard]] Tensor rows(const Tensor& tensor, int64_t i) const;

  // [1, heads, length, size].
  [[nodiscard]] Tensor by_head(const Tensor& tensor, int64_t i, int64_t heads) const;
  void put(const Tensor& tensor, int64_t i, const Tensor& by_head) const;

  std::vector<Span> spans;

 private:
  Sequences(const op::Args& args, std::string_view name) : args_(&args), name_(name) {}

  const op::Args* args_;
  std::string_view name_;
  bool packed_ = false;
  Tensor table_;
};

// In TND, whatever the shape of a contiguous softmax_max or softmax_sum says, each sequence's data
// is head by head unless the call asks otherwise. This is one's, as [1, heads, length, 8].
inline Tensor head_by_head(const Tensor& statistic, Span tokens) {
  return statistic.narrow(0, tokens.start, tokens.length)
      .view({1, statistic.size(1), tokens.length, kStatisticCopies});
}

// A cache as [blocks, block size, features...]. It may come as that, or in NZ order:
// [blocks, features / width, block size, width].
Tensor pages_of(const op::Args& args, std::string_view name, int64_t heads, int64_t size);

// The same for a cache that is shaped [blocks, block size, 1, size] but holds NZ order.
Tensor pages_in_nz_order(const op::Args& args, std::string_view name);

// Row i goes to token `slots[i]` of the pages. A negative slot is padding.
void store(const op::Args& args, const Tensor& pages, const Tensor& slots, const Tensor& rows);

// Indexing does not take every dtype, but takes these integers of the same width.
Tensor as_bits(const Tensor& tensor);

}  // namespace npu_sim::npu::attention
