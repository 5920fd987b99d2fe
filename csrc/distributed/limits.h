// What hccl demands of a call's tensors. docs/distributed.md lists the rules.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

namespace npu_sim::distributed {

// These return their argument. Bad strides fail with NCCL too, so `strict` does not lift that.
at::Tensor on_card(const at::Tensor& tensor);
at::Tensor contiguous(const at::Tensor& tensor);
std::vector<at::Tensor> dense_and_alike(const std::vector<at::Tensor>& tensors);

// Hccl sees an address and a count, so it takes elements in the order of memory.
at::Tensor in_memory_order(const at::Tensor& tensor);

// Below, `call` is torch_npu's name for the collective.
void refuse_call(const char* call, const at::Tensor& tensor, const std::string& reason);
void check_movable(const char* call, const at::Tensor& tensor);
void check_broadcast(const at::Tensor& tensor);

// What torch_npu does with a reduction's dtype before hccl gets it.
enum class Frontend : uint8_t { kChecks, kWidensBytesAndChecks, kNone };
void check_reducible(const char* call, const at::Tensor& tensor, const c10d::ReduceOp& op,
                     Frontend frontend);

const char* name_of(const c10d::ReduceOp& op);

}  // namespace npu_sim::distributed
