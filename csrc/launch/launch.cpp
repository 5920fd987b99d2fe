#include "launch/launch.h"

#include "op/listener.h"
#include "rules/formats.h"
#include "rules/route.h"
#include "rules/steps.h"
#include "runtime/device.h"

namespace npu_sim::launch {
namespace {

using Kind = op::Spec::Kind;

std::atomic<Executor*> current_executor = &host_executor();

// Checks that the arguments are on one card, as CUDA does, and returns it.
c10::DeviceIndex card_of(const op::Spec& op, op::Values values) {
  std::optional<c10::Device> common;
  const auto require = [&](c10::Device device, size_t position) {
    common = common.value_or(device);
    TORCH_CHECK(device == *common || op.any_device,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *common, " and ", device, "! (when checking argument ", op.arguments[position].name,
                " of ", op.name, ")");
  };
  std::optional<c10::Device> requested;
  for (size_t i = 0; i < values.size(); ++i) {
    const op::Spec::Argument& argument = op.arguments[i];
    if (argument.kind == Kind::kDevice && values[i].isDevice()) {
      requested = values[i].toDevice();
    } else if (argument.holds_tensors()) {
      op::for_each_tensor(values[i], [&](const at::Tensor& tensor) {
        const bool host_scalar = argument.kind == Kind::kTensor && !argument.written &&
                                 tensor.is_cpu() && tensor.dim() == 0;
        if (op.any_device ? tensor.is_privateuseone()
                          : !host_scalar && !(argument.may_be_on_cpu && tensor.is_cpu())) {
          require(tensor.device(), i);
        }
      });
    }
  }
  const c10::Device device = common.value_or(requested.value_or(c10::kCPU));
  if (device.is_privateuseone()) {
    return common ? device.index() : runtime::checked_card(device.index());
  }
  // Only a generator, or an argument that could have been on the CPU, is on a card.
  for (size_t i = 0; i < values.size(); ++i) {
    TORCH_CHECK(!values[i].isGenerator(), "Expected a '", device.type(),
                "' device type for generator but found 'npu'");
    op::for_each_tensor(values[i], [&](const at::Tensor& tensor) { require(tensor.device(), i); });
  }
  return runtime::checked_card(-1);
}

}  // namespace

Launch::Launch(const op::Spec& spec, op::Values values, const rules::Inspection& inspection)
    : op(spec),
      arguments(values),
      rules(runtime::rules()),
      stream(runtime::Stream::current(inspection.only_card() ? *inspection.only_card()
                                                             : card_of(spec, values))),
      is_step(rules::Steps::active()),
      has_one_dtype(inspection.has_one_dtype()),
      on_chip(!rules::leaves_card(spec, values, *rules.chip.family)) {
  if (on_chip) {
    rules::check_formats(op, values, *rules.chip.family);
    inspection.enforce(op, values, rules);
  }
  for (op::Listener* listener : op::listeners()) {
    listener->on_launch(*this);
  }
}

Launch& Launch::run(KernelRef kernel) {
  current_executor.load(std::memory_order_acquire)->run(*this, kernel);
  for (op::Listener* listener : op::listeners()) {
    listener->on_finish(*this);
  }
  return *this;
}

Executor& exchange_executor(Executor& executor) { return *current_executor.exchange(&executor); }

void run_boxed(const op::Spec& op, c10::Stack& stack) {
  Launch launch(op, torch::jit::last(stack, op.arguments.size()));
  launch.run();
  for (size_t i = 0; i < launch.results.size(); ++i) {
    if (op.returned[i]) {
      launch.results[i] = launch.arguments[*op.returned[i]];
    }
  }
  torch::jit::drop(stack, op.arguments.size());
  std::ranges::move(launch.results, std::back_inserter(stack));
}

}  // namespace npu_sim::launch
