// The one path of an op on the device:
//   refuse -> alias the arguments -> run the host kernel -> apply the result rule -> adopt
#pragma once

#include "bridge/arguments.h"
#include "host/alias.h"

namespace npu_sim::bridge {

class Call {
 public:
  // `arguments` must outlive the call.
  Call(const Plan& plan, Arguments arguments);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Each result can be taken once.
  c10::IValue take_result(size_t position);

 private:
  void push_on_host(Plan::Kind kind, const c10::IValue& value, bool written);
  void run_under_result_rule(const runtime::Rules& rules);

  const Plan& plan_;
  c10::DeviceIndex card_;
  host::AliasLease aliases_;
  c10::Stack stack_;
};

// Replaces the op's arguments on the stack with its results.
void call_boxed(const Plan& plan, c10::Stack& stack);

}  // namespace npu_sim::bridge
