// Moves rows between the order of tokens and that of experts. The index -1 stands for no row.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "npu/arguments.h"

namespace npu_sim::npu {

inline const at::Tensor& float_rows(const op::Args& args, const char* name) {
  of_rank(args, name, 2);
  return args.floats(name);
}

inline at::Tensor count_to(int64_t end, const at::Tensor& like) {
  return at::arange(end, like.options().dtype(at::kLong));
}

inline at::Tensor inverse_of(const at::Tensor& permutation) {
  return permutation.scatter(0, permutation, count_to(permutation.numel(), permutation));
}

inline at::DimVector with_rows(const at::Tensor& table, int64_t rows) {
  at::DimVector shape(table.sizes());
  shape[0] = rows;
  return shape;
}

inline at::Tensor rows_or_zeros(const at::Tensor& table, const at::Tensor& index) {
  const at::Tensor missing = index.lt(0);
  if (!missing.any().item<bool>()) {
    return table.index_select(0, index);
  }
  return at::cat({table, table.new_zeros(with_rows(table, 1))})
      .index_select(0, index.masked_fill(missing, table.size(0)));
}

// The transpose of rows_or_zeros(): adds each row of `values` to a table of `rows` zeros.
inline at::Tensor summed_into(int64_t rows, const at::Tensor& index, const at::Tensor& values) {
  return values.new_zeros(with_rows(values, rows + 1))
      .index_add(0, index.masked_fill(index.lt(0), rows), values)
      .narrow(0, 0, rows);
}

// For each choice of an expert, its row. Rows past the `kept` ones were dropped.
inline at::Tensor places_among(const op::Args& args, const char* name, int64_t kept) {
  of_rank(args, name, 1);
  const at::Tensor places = integers(args, name);
  return within(args, name, places, -1, std::max(kept, places.numel()))
      .masked_fill(places.ge(kept), -1);
}

// The rows of each token's choices in fp32, as [tokens, choices, width].
inline at::Tensor chosen_rows(const at::Tensor& table, const at::Tensor& places) {
  return op::widened(rows_or_zeros(table, places.flatten()))
      .view({places.size(0), places.size(1), table.size(1)});
}

}  // namespace npu_sim::npu
