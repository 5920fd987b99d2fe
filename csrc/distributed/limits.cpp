#include "distributed/limits.h"

#include "chip/op_records.h"
#include "rules/refusal.h"
#include "runtime/memory/storage_format.h"

namespace npu_sim::distributed {
namespace {

using at::Tensor;
using c10d::ReduceOp;
using runtime::contains;
using runtime::dtype_set;
using runtime::DtypeSet;

struct Dtype {
  c10::ScalarType dtype;
  const char* in_torch_npu;
  const char* in_hccl;
  std::string_view reduced_on;  // The families on which torch_npu lets it be reduced.
};

// Ascend/pytorch, torch_npu/csrc/distributed: HCCLUtils.cpp, and checkSupportedDataType.
// clang-format off
constexpr std::array<Dtype, 15> kDtypes{{
    {c10::kFloat,         "at::kFloat",                    "float32",  "all"},
    {c10::kHalf,          "at::kHalf",                     "float16",  "all"},
    {c10::kBFloat16,      "at::kBFloat16",                 "bfloat16", "all"},
    {c10::kChar,          "at::kChar",                     "int8",     "all"},
    {c10::kShort,         "at::kShort",                    "int16",    "all"},
    {c10::kInt,           "at::kInt",                      "int32",    "all"},
    {c10::kLong,          "at::kLong",                     "int64",    "all"},
    {c10::kDouble,        "at::kDouble",                   "float64",  "A5"},
    {c10::kUInt64,        "at::ScalarType::UInt64",        "uint64",   "A5"},
    {c10::kBool,          "at::kByte/at::kBool",           "uint8",    ""},
    {c10::kByte,          "at::kByte/at::kBool",           "uint8",    ""},
    {c10::kUInt16,        "at::ScalarType::UInt16",        "uint16",   ""},
    {c10::kUInt32,        "at::ScalarType::UInt32",        "uint32",   ""},
    {c10::kFloat8_e4m3fn, "at::ScalarType::Float8_e4m3fn", "fp8e4m3",  ""},
    {c10::kFloat8_e5m2,   "at::ScalarType::Float8_e5m2",   "fp8e5m2",  ""},
}};
// clang-format on

constexpr unsigned kEveryOp = ~0U;
constexpr unsigned bit(ReduceOp::RedOpType op) { return 1U << op; }

// Reductions that torch_npu passes on and hccl lacks.
struct Gap {
  std::string_view families;
  DtypeSet dtypes;
  unsigned ops;
};
constexpr std::array kGaps{
    // hicann/hccl, src/ops/op_common/op_common.cc: CheckDataType and CheckReduceOp.
    Gap{"all", dtype_set(c10::kBool, c10::kByte, c10::kUInt16, c10::kUInt32) | runtime::kFloat8,
        kEveryOp},
    Gap{"A2,A3,A5", dtype_set(c10::kShort, c10::kBFloat16), bit(ReduceOp::PRODUCT)},
    // HcclCommunicator::CheckReduceDataType.
    Gap{"910", dtype_set(c10::kShort), kEveryOp},
    Gap{"310P", dtype_set(c10::kShort),
        bit(ReduceOp::PRODUCT) | bit(ReduceOp::MIN) | bit(ReduceOp::MAX)},
    // HcclAllReduce.md, and vllm-ascend's patch_distributed.py, which works round it.
    Gap{"310P", dtype_set(c10::kLong), kEveryOp},
};

// HcclBroadcast.md, the same patch, and InternLM/lmdeploy issue 3118.
constexpr std::string_view kLacksBroadcast = "310P";

bool chip_is_in(std::string_view families) {
  return !families.empty() && chip::includes(families, *runtime::rules().chip.family);
}

const Dtype* find_dtype(c10::ScalarType dtype) {
  const auto* row = std::ranges::find(kDtypes, dtype, &Dtype::dtype);
  return row == kDtypes.end() ? nullptr : row;
}

std::string reduction_complaint(const char* call, const Dtype& dtype, const ReduceOp& op,
                                Frontend frontend) {
  if (frontend != Frontend::kNone && !chip_is_in(dtype.reduced_on)) {
    return c10::str("HCCL ", call, ": Unsupported data type ", dtype.in_torch_npu);
  }
  if (op.op_ == ReduceOp::BAND || op.op_ == ReduceOp::BOR || op.op_ == ReduceOp::BXOR) {
    return c10::str("Cannot use ReduceOp.", name_of(op), " with HCCL");
  }
  for (const Gap& gap : kGaps) {
    if (contains(gap.dtypes, dtype.dtype) && (gap.ops & bit(op.op_)) != 0 &&
        chip_is_in(gap.families)) {
      return c10::str("HCCL function error: ", call, ", error code is 5. EI0003: data type[",
                      dtype.in_hccl, "] not supported for ", name_of(op), ".");
    }
  }
  return {};
}

void check_offset(const Tensor& tensor) {
  if (tensor.storage_offset() != 0 &&
      runtime::has_internal_format(*tensor.storage().unsafeGetStorageImpl())) {
    refuse_call("collective", tensor,
                "For a tensor of internal format, it's storage_offset must be 0");
  }
}

}  // namespace

Tensor on_card(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone() && tensor.layout() == c10::kStrided,
              "Tensors must be NPU and dense, but got a ", tensor.layout(), " one on ",
              tensor.device());
  return tensor;
}

Tensor contiguous(const Tensor& tensor) {
  TORCH_CHECK(on_card(tensor).is_contiguous(tensor.suggest_memory_format()),
              "Tensors must be contiguous");
  check_offset(tensor);
  return tensor;
}

std::vector<Tensor> dense_and_alike(const std::vector<Tensor>& tensors) {
  TORCH_CHECK(!tensors.empty(), "Tensor list must be nonempty");
  for (const Tensor& tensor : tensors) {
    TORCH_CHECK(on_card(tensor).dtype() == tensors[0].dtype(), "Tensors must have identical type");
    TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
    TORCH_CHECK(tensor.device() == tensors[0].device(), "Tensors must be on same NPU device");
    check_offset(tensor);
  }
  return tensors;
}

Tensor in_memory_order(const Tensor& tensor) {
  TORCH_CHECK(on_card(tensor).is_non_overlapping_and_dense(),
              "Tensors must be contiguous. A card does not check that in this call, and silently "
              "uses the wrong elements.");
  check_offset(tensor);
  return tensor.detach().as_strided({tensor.numel()}, {1});
}

void refuse_call(const char* call, const Tensor& tensor, const std::string& reason) {
  rules::refuse(c10::str("c10d::", call), tensor.unsafeGetTensorImpl(), reason);
}

void check_movable(const char* call, const Tensor& tensor) {
  if (find_dtype(tensor.scalar_type()) == nullptr) {
    refuse_call(call, tensor,
                c10::str("Unsupported data type for HCCL process group: ", tensor.scalar_type()));
  }
}

void check_broadcast(const Tensor& tensor) {
  if (chip_is_in(kLacksBroadcast)) {
    refuse_call("broadcast", tensor,
                "HCCL function error: HcclBroadcast is not supported. Use all_gather.");
  }
}

void check_reducible(const char* call, const Tensor& tensor, const ReduceOp& op,
                     Frontend frontend) {
  TORCH_CHECK(op.op_ != ReduceOp::PREMUL_SUM || tensor.is_floating_point(),
              "PreMulSum Data type must be half, float, bfloat16 or double");
  check_movable(call, tensor);
  const bool widened = frontend == Frontend::kWidensBytesAndChecks &&
                       contains(dtype_set(c10::kBool, c10::kByte), tensor.scalar_type());
  if (const Dtype* dtype = find_dtype(widened ? c10::kInt : tensor.scalar_type())) {
    if (const auto reason = reduction_complaint(call, *dtype, op, frontend); !reason.empty()) {
      refuse_call(call, tensor, reason);
    }
  }
}

const char* name_of(const ReduceOp& op) {
  constexpr std::array kNames{"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                              "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  TORCH_CHECK(op.op_ < kNames.size(), "Unhandled ReduceOp");
  return kNames[op.op_];
}

}  // namespace npu_sim::distributed
