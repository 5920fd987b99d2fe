// Has scaled_dot_product_attention choose as it does on the CPU, so that it reaches the fused CPU
// kernel and saturates once, at its output.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include "op/registry.h"

namespace at::native {

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &_fused_sdp_choice_cpp)

}  // namespace at::native

namespace npu_sim::aten {
namespace {

const op::Kernels kKernels{op::direct("_fused_sdp_choice", at::native::_fused_sdp_choice_cpp)};

}  // namespace
}  // namespace npu_sim::aten
