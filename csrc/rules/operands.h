// What an op was given, to tell an overflow from an Inf or NaN that the op only passed on.
#pragma once

#include "op/args.h"
#include "rules/elements.h"

namespace npu_sim::rules {

// A result, or a written argument.
struct Output {
  at::Tensor tensor;
  int64_t item = -1;  // Its place in a list, if it is in one.
};
using Outputs = c10::SmallVector<Output, 4>;

Outputs outputs_of(const op::Spec& op, op::Values arguments, op::Values results);

// Why elements of an output are no overflow. Each tensor broadcasts to the output.
struct Excuse {
  bool everywhere = false;
  c10::SmallVector<at::Tensor, 2> operands;  // Where one of these is special.
  at::Tensor cured;                          // Where the output is finite without special operands.
};

class Operands {
 public:
  // Inf and NaN, or values low enough to be a mask.
  enum class Special : uint8_t { kNonFinite, kMask };

  // Before the kernel runs, since it may destroy the evidence. Ranges are kept only if `traced`.
  Operands(const op::Args& args, bool traced);

  [[nodiscard]] op::Values arguments() const { return arguments_; }
  [[nodiscard]] Excuse excuse(Special special, const Outputs& outputs, size_t which);
  [[nodiscard]] bool any_as_low_as(double value);
  [[nodiscard]] std::optional<kernels::Range> finite_range();

 private:
  struct Operand {
    size_t position;
    int64_t item;
    at::Tensor tensor;  // As it was. Undefined for a number, or if it was overwritten and ordinary.
    std::optional<kernels::Range> known_range;
    bool is_number = false;

    const kernels::Range& range();
    bool is(Special special);
  };

  std::vector<Operand>& list();
  c10::Stack with_stand_ins(Special special, double stand_in);
  const std::vector<at::Tensor>& cured(Special special, const Outputs& outputs);

  const op::Spec& op_;
  c10::DeviceIndex card_;
  c10::SmallVector<c10::IValue, 8> arguments_;
  std::optional<std::vector<Operand>> list_;
  std::array<std::vector<at::Tensor>, 2> cured_;
};

}  // namespace npu_sim::rules
