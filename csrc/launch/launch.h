// The one path of all work on a card: ops, copies, reads, composites and collectives.
#pragma once

#include "op/args.h"
#include "rules/refusal.h"
#include "runtime/streams/stream.h"

namespace npu_sim::launch {

using op::KernelRef;

class Launch {
 public:
  // Finds the card, refuses what the chip would, and tells the listeners. `values` must outlive
  // this.
  Launch(const op::Spec& spec, op::Values values) : Launch(spec, values, {spec, values}) {}

  // Hands the work to the executor. The kernel is the op's own unless one is given.
  Launch& run() { return run(op.kernel); }
  Launch& run(KernelRef kernel);

  const op::Spec& op;
  const op::Values arguments;
  const runtime::Rules& rules;
  const runtime::Stream& stream;
  const bool is_step;  // Of another launch, which answers to the rules for it.
  const bool has_one_dtype;
  const bool on_chip;  // A real card leaves the others to the host's CPU.

  // On the card. One that is a written argument is left None. A composite, whose steps have already
  // run, fills these in before run(), and its kernel is then not called.
  op::Results results;

 private:
  Launch(const op::Spec& spec, op::Values values, const rules::Inspection& inspection);
};

// Decides what it means to run a launch.
class Executor {
 public:
  virtual ~Executor() = default;
  virtual void run(Launch& launch, KernelRef kernel) = 0;
};

// Computes at once, on the host's CPU.
Executor& host_executor();

// As the host executor, but on other arguments, and with no saturation and no finding.
void run_unchecked(Launch& launch, op::Values arguments, KernelRef kernel);

// For every thread. Returns the one that it replaces.
Executor& exchange_executor(Executor& executor);

// Replaces the op's arguments on the stack with its results.
void run_boxed(const op::Spec& op, c10::Stack& stack);

}  // namespace npu_sim::launch
