#include "launch/entry.h"

#include "launch/borrowed.h"
#include "launch/launch.h"

namespace npu_sim::launch {
namespace {

using at::Scalar;
using at::Tensor;
using Pair = std::tuple<Tensor, Tensor>;

struct BoxedEntry final : Entry {
  using Entry::Entry;

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  c10::Stack* stack) {
    run_boxed(spec(), *stack);
  }
};

struct PlainEntry final : Entry {
  using Entry::Entry;

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  c10::Stack* stack) {
    call_plainly(spec(), spec().kernel, *stack);
  }
};

bool is_same_type(const c10::Type& a, const c10::Type& b) {
  return a.kind() == b.kind() &&
         std::ranges::equal(a.containedTypes(), b.containedTypes(),
                            [](const auto& x, const auto& y) { return is_same_type(*x, *y); });
}

template <class Type>
bool has_type(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return (std::is_same_v<Type, Tensor&> ? alias != nullptr && alias->isWrite()
                                        : alias == nullptr) &&
         is_same_type(*argument.real_type(), *c10::getTypePtrCopy<std::decay_t<Type>>());
}

template <class... Types>
bool have_types(const std::vector<c10::Argument>& arguments) {
  auto next = arguments.begin();
  return arguments.size() == sizeof...(Types) && (has_type<Types>(*next++) && ...);
}

// Ops with a common signature enter unboxed, so that their tensors are only borrowed.
template <class Signature>
struct UnboxedEntry;

template <class Result, class Self, class... Rest>
struct UnboxedEntry<Result(Self, Rest...)> final : Entry {
  using Entry::Entry;

  static bool fits(const c10::FunctionSchema& schema) {
    if constexpr (std::is_same_v<Result, Pair>) {
      return have_types<Self, Rest...>(schema.arguments()) &&
             have_types<Tensor, Tensor>(schema.returns());
    } else {
      return have_types<Self, Rest...>(schema.arguments()) && have_types<Result>(schema.returns());
    }
  }

  Result operator()(Self self, Rest... rest) {
    const Borrowed<1 + sizeof...(Rest)> arguments(self, rest...);
    Launch launch(spec(), arguments.values);
    launch.run();
    if constexpr (std::is_reference_v<Result>) {
      // The written argument is the first, or for out= the last.
      return std::get<std::is_same_v<Self, Result> ? 0 : sizeof...(Rest)>(std::tie(self, rest...));
    } else if constexpr (std::is_same_v<Result, Pair>) {
      return {std::move(launch.results[0]).toTensor(), std::move(launch.results[1]).toTensor()};
    } else {
      return std::move(launch.results[0]).template to<Result>();
    }
  }
};

template <class Signature, class... Others>
c10::KernelFunction first_that_fits(const c10::OperatorHandle& op, op::Kernel& kernel) {
  using Unboxed = UnboxedEntry<Signature>;
  if (Unboxed::fits(op.schema())) {
    return c10::KernelFunction::makeFromUnboxedFunctor<false, Unboxed>(
        std::make_unique<Unboxed>(op, std::move(kernel)));
  }
  if constexpr (sizeof...(Others) != 0) {
    return first_that_fits<Others...>(op, kernel);
  } else {
    return c10::KernelFunction::makeFromBoxedFunctor(
        std::make_unique<BoxedEntry>(op, std::move(kernel)));
  }
}

}  // namespace

const op::Spec& Entry::build_spec() {
  auto built = std::make_unique<const op::Spec>(op_, kernel_);
  const op::Spec* known = nullptr;
  return spec_.compare_exchange_strong(known, built.get()) ? *built.release() : *known;
}

c10::KernelFunction make_entry(const c10::OperatorHandle& op, op::Kernel kernel) {
  using T = const Tensor&;
  using S = const Scalar&;
  using Out = Tensor&;
  using MaybeT = const std::optional<Tensor>&;
  using MaybeS = const std::optional<Scalar>&;
  using Dim = std::optional<int64_t>;
  // clang-format off
  return first_that_fits<
      Tensor(T), Tensor(T, T), Tensor(T, S), Tensor(T, T, S), Tensor(T, T, T),
      Tensor(T, MaybeS, MaybeS), Tensor(T, MaybeT, MaybeT), Tensor(T, T, T, S, S),
      Tensor(T, at::IntArrayRef, bool), Tensor(T, Dim, bool), Scalar(T),
      Pair(T, int64_t, bool), Pair(T, Dim, bool),
      Out(T, Out), Out(T, T, Out), Out(T, S, Out), Out(T, MaybeS, MaybeS, Out), Out(T, MaybeT, MaybeT, Out),
      Out(Out), Out(Out, T), Out(Out, S), Out(Out, T, S), Out(Out, T, T, S),
      Out(Out, MaybeS, MaybeS), Out(Out, MaybeT, MaybeT)>(op, kernel);
  // clang-format on
}

c10::KernelFunction make_plain_entry(const c10::OperatorHandle& op, op::Kernel kernel) {
  return c10::KernelFunction::makeFromBoxedFunctor(
      std::make_unique<PlainEntry>(op, std::move(kernel)));
}

void call_plainly(const op::Spec& op, const op::Kernel& kernel, c10::Stack& stack) {
  c10::Stack values = torch::jit::pop(stack, op.arguments.size());
  const op::Args args(op, values, /*index=*/-1);
  std::ranges::move(kernel(args), std::back_inserter(stack));
}

}  // namespace npu_sim::launch
