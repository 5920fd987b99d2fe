// Boxing a tensor that Python also holds takes the GIL twice, which is most of the bridge's cost on
// a tiny op. So ops with a common signature enter unboxed, and their tensors are only borrowed.
#include "bridge/entry.h"

#include "bridge/call.h"

namespace npu_sim::bridge {
namespace {

using at::Scalar;
using at::Tensor;

class Entry : public c10::OperatorKernel {
 public:
  Entry(c10::OperatorHandle op, HostKernel kernel) : op_(std::move(op)), kernel_(kernel) {}

 protected:
  // Built at the first call, since most of the thousand ops are never called.
  const Plan& plan() {
    const Plan* plan = plan_.load(std::memory_order_acquire);
    if (plan == nullptr) {
      auto built = std::make_unique<const Plan>(op_, kernel_);
      return plan_.compare_exchange_strong(plan, built.get()) ? *built.release() : *plan;
    }
    return *plan;
  }

 private:
  c10::OperatorHandle op_;
  HostKernel kernel_;
  std::atomic<const Plan*> plan_ = nullptr;
};

struct BoxedEntry final : Entry {
  using Entry::Entry;

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  c10::Stack* stack) {
    call_boxed(plan(), *stack);
  }
};

// Holds tensors without counting a reference to them.
template <size_t kCount>
struct BorrowedArguments {
  std::array<c10::IValue, kCount> values;

  ~BorrowedArguments() {
    for (c10::IValue& value : values) {
      if (value.isTensor()) {
        std::move(value).toTensor().unsafeReleaseTensorImpl();
      }
    }
  }
};

template <class Argument>
c10::IValue borrow(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, Tensor>) {
    return Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(
        argument.unsafeGetTensorImpl()));
  } else if constexpr (std::is_same_v<Argument, std::optional<Tensor>>) {
    return argument ? borrow(*argument) : c10::IValue();
  } else {
    return argument;
  }
}

template <class Signature>
struct UnboxedEntry;

template <class Result, class Self, class... Rest>
struct UnboxedEntry<Result(Self, Rest...)> final : Entry {
  using Entry::Entry;

  Result operator()(Self self, Rest... rest) {
    const BorrowedArguments<1 + sizeof...(Rest)> arguments{{borrow(self), borrow(rest)...}};
    if constexpr (std::is_reference_v<Result>) {
      const Call in_place(plan(), arguments.values);
      return self;
    } else {
      return Call(plan(), arguments.values).take_result(0).toTensor();
    }
  }
};

template <class Signature>
c10::KernelFunction make_unboxed(const c10::OperatorHandle& op, HostKernel kernel) {
  return c10::KernelFunction::makeFromUnboxedFunctor<false, UnboxedEntry<Signature>>(
      std::make_unique<UnboxedEntry<Signature>>(op, kernel));
}

// One letter per argument: Tensor, Scalar, their optional forms in lower case, and '?' for others.
std::string signature_of(const c10::FunctionSchema& schema) {
  std::string signature;
  for (const c10::Argument& argument : schema.arguments()) {
    const auto optional = argument.real_type()->cast<c10::OptionalType>();
    const auto kind = (optional ? optional->getElementType() : argument.real_type())->kind();
    if (argument.alias_info() != nullptr) {
      signature += '!';
    } else if (kind == c10::TypeKind::TensorType) {
      signature += optional ? 't' : 'T';
    } else if (kind == c10::TypeKind::NumberType) {
      signature += optional ? 's' : 'S';
    } else {
      signature += '?';
    }
  }
  const bool returns_tensor = schema.returns().size() == 1 &&
                              schema.returns()[0].type()->kind() == c10::TypeKind::TensorType;
  const bool in_place = returns_tensor && schema.returns()[0].alias_info() != nullptr;
  return returns_tensor && in_place == signature.starts_with('!') ? signature : "";
}

}  // namespace

c10::KernelFunction make_entry(const c10::OperatorHandle& op, HostKernel kernel) {
  using T = const Tensor&;
  using S = const Scalar&;
  using OptionalT = const std::optional<Tensor>&;
  using OptionalS = const std::optional<Scalar>&;
  static const std::unordered_map<std::string, decltype(&make_entry)> common{
      {"T", make_unboxed<Tensor(T)>},
      {"TT", make_unboxed<Tensor(T, T)>},
      {"TS", make_unboxed<Tensor(T, S)>},
      {"TTS", make_unboxed<Tensor(T, T, S)>},
      {"TTT", make_unboxed<Tensor(T, T, T)>},
      {"Tss", make_unboxed<Tensor(T, OptionalS, OptionalS)>},
      {"Ttt", make_unboxed<Tensor(T, OptionalT, OptionalT)>},
      {"TTTSS", make_unboxed<Tensor(T, T, T, S, S)>},
      {"!", make_unboxed<Tensor&(Tensor&)>},
      {"!T", make_unboxed<Tensor&(Tensor&, T)>},
      {"!S", make_unboxed<Tensor&(Tensor&, S)>},
      {"!TS", make_unboxed<Tensor&(Tensor&, T, S)>},
      {"!ss", make_unboxed<Tensor&(Tensor&, OptionalS, OptionalS)>},
      {"!TTS", make_unboxed<Tensor&(Tensor&, T, T, S)>},
  };
  if (const auto found = common.find(signature_of(op.schema())); found != common.end()) {
    return found->second(op, kernel);
  }
  return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<BoxedEntry>(op, kernel));
}

}  // namespace npu_sim::bridge
