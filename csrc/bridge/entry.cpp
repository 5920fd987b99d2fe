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
      const Call writing(plan(), arguments.values);
      // The written argument is the first, or for out= the last.
      return std::get<std::is_same_v<Self, Result> ? 0 : sizeof...(Rest)>(std::tie(self, rest...));
    } else if constexpr (std::is_same_v<Result, Tensor>) {
      return Call(plan(), arguments.values).take_result(0).toTensor();
    } else {
      Call call(plan(), arguments.values);
      return {call.take_result(0).toTensor(), call.take_result(1).toTensor()};
    }
  }
};

template <class Signature>
c10::KernelFunction make_unboxed(const c10::OperatorHandle& op, HostKernel kernel) {
  return c10::KernelFunction::makeFromUnboxedFunctor<false, UnboxedEntry<Signature>>(
      std::make_unique<UnboxedEntry<Signature>>(op, kernel));
}

// Tensor, Scalar, Int, Bool or List of ints; lower case if optional, and '!' for a written tensor.
char letter_of(const c10::Argument& argument) {
  const auto optional = argument.real_type()->cast<c10::OptionalType>();
  const c10::TypePtr type = optional ? optional->getElementType() : argument.real_type();
  if (argument.alias_info() != nullptr) {
    const bool tensor = type->kind() == c10::TypeKind::TensorType && !optional;
    return tensor && argument.alias_info()->isWrite() ? '!' : '?';
  }
  switch (type->kind()) {
    case c10::TypeKind::TensorType:
      return optional ? 't' : 'T';
    case c10::TypeKind::NumberType:
      return optional ? 's' : 'S';
    case c10::TypeKind::IntType:
      return optional ? 'i' : 'I';
    case c10::TypeKind::BoolType:
      return optional ? 'b' : 'B';
    case c10::TypeKind::ListType:
      return !optional && type->containedType(0)->kind() == c10::TypeKind::IntType ? 'L' : '?';
    default:
      return '?';
  }
}

// Such as "TTS:T" for add.
std::string signature_of(const c10::FunctionSchema& schema) {
  std::string signature;
  std::ranges::transform(schema.arguments(), std::back_inserter(signature), letter_of);
  signature += ':';
  std::ranges::transform(schema.returns(), std::back_inserter(signature), letter_of);
  return signature;
}

}  // namespace

c10::KernelFunction make_entry(const c10::OperatorHandle& op, HostKernel kernel) {
  using T = const Tensor&;
  using S = const Scalar&;
  using OptionalT = const std::optional<Tensor>&;
  using OptionalS = const std::optional<Scalar>&;
  using Pair = std::tuple<Tensor, Tensor>;
  static const std::unordered_map<std::string, decltype(&make_entry)> common{
      {"T:T", make_unboxed<Tensor(T)>},
      {"TT:T", make_unboxed<Tensor(T, T)>},
      {"TS:T", make_unboxed<Tensor(T, S)>},
      {"TTS:T", make_unboxed<Tensor(T, T, S)>},
      {"TTT:T", make_unboxed<Tensor(T, T, T)>},
      {"Tss:T", make_unboxed<Tensor(T, OptionalS, OptionalS)>},
      {"Ttt:T", make_unboxed<Tensor(T, OptionalT, OptionalT)>},
      {"TTTSS:T", make_unboxed<Tensor(T, T, T, S, S)>},
      {"TLB:T", make_unboxed<Tensor(T, at::IntArrayRef, bool)>},
      {"TiB:T", make_unboxed<Tensor(T, std::optional<int64_t>, bool)>},
      {"TIB:TT", make_unboxed<Pair(T, int64_t, bool)>},
      {"TiB:TT", make_unboxed<Pair(T, std::optional<int64_t>, bool)>},
      {"T!:!", make_unboxed<Tensor&(T, Tensor&)>},
      {"TT!:!", make_unboxed<Tensor&(T, T, Tensor&)>},
      {"TS!:!", make_unboxed<Tensor&(T, S, Tensor&)>},
      {"Tss!:!", make_unboxed<Tensor&(T, OptionalS, OptionalS, Tensor&)>},
      {"Ttt!:!", make_unboxed<Tensor&(T, OptionalT, OptionalT, Tensor&)>},
      {"!tt:!", make_unboxed<Tensor&(Tensor&, OptionalT, OptionalT)>},
      {"!:!", make_unboxed<Tensor&(Tensor&)>},
      {"!T:!", make_unboxed<Tensor&(Tensor&, T)>},
      {"!S:!", make_unboxed<Tensor&(Tensor&, S)>},
      {"!TS:!", make_unboxed<Tensor&(Tensor&, T, S)>},
      {"!ss:!", make_unboxed<Tensor&(Tensor&, OptionalS, OptionalS)>},
      {"!TTS:!", make_unboxed<Tensor&(Tensor&, T, T, S)>},
  };
  if (const auto found = common.find(signature_of(op.schema())); found != common.end()) {
    return found->second(op, kernel);
  }
  return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<BoxedEntry>(op, kernel));
}

}  // namespace npu_sim::bridge
