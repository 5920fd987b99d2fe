// alias the arguments -> run the kernel -> check the results -> adopt them
#include <c10/util/ScopeExit.h>

#include "host/alias.h"
#include "host/scope.h"
#include "kernels/elementwise.h"
#include "launch/borrowed.h"
#include "launch/launch.h"
#include "rules/cube.h"
#include "rules/saturation.h"
#include "runtime/generator.h"
#include "runtime/memory/allocator.h"

namespace npu_sim::launch {
namespace {

using at::Tensor;
using Kind = op::Spec::Kind;

// Reused from call to call, so that a tiny op allocates nothing but its result.
thread_local c10::Stack spare_stack;

// Results are charged once they exist, and by then the kernel has written its arguments. So where
// the card may turn out to be full, this keeps what they held.
class Backup {
 public:
  explicit Backup(const Launch& launch) {
    if (launch.op.may_allocate_after_writing) {
      save(launch);
    }
  }

  void restore() const {
    for (const auto& [place, values] : saved_) {
      place.copy_(values);
    }
  }

 private:
  [[gnu::noinline]] void save(const Launch& launch) {
    // Generous for any result of an op that also writes.
    size_t bytes = 4 * chip::kGiB;
    op::any_tensor(launch.arguments,
                   [&](const Tensor& x) { return bytes += 8 * x.nbytes(), false; });
    if (runtime::has_room(bytes, launch.stream.card)) {
      return;
    }
    for (size_t i = 0; i < launch.arguments.size(); ++i) {
      if (launch.op.writes(i, launch.arguments)) {
        op::for_each_tensor(launch.arguments[i], [&](const Tensor& tensor) {
          const Tensor place = host::alias(tensor, /*written=*/true);
          saved_.emplace_back(place, place.clone());
        });
      }
    }
  }

  std::vector<std::pair<Tensor, Tensor>> saved_;
};

// Unlike is_contiguous(), this minds the strides of dimensions of size 1.
bool has_row_major_strides(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_nested() || tensor.layout() != at::kStrided ||
      tensor.numel() == 0) {
    return true;
  }
  int64_t expected = 1;
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  for (size_t dim = sizes.size(); dim-- != 0; expected *= sizes[dim]) {
    if (strides[dim] != expected) {
      return false;
    }
  }
  return true;
}

class HostCall {
 public:
  HostCall(Launch& launch, bool applies_rules)
      : launch_(launch), applies_rules_(applies_rules), stack_(std::move(spare_stack)) {}
  ~HostCall() {
    stack_.clear();
    spare_stack = std::move(stack_);
  }
  HostCall(const HostCall&) = delete;
  HostCall& operator=(const HostCall&) = delete;

  void run(op::Values arguments, KernelRef kernel) {
    const op::Spec& op = launch_.op;
    if (op.read_only) {
      aliases_->set_read_only();
    }
    for (size_t i = 0; i < arguments.size(); ++i) {
      push_on_host(stack_, op.arguments[i].kind, arguments[i], op.writes(i, arguments));
    }
    const auto composed = [&](const op::Args& /*args*/) {
      op::Results results;
      for (const c10::IValue& result : launch_.results) {
        push_on_host(results, Kind::kTensor, result, /*written=*/true);
      }
      return results;
    };
    op::Results results = compute(launch_.results.empty() ? kernel : KernelRef(composed));
    stack_.clear();
    if (launch_.results.empty()) {
      for (size_t i = 0; i < results.size(); ++i) {
        op.returned[i] ? void(launch_.results.emplace_back()) : push_on_card(results[i], i);
      }
    }
    if (!op.read_only) {
      aliases_->write_back();
    }
  }

 private:
  template <class Stack>
  void push_on_host(Stack& stack, Kind kind, const c10::IValue& value, bool written) {
    const auto borrow = [&](const Tensor& tensor) {
      return tensor.defined() && tensor.is_privateuseone() ? aliases_->borrow(tensor, written)
                                                           : tensor;
    };
    if (value.isTensor()) {
      stack.emplace_back(borrow(value.toTensor()));
    } else if (kind == Kind::kTensors) {
      stack.push_back(op::map_tensors(value, borrow));
    } else if (kind == Kind::kDevice) {
      stack.emplace_back(c10::Device(c10::kCPU));
    } else if (kind == Kind::kGenerator) {
      const bool given = !value.isNone() && value.toGenerator().defined();
      stack.emplace_back(runtime::next_host_generator(
          given ? value.toGenerator() : runtime::default_generator(launch_.stream.card)));
    } else {
      stack.push_back(value);
    }
  }

  op::Results compute(KernelRef kernel) {
    const op::Spec& op = launch_.op;
    const runtime::Rules& rules = launch_.rules;
    op::Args args(op, stack_, launch_.stream.card);
    if (!applies_rules_) {
      return kernel(args);
    }
    if (!op.cube_operands.empty()) {
      rules::round_cube_operands(args, rules, launch_.is_step);
    }
    if (!rules::results_are_checked(rules) || launch_.is_step || op.no_kernel ||
        (!launch_.on_chip && op::listeners().empty())) {
      return kernel(args);
    }
    // Such results are operands' values and cannot overflow, so nothing need be scanned.
    if (op.selects && launch_.has_one_dtype && op::listeners().empty()) {
      args.saturates = runtime::saturated_dtypes(*rules.chip.family);
      return kernel(args);
    }
    const bool computes = rules::computes(args);
    if (!computes && (launch_.has_one_dtype || !op.moves)) {
      return kernel(args);
    }
    rules::ResultCheck check(args, rules, launch_.on_chip);
    op::Results results = kernel(args);
    if (computes && args.may_overflow) {
      check.apply(results);
    } else if (auto cast = computes ? std::nullopt : check.apply_to_casts(results)) {
      stack_ = *std::move(cast);
      results = kernel(args);
    }
    return results;
  }

  void push_on_card(c10::IValue& result, size_t position) {
    const op::Spec& op = launch_.op;
    const auto adopt = [&](c10::IValue&& value) {
      Tensor tensor = std::move(value).toTensor();
      if (op.row_major && !has_row_major_strides(tensor) && !launch_.is_step &&
          (position == 0 || !op.record.has(op::Fact::kSavesState))) {
        tensor = tensor.is_contiguous() ? tensor.view(-1).view(tensor.sizes())
                                        : kernels::row_major_copy(tensor);
      }
      return aliases_->adopt(std::move(tensor), launch_.stream.card);
    };
    if (result.isTensor()) {
      launch_.results.emplace_back(adopt(std::move(result)));
      return;
    }
    // A host kernel's list is its own, so its tensors can be taken out to move without a copy.
    for (size_t i = 0; result.isList() && i < result.toListRef().size(); ++i) {
      if (result.toListRef()[i].isTensor()) {
        result.toList().set(i, adopt(result.toList().extract(i)));
      }
    }
    launch_.results.push_back(std::move(result));
  }

  Launch& launch_;
  bool applies_rules_;
  host::AliasLease aliases_;
  c10::Stack stack_;
};

// For a kernel that needs only the memory, and so takes the device tensors as they are.
void run_raw(Launch& launch, KernelRef kernel) {
  c10::Stack stack = std::move(spare_stack);
  const auto give_back = c10::make_scope_exit([&] {
    end_loans(stack);
    stack.clear();
    spare_stack = std::move(stack);
  });
  for (const c10::IValue& value : launch.arguments) {
    op::for_each_tensor(value, host::check_has_memory);
    value.isTensor() ? stack.emplace_back(lend(value.toTensor())) : stack.emplace_back(value);
  }
  launch.results = kernel(op::Args(launch.op, stack, launch.stream.card));
}

struct HostExecutor final : Executor {
  [[gnu::flatten]] void run(Launch& launch, KernelRef kernel) override {
    if (launch.op.raw && (launch.op.no_kernel || !rules::results_are_checked(launch.rules))) {
      return run_raw(launch, kernel);
    }
    const host::Scope scope(launch.stream.card);
    const Backup backup(launch);
    try {
      HostCall(launch, /*applies_rules=*/true).run(launch.arguments, kernel);
    } catch (const c10::OutOfMemoryError&) {
      backup.restore();
      throw;
    }
  }
};

}  // namespace

void run_unchecked(Launch& launch, op::Values arguments, KernelRef kernel) {
  const host::Scope scope(launch.stream.card);
  HostCall(launch, /*applies_rules=*/false).run(arguments, kernel);
}

Executor& host_executor() {
  static auto* const executor = new HostExecutor;
  return *executor;
}

}  // namespace npu_sim::launch
