#include "bridge/arguments.h"

#include "runtime/device.h"

namespace npu_sim::bridge {
namespace {

using Kind = Plan::Kind;

bool holds_tensors(const Plan::Argument& argument) {
  return argument.kind == Kind::kTensor || argument.kind == Kind::kTensors;
}

}  // namespace

c10::DeviceIndex card_of(const Plan& plan, Arguments arguments) {
  std::optional<c10::Device> common;
  const auto require = [&](c10::Device device, size_t position) {
    common = common.value_or(device);
    TORCH_CHECK(device == *common,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *common, " and ", device, "! (when checking argument ",
                plan.op.schema().arguments()[position].name(), " of ", plan.traits.name, ")");
  };
  std::optional<c10::Device> requested;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Plan::Argument& argument = plan.arguments[i];
    if (argument.kind == Kind::kDevice && arguments[i].isDevice()) {
      requested = arguments[i].toDevice();
    } else if (holds_tensors(argument)) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        const bool host_scalar = argument.kind == Kind::kTensor && !argument.written &&
                                 tensor.is_cpu() && tensor.dim() == 0;
        if (!host_scalar && !(argument.may_be_on_cpu && tensor.is_cpu())) {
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
  for (size_t i = 0; i < arguments.size(); ++i) {
    TORCH_CHECK(!arguments[i].isGenerator(), "Expected a '", device.type(),
                "' device type for generator but found 'npu'");
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) { require(tensor.device(), i); });
  }
  return runtime::checked_card(-1);
}

policy::Inspection inspect(const Plan& plan, Arguments arguments) {
  policy::Inspection inspection;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Plan::Argument& argument = plan.arguments[i];
    if (argument.kind == Kind::kDtype && !arguments[i].isNone()) {
      inspection.add_dtype_argument(arguments[i].toScalarType());
    } else if (holds_tensors(argument)) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (tensor.is_privateuseone()) {
          inspection.add_device_tensor(tensor, argument.selector);
        } else if (!argument.selector && !plan.traits.moves) {
          inspection.add_host_scalar();
        }
      });
    }
  }
  return inspection;
}

bool computes(const Plan& plan, Arguments arguments) {
  if (plan.traits.moves) {
    return plan.accumulate && arguments[*plan.accumulate].toBool();
  }
  // A fused optimizer skips its step when the loss scaler found an overflow.
  bool skips = false;
  if (plan.found_inf) {
    for_each_tensor(arguments[*plan.found_inf],
                    [&](const at::Tensor& found) { skips = found.item<float>() == 1; });
  }
  return !skips;
}

void add_operands(policy::ResultRule& rule, const Plan& plan, Arguments arguments) {
  c10::SmallVector<const c10::StorageImpl*, 4> written_storages;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (plan.arguments[i].kind == Kind::kTensor && plan.arguments[i].written) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        written_storages.push_back(tensor.storage().unsafeGetStorageImpl());
      });
    }
  }
  // With beta = 0, addmm and its kin ignore `self`, which is often uninitialised.
  const size_t first = plan.beta && arguments[*plan.beta].toScalar().equal(0) ? 1 : 0;
  for (size_t i = first; i < arguments.size(); ++i) {
    const Plan::Argument& argument = plan.arguments[i];
    if (argument.kind == Kind::kNumber && !arguments[i].isNone()) {
      rule.add_operand(arguments[i].toScalar());
    } else if (holds_tensors(argument) && argument.read) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        const auto* storage = tensor.storage().unsafeGetStorageImpl();
        rule.add_operand(tensor, is_written(plan, arguments, i) ||
                                     std::ranges::count(written_storages, storage) != 0);
      });
    }
  }
}

}  // namespace npu_sim::bridge
