// Each dtype as op_records.txt and the chip's errors spell it.
#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <string_view>

#include "runtime/dtype_support.h"

namespace npu_sim::op {

struct DtypeName {
  c10::ScalarType dtype;
  std::string_view in_table;  // Empty where a dtype list says nothing.
  std::string_view in_errors;
};

// clang-format off
inline constexpr auto kDtypeNames = std::to_array<DtypeName>({
    {c10::kFloat, "f32", "DT_FLOAT"},            {c10::kHalf, "f16", "DT_FLOAT16"},
    {c10::kBFloat16, "bf16", "DT_BFLOAT16"},     {c10::kDouble, "f64", "DT_DOUBLE"},
    {c10::kBool, "bool", "DT_BOOL"},             {c10::kByte, "u8", "DT_UINT8"},
    {c10::kChar, "i8", "DT_INT8"},               {c10::kShort, "i16", "DT_INT16"},
    {c10::kInt, "i32", "DT_INT32"},              {c10::kLong, "i64", "DT_INT64"},
    {c10::kUInt16, "u16", "DT_UINT16"},          {c10::kUInt32, "u32", "DT_UINT32"},
    {c10::kUInt64, "u64", "DT_UINT64"},          {c10::kComplexHalf, "c32", "DT_COMPLEX32"},
    {c10::kComplexFloat, "c64", "DT_COMPLEX64"}, {c10::kComplexDouble, "c128", "DT_COMPLEX128"},
    {c10::kFloat8_e5m2, "f8e5m2", "DT_FLOAT8_E5M2"},       {c10::kFloat8_e5m2fnuz, "", "DT_FLOAT8_E5M2FNUZ"},
    {c10::kFloat8_e4m3fn, "f8e4m3fn", "DT_FLOAT8_E4M3FN"}, {c10::kFloat8_e4m3fnuz, "", "DT_FLOAT8_E4M3FNUZ"},
    {c10::kFloat8_e8m0fnu, "", "DT_FLOAT8_E8M0"},
});
// clang-format on

// The dtypes that a list speaks for.
inline constexpr runtime::DtypeSet kListedDtypes = [] {
  runtime::DtypeSet listed = 0;
  for (const DtypeName& name : kDtypeNames) {
    listed |= name.in_table.empty() ? 0 : runtime::dtype_set(name.dtype);
  }
  return listed;
}();

}  // namespace npu_sim::op
