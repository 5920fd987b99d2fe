// The kernel runs once on stand-ins for what it writes. Only it knows the chip's dtypes and
// strides.
#include "graph/rehearsal.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>

#include "host/alias.h"
#include "runtime/generator.h"
#include "runtime/streams/capture.h"

namespace npu_sim::graph {
namespace {

using at::Tensor;
using Kind = op::Spec::Kind;

bool has_shape_from_data(const launch::Launch& launch) {
  const op::Spec& op = launch.op;
  const std::string_view name = op::base_name(op.handle.schema());
  if (name == "index") {
    return op::any_tensor(launch.arguments[op.position_of("indices")], [](const Tensor& index) {
      return index.dtype() == at::kBool || index.dtype() == at::kByte;
    });
  }
  if (name == "repeat_interleave") {
    return launch.arguments[op.position_of("output_size")].isNone();
  }
  if (name == "one_hot") {
    return launch.arguments[op.position_of("num_classes")].toInt() < 0;
  }
  return op.handle.hasTag(at::Tag::dynamic_output_shape);
}

Tensor laid_out_as(const Tensor& tensor, c10::Device device) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
}

void run_on_stand_ins(launch::Launch& launch, launch::KernelRef kernel) {
  std::vector<std::pair<Tensor, Tensor>> written;
  c10::Stack stack = launch.arguments.vec();
  for (size_t i = 0; i < stack.size(); ++i) {
    if (launch.op.writes(i, launch.arguments)) {
      stack[i] = op::map_tensors(stack[i], [&](const Tensor& real) {
        return written.emplace_back(real, laid_out_as(real, real.device())).second;
      });
    } else if (launch.op.arguments[i].kind == Kind::kGenerator) {
      stack[i] = c10::IValue();
    }
  }
  at::Generator generator = runtime::default_generator(launch.stream.card);
  const auto restore =
      c10::make_scope_exit([&, offset = generator.get_offset()] { generator.set_offset(offset); });
  launch::run_unchecked(launch, stack, kernel);
  for (const auto& [real, stand_in] : written) {
    if (!real.is_same_size(stand_in)) {
      real.resize_({static_cast<int64_t>(stand_in.storage().nbytes() / stand_in.itemsize())})
          .as_strided_(stand_in.sizes(), stand_in.strides());
    }
    for (c10::IValue& result : launch.results) {
      result = result.isTensor() && result.toTensor().is_same(stand_in) ? real : result;
    }
  }
}

// For a kernel that objects to the values, which mean nothing yet. Returns whether it could.
bool infer_shapes(launch::Launch& launch) {
  c10::Stack stack;
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    const Kind kind = launch.op.arguments[i].kind;
    const auto without_values = [](const Tensor& x) {
      return x.is_cpu() ? x : laid_out_as(x, c10::kMeta);
    };
    stack.push_back(kind == Kind::kGenerator
                        ? c10::IValue()
                        : op::map_tensors(launch.arguments[i], without_values));
  }
  try {
    launch.op.handle.callBoxed(stack);
  } catch (const std::exception&) {
    return false;
  }
  const c10::Device card = launch.stream.handle().device();
  launch.results.clear();
  for (size_t i = 0; i < stack.size(); ++i) {
    launch.results.push_back(
        launch.op.returned[i] ? c10::IValue() : op::map_tensors(stack[i], [&](const Tensor& x) {
          return laid_out_as(launch.op.row_major ? x.contiguous() : x, card);
        }));
  }
  return true;
}

}  // namespace

void check_capturable(const launch::Launch& launch) {
  const op::Spec& op = launch.op;
  const char* cause = nullptr;
  if (op.handle.hasTag(at::Tag::data_dependent_output)) {
    cause = "Reading a value on the host, as ";
  } else if (has_shape_from_data(launch)) {
    cause = "Taking a shape from values, as ";
  } else if (!launch.on_chip) {
    cause = "Running on the CPU, as ";
  }
  if (cause != nullptr) {
    runtime::capture::check_can_wait(launch.stream, c10::str(cause, op.name, " does,"));
  }
}

void rehearse(launch::Launch& launch, launch::KernelRef kernel) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  try {
    run_on_stand_ins(launch, kernel);
  } catch (const c10::Error&) {
    if (!infer_shapes(launch)) {
      throw;
    }
  }
  op::any_tensor(launch.results, [&](const Tensor& result) {
    const auto shares = [&](const Tensor& argument) { return argument.is_alias_of(result); };
    if (result.has_storage() && result.storage().nbytes() != 0 && !result._is_zerotensor() &&
        !op::any_tensor(launch.arguments, shares)) {
      std::memset(result.storage().mutable_data(), 0, result.storage().nbytes());
    }
    return false;
  });
}

}  // namespace npu_sim::graph
