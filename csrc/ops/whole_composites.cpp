// PyTorch decomposes these ops above autograd, but torch_npu has one kernel for each. They keep
// PyTorch's decomposition, which brings the gradient, while the rules see only the op as a whole.
#include <ATen/SequenceNumber.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include "bridge/arguments.h"
#include "bridge/registration.h"
#include "host/alias.h"
#include "host/scope.h"

namespace npu_sim::ops {
namespace {

// False for fake, batched and other wrapper tensors, whose memory is not theirs to scan.
bool all_plain(bridge::Arguments values) {
  constexpr c10::DispatchKeySet kWrappers = at::kFunctorchWrappedTensors | c10::python_ks |
                                            c10::DispatchKeySet(c10::DispatchKey::Batched);
  bool plain = true;
  for (const c10::IValue& value : values) {
    bridge::for_each_tensor(value, [&](const at::Tensor& tensor) {
      plain &= !tensor.key_set().has_any(kWrappers) && !tensor._is_zerotensor();
    });
  }
  return plain;
}

class WholeComposite final : public c10::OperatorKernel {
 public:
  explicit WholeComposite(const c10::OperatorHandle& op) : plan_(op, nullptr) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, c10::Stack* stack) {
    const c10::Stack arguments = torch::jit::last(*stack, plan_.arguments.size()).vec();
    const runtime::Rules& rules = runtime::rules();
    bridge::inspect(plan_, arguments).enforce(plan_.traits, rules);
    const uint64_t first_node = at::sequence_number::peek();
    {
      std::optional<policy::Suspension> one_kernel;
      if (all_plain(arguments)) {
        one_kernel.emplace();
      }
      op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    }
    const bridge::Arguments results = torch::jit::last(*stack, plan_.returns);
    if (!all_plain(arguments) || !all_plain(results)) {
      return;
    }
    // No list refuses the three usual dtypes, so their nodes need no mark.
    for (const c10::IValue& result : results) {
      const at::ScalarType dtype = result.toTensor().scalar_type();
      if (dtype != at::kFloat && !c10::isReducedFloatingType(dtype)) {
        policy::exempt_backward(result.toTensor(), first_node);
      }
    }
    if (policy::ResultRule::needed(rules) && !plan_.traits.moves) {
      apply_result_rule(rules, arguments, results);
    }
  }

 private:
  void apply_result_rule(const runtime::Rules& rules, bridge::Arguments arguments,
                         bridge::Arguments results) const {
    const c10::Device device = results[0].toTensor().device();
    if (!device.is_privateuseone()) {
      return;
    }
    const host::Scope scope(device.index());
    policy::ResultRule rule(plan_.traits, rules, device.index());
    for (const c10::IValue& argument : arguments) {
      bridge::for_each_tensor(argument, [&](const at::Tensor& tensor) {
        rule.add_operand(host::alias(tensor, /*written=*/false), /*overwritten=*/false);
      });
    }
    for (const c10::IValue& result : results) {
      rule.apply(host::alias(result.toTensor(), /*written=*/true));
    }
  }

  bridge::Plan plan_;
};

const bool kRegistered = [] {
  // From the `official` list of op_plugin_functions.yaml in Ascend/op-plugin (0066e6bc), less the
  // ops that only forward to another, such as matmul to mm.
  // clang-format off
  for (const char* name : {
      "isclose", "kl_div", "l1_loss", "repeat_interleave.self_int", "repeat_interleave.self_Tensor",
      "argsort", "argsort.stable", "fft_fftshift", "fft_ifftshift", "stft", "cdist", "pdist",
      "_weight_norm", "lstm.input", "lstm.data", "lstm_cell", "gru.input",
      "_scaled_dot_product_attention_math"}) {
    // clang-format on
    const c10::OperatorHandle op = bridge::find_op(name);
    for (const auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
      bridge::register_kernel(
          op, key, c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<WholeComposite>(op)));
    }
  }
  return true;
}();

}  // namespace
}  // namespace npu_sim::ops
