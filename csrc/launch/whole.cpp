// Ops that PyTorch decomposes above autograd, while torch_npu has one kernel for each.
#include <ATen/SequenceNumber.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include "launch/entry.h"
#include "launch/launch.h"
#include "rules/refusal.h"
#include "rules/steps.h"

namespace npu_sim::launch {
namespace {

struct WholeEntry final : Entry {
  using Entry::Entry;

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  c10::Stack* stack) {
    const op::Spec& op = spec();
    const c10::Stack arguments = torch::jit::last(*stack, op.arguments.size()).vec();
    Launch launch(op, arguments);
    const uint64_t first_node = at::sequence_number::peek();
    std::optional<rules::Steps> one_kernel;
    if (!op::any_tensor(arguments, is_wrapper)) {
      one_kernel.emplace();
    }
    call_plainly(op, op.kernel, *stack);
    const op::Values results = torch::jit::last(*stack, op.returned.size());
    for (auto result = stack->end() - std::ssize(results);
         op.row_major && op.read_only && result != stack->end(); ++result) {
      *result = result->toTensor().contiguous();
    }
    if (!one_kernel || op::any_tensor(results, is_wrapper)) {
      return;
    }
    // No list refuses the three usual dtypes, so their nodes need no mark.
    const auto is_unusual = [](const at::Tensor& x) {
      return x.scalar_type() != at::kFloat && !c10::isReducedFloatingType(x.scalar_type());
    };
    if (op::any_tensor(results, is_unusual) || op::any_tensor(arguments, is_unusual)) {
      for (const c10::IValue& result : results) {
        rules::exempt_backward(result.toTensor(), first_node);
      }
    }
    launch.results.assign(results.begin(), results.end());
    launch.run();
  }
};

}  // namespace

bool is_wrapper(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers = at::kFunctorchWrappedTensors | c10::python_ks |
                                            c10::DispatchKeySet(c10::DispatchKey::Batched);
  return tensor.key_set().has_any(kWrappers) || tensor._is_zerotensor();
}

c10::KernelFunction make_whole_entry(const c10::OperatorHandle& op, op::Kernel kernel) {
  return c10::KernelFunction::makeFromBoxedFunctor(
      std::make_unique<WholeEntry>(op, std::move(kernel)));
}

}  // namespace npu_sim::launch
