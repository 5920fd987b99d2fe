// The two ops behind every GradScaler.
#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include <cmath>

#include "bridge/registration.h"
#include "host/alias.h"
#include "host/scope.h"
#include "kernels/elementwise.h"
#include "policy/refusal.h"
#include "policy/result_rule.h"
#include "runtime/overflow_flag.h"

namespace npu_sim::ops {
namespace {

using at::Tensor;

void check_one_float(const Tensor& tensor, const char* name) {
  TORCH_CHECK(tensor.is_privateuseone(), name, " must be NPU-Tensor");
  TORCH_CHECK(tensor.numel() == 1, name, " must be a 1-element tensor");
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, name, " must be a float tensor");
}

void check_gradients(at::TensorList grads, c10::Device device, const policy::OpTraits& op) {
  policy::Inspection inspection;
  for (const Tensor& grad : grads) {
    TORCH_CHECK(grad.device() == device,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                device, " and ", grad.device(), "!");
    TORCH_CHECK(grad.dtype() == grads[0].dtype(), "scaled_grads must have the same dtype.");
    TORCH_CHECK(grad.is_floating_point(), "scaled_grads must be floating point, but got ",
                grad.dtype());
    at::assert_no_internal_overlap(grad);
    inspection.add_device_tensor(grad, /*selector=*/false);
  }
  inspection.enforce(op, runtime::rules());
}

void check_and_unscale(at::TensorList grads, Tensor& found_inf, const Tensor& inv_scale) {
  TORCH_WARN_ONCE("Non finite check and unscale on NPU device!");
  check_one_float(inv_scale, "inv_scale");
  check_one_float(found_inf, "found_inf");
  if (grads.empty()) {
    return;
  }
  static const policy::OpTraits op("_amp_foreach_non_finite_check_and_unscale_", true);
  check_gradients(grads, found_inf.device(), op);
  const runtime::Rules& rules = runtime::rules();
  const c10::DeviceIndex card = found_inf.device().index();
  const float factor = *inv_scale.const_data_ptr<float>();

  // Saturated gradients look finite, so in that mode the chip asks the flag and nothing else.
  bool overflowed = rules.saturate && runtime::clear_overflow_flag(card);
  if (!overflowed) {
    const host::Scope scope(card);
    for (const Tensor& grad : grads) {
      const bool finite = factor == 1 ? std::isfinite(kernels::peak_magnitude(grad))
                                      : kernels::unscale(grad, factor);
      overflowed |= !finite && !rules.saturate;
      if (rules.saturate && (!finite || std::abs(factor) > 1)) {
        policy::ResultRule rule(op, rules, card);
        rule.add_operand(finite ? factor : INFINITY);
        rule.apply(host::alias(grad, /*written=*/true));
      }
    }
  }
  if (overflowed) {
    *found_inf.mutable_data_ptr<float>() = 1;
    policy::report({.kind = policy::Event::Kind::kNonFiniteGradients, .op = op.name});
  }
}

// (scale, growth_tracker, found_inf, ...)
void update_scale(const c10::OperatorHandle& op, c10::Stack& stack) {
  const Tensor found_inf = stack[2].toTensor();
  bridge::run_cpu_kernel(op, stack);
  policy::report({.kind = policy::Event::Kind::kScaleUpdated,
                  .op = "_amp_update_scale_",
                  .count = *found_inf.const_data_ptr<float>() != 0 ? 1 : 0});
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_amp_foreach_non_finite_check_and_unscale_", check_and_unscale);
  bridge::register_host_kernel({"_amp_update_scale_"}, update_scale);
}

}  // namespace
}  // namespace npu_sim::ops
