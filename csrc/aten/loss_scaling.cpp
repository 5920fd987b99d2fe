// The two ops behind every GradScaler.
#include <ATen/MemoryOverlap.h>

#include <cmath>

#include "kernels/elementwise.h"
#include "launch/borrowed.h"
#include "launch/launch.h"
#include "op/listener.h"
#include "op/registry.h"
#include "runtime/overflow_flag.h"

namespace npu_sim::aten {
namespace {

using at::Tensor;

constexpr const char* kUnscale = "_amp_foreach_non_finite_check_and_unscale_";

void check_one_float(const Tensor& tensor, const char* name) {
  TORCH_CHECK(tensor.is_privateuseone(), name, " must be NPU-Tensor");
  TORCH_CHECK(tensor.numel() == 1, name, " must be a 1-element tensor");
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, name, " must be a float tensor");
}

op::Results unscale(const op::Args& args) {
  const op::Values grads = args["self"].toListRef();
  for (const c10::IValue& item : grads) {
    const Tensor& grad = item.toTensor();
    TORCH_CHECK(grad.dtype() == grads[0].toTensor().dtype(),
                "scaled_grads must have the same dtype.");
    TORCH_CHECK(grad.is_floating_point(), "scaled_grads must be floating point, but got ",
                grad.dtype());
    at::assert_no_internal_overlap(grad);
  }
  const bool saturates = runtime::rules().saturate;
  const float factor = *args.tensor("inv_scale").const_data_ptr<float>();

  // Saturated gradients look finite, so in that mode the chip asks the flag and nothing else.
  const bool flagged = saturates && runtime::clear_overflow_flag(args.card);
  bool finite = true;
  for (size_t i = 0; !flagged && i < grads.size(); ++i) {
    finite &= factor == 1 ? std::isfinite(kernels::peak_magnitude(grads[i].toTensor()))
                          : kernels::unscale(grads[i].toTensor(), factor);
  }
  args.may_overflow = !flagged && (!finite || !(std::abs(factor) <= 1));
  if (saturates ? flagged : !finite) {
    *args.tensor("found_inf").mutable_data_ptr<float>() = 1;
    op::report({.kind = op::Finding::Kind::kNonFiniteGradients, .op = args.op.name});
  }
  return {};
}

void check_and_unscale(at::TensorList grads, Tensor& found_inf, const Tensor& inv_scale) {
  TORCH_WARN_ONCE("Non finite check and unscale on NPU device!");
  check_one_float(inv_scale, "inv_scale");
  check_one_float(found_inf, "found_inf");
  static const auto* const spec = new op::Spec(op::find_op(kUnscale), unscale);
  if (!grads.empty()) {
    const launch::Borrowed<3> arguments(grads, found_inf, inv_scale);
    launch::Launch(*spec, arguments.values).run();
  }
}

op::Results update_scale(const op::Args& args) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): run_on_cpu uses up the arguments.
  const Tensor found_inf = args.tensor("found_inf");
  op::Results results = args.run_on_cpu();
  op::report({.kind = op::Finding::Kind::kScaleUpdated,
              .op = args.op.name,
              .count = *found_inf.const_data_ptr<float>() != 0 ? 1 : 0});
  return results;
}

const op::Kernels kLossScalingKernels{op::direct(kUnscale, check_and_unscale),
                                      {"_amp_update_scale", update_scale}};

}  // namespace
}  // namespace npu_sim::aten
