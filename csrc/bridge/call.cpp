#include "bridge/call.h"

#include "host/scope.h"
#include "runtime/generator.h"

namespace npu_sim::bridge {
namespace {

// Reused from call to call, so that a tiny op allocates nothing but its result.
thread_local c10::Stack spare_stack;

template <class Convert>
c10::IValue map_tensors(const c10::IValue& list, const Convert& convert) {
  const c10::impl::GenericList mapped(list.toList().elementType());
  mapped.reserve(list.toListRef().size());
  for (const c10::IValue& item : list.toListRef()) {
    mapped.push_back(item.isTensor() ? c10::IValue(convert(item.toTensor())) : item);
  }
  return mapped;
}

}  // namespace

Call::Call(const Plan& plan, Arguments arguments)
    : plan_(plan), card_(card_of(plan, arguments)), stack_(std::move(spare_stack)) {
  const runtime::Rules& rules = runtime::rules();
  const policy::Inspection inspection = inspect(plan, arguments);
  inspection.enforce(plan.traits, rules);
  policy::Observer* observer = policy::active_observer.load(std::memory_order_relaxed);
  if (observer != nullptr) {
    observer->on_op();
  }

  const host::Scope scope(card_);
  if (plan.read_only) {
    aliases_->set_read_only();
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    push_on_host(plan.arguments[i].kind, arguments[i], is_written(plan, arguments, i));
  }
  if (!policy::ResultRule::needed(rules) || !computes(plan, stack_)) {
    plan.kernel(plan.op, stack_);
  } else if (plan.traits.selects && observer == nullptr && inspection.has_one_dtype()) {
    const policy::Delegation delegation(rules);
    plan.kernel(plan.op, stack_);
  } else {
    run_under_result_rule(rules);
  }
  aliases_->write_back();
}

Call::~Call() {
  stack_.clear();
  spare_stack = std::move(stack_);
}

void Call::push_on_host(Plan::Kind kind, const c10::IValue& value, bool written) {
  const auto borrow = [&](const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_privateuseone() ? aliases_->borrow(tensor, written)
                                                         : tensor;
  };
  if (value.isTensor()) {
    stack_.emplace_back(borrow(value.toTensor()));
  } else if (kind == Plan::Kind::kTensors && !value.isNone()) {
    stack_.push_back(map_tensors(value, borrow));
  } else if (kind == Plan::Kind::kDevice) {
    stack_.emplace_back(c10::Device(c10::kCPU));
  } else if (kind == Plan::Kind::kGenerator) {
    const bool given = !value.isNone() && value.toGenerator().defined();
    stack_.emplace_back(runtime::next_host_generator(given ? value.toGenerator()
                                                           : runtime::default_generator(card_)));
  } else {
    stack_.push_back(value);
  }
}

void Call::run_under_result_rule(const runtime::Rules& rules) {
  policy::ResultRule rule(plan_.traits, rules, card_);
  // A copy, since the kernel consumes the stack.
  const c10::SmallVector<c10::IValue, 8> arguments(stack_.begin(), stack_.end());
  add_operands(rule, plan_, arguments);
  plan_.kernel(plan_.op, stack_);

  std::function<at::Tensor()> written_mask;
  if (plan_.written_mask != nullptr) {
    written_mask = [&] { return plan_.written_mask(arguments); };
  }
  // Returns that alias an argument are not results of their own.
  size_t results = 0;
  const auto apply = [&](const c10::IValue& result) {
    if (results++ == 0 || !plan_.traits.saves_for_backward) {
      for_each_tensor(result, [&](const at::Tensor& tensor) { rule.apply(tensor, written_mask); });
    }
  };
  for (size_t i = 0; i < plan_.returns; ++i) {
    if (plan_.op.schema().returns()[i].alias_info() == nullptr) {
      apply(stack_[i]);
    }
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (is_written(plan_, arguments, i)) {
      apply(arguments[i]);
    }
  }
}

c10::IValue Call::take_result(size_t position) {
  c10::IValue result = std::move(stack_[position]);
  if (result.isTensor()) {
    return aliases_->adopt(std::move(result).toTensor(), card_);
  }
  if (result.isList()) {
    // A host kernel's list is its own, so its tensors can be taken out to move without a copy.
    const c10::impl::GenericList list = result.toList();
    for (size_t i = 0; i < list.size(); ++i) {
      if (result.toListRef()[i].isTensor()) {
        list.set(i, aliases_->adopt(list.extract(i).toTensor(), card_));
      }
    }
  }
  return result;
}

void call_boxed(const Plan& plan, c10::Stack& stack) {
  const size_t count = plan.arguments.size();
  c10::SmallVector<c10::IValue, 4> results;
  {
    Call call(plan, torch::jit::last(stack, count));
    for (size_t i = 0; i < plan.returns; ++i) {
      results.push_back(call.take_result(i));
    }
  }
  torch::jit::drop(stack, count);
  std::ranges::move(results, std::back_inserter(stack));
}

}  // namespace npu_sim::bridge
