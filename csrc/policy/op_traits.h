// What the chip rules need to know about an op.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "chip/op_dtypes.h"
#include "runtime/dtype_support.h"

namespace npu_sim::policy {

struct OpTraits {
  // Looks the op up in the tables. `overloaded_name` is like "aten::add.Tensor".
  explicit OpTraits(const std::string& overloaded_name, bool is_pointwise = false);

  std::string name;  // Without "aten::".
  std::string base;  // Also without overload and in-place underscore: "add" for add_.Tensor.
  bool pointwise;    // Each result element depends on the operands' elements at its position.
  bool moves;        // Results are operands' bits, unless an `accumulate` argument is true.
  bool selects;      // A native min/max kernel, which can take over from the result rule.
  bool saves_for_backward;  // Results after the first are the CPU kernel's private state.
  const chip::OpDtypes* dtypes;

  // The dtypes that the op's row leaves out for this family.
  [[nodiscard]] runtime::DtypeSet unlisted_dtypes(const chip::Family& family) const {
    return unlisted_[static_cast<size_t>(family.dtype_lists)];
  }

 private:
  std::array<runtime::DtypeSet, 3> unlisted_{};
};

// Indices, masks and counts: they say which values to use and have dtypes of their own.
bool is_selector(std::string_view argument);

}  // namespace npu_sim::policy
