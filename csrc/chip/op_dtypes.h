// The rows of op_dtypes.tsv, which the build embeds.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "chip/chip.h"

namespace npu_sim::chip {

struct OpDtypes {
  std::string_view aten_op;  // Without ".default".
  std::string_view aclnn_op;
  std::string_view argument;
  std::vector<std::string_view> a2_a3;
  std::vector<std::string_view> a950;

  // Empty where no list is known.
  [[nodiscard]] std::span<const std::string_view> accepted(DtypeLists lists) const;
};

std::span<const OpDtypes> all_op_dtypes();
const OpDtypes* find_op_dtypes(std::string_view aten_op);

}  // namespace npu_sim::chip
