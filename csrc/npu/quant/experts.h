// Products in groups, where each group has an expert's weight, scales and bias.
#pragma once

#include "npu/quant/product.h"

namespace npu_sim::npu::quant {

using Tensors = std::vector<Tensor>;

// An argument that is a list, one tensor or None. An op need not have it.
Tensors tensors_of(const op::Args& args, std::string_view name);

// A weight given as FRACTAL_NZ tiles, [E, N / w, K / 16, 16, w], as [E, K, N]. Others pass through.
Tensor untiled(const Tensor& weight);

// Consecutive places that one expert takes.
struct Group {
  int64_t expert;
  int64_t start;
  int64_t size;
};

// From group_list and group_list_type. They take up at most `available` places.
std::vector<Group> groups_of(const op::Args& args, int64_t available);

// What an op calls its arguments. It need not have them all.
struct ExpertNames {
  std::string_view x = "x";
  std::string_view x_dtype = "x_dtype";
  std::string_view x_scale = "x_scale";
  std::string_view weight = "weight";
  std::string_view weight_dtype = "weight_dtype";
  std::string_view weight_scale = "weight_scale";
  std::string_view bias;
  std::string_view offset;
};

class Experts {
 public:
  // Without `scales`, a product of integers is left in int32.
  Experts(const op::Args& args, const ExpertNames& names, bool scales = true);

  [[nodiscard]] Operand x(size_t index = 0) const;
  [[nodiscard]] Operand weight(size_t index = 0) const;

  // Of a matrix with its scale, and the weight of one of `count` experts.
  [[nodiscard]] Tensor product(const Factor& rows, int64_t expert, int64_t count) const;

  // The x of this index, and the x_scale of that index.
  [[nodiscard]] Factor scaled_x(size_t index = 0) const;

  // A product for each group of the rows of the only x.
  [[nodiscard]] Tensors by_rows(const std::vector<Group>& groups) const;

  // Those as one matrix, with zeros in the rows past the groups.
  [[nodiscard]] Tensor joined_rows(const std::vector<Group>& groups) const;

  // A product for each group of the places that are summed over, as for a weight's gradient.
  [[nodiscard]] Tensors by_sums(const Tensor& left) const;

 private:
  [[nodiscard]] Tensor own(std::string_view name, int64_t expert, int64_t count) const;
  [[nodiscard]] Block tile(Side side) const;

  const op::Args* args_;
  ExpertNames names_;
  bool scales_;
  Tensors xs_;
  Tensors weights_;
};

}  // namespace npu_sim::npu::quant
