// Which ops refuse a tensor in an internal format. From the wrappers that op-plugin generates.
#pragma once

#include "op/spec.h"
#include "runtime/memory/storage_format.h"

namespace npu_sim::rules {

namespace detail {
bool has_internal_format(op::Values values);
void check_formats(const op::Spec& op, op::Values values, const chip::Family& family);
}  // namespace detail

inline bool has_internal_format(op::Values values) {
  return runtime::internal_formats_in_use() && detail::has_internal_format(values);
}

inline void check_formats(const op::Spec& op, op::Values values, const chip::Family& family) {
  if (has_internal_format(values)) [[unlikely]] {
    detail::check_formats(op, values, family);
  }
}

}  // namespace npu_sim::rules
