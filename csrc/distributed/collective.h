// One call of the backend: launches that are admitted at once, and run when their turn comes.
#pragma once

#include <list>

#include "distributed/exchange.h"
#include "launch/launch.h"
#include "runtime/streams/queue.h"

namespace npu_sim::distributed {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class Collective final : public c10d::Work {
 public:
  Collective(c10::intrusive_ptr<c10d::Backend> gloo, c10d::OpType type, Tensors results)
      : Work(gloo->getRank(), type), gloo_(std::move(gloo)), results_(std::move(results)) {}

  void add_exchange(Exchange exchange, const Tensors& sent, const Tensors& received);

  // `parts` may include `output`, and host tensors that an earlier exchange fills.
  // AVG divides their sum by `factor`, and PREMUL_SUM multiplies it.
  void add_reduction(const at::Tensor& output, const Tensors& parts, c10d::ReduceOp::RedOpType op,
                     double factor = 1);

  WorkPtr submit(runtime::Queue& queue, bool async);

  // In place of submit(): this finishes when all of `parts` have, with their first error.
  WorkPtr follow(const std::vector<WorkPtr>& parts);

  bool wait(std::chrono::milliseconds timeout) override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  Tensors result() override { return results_; }
  int sourceRank() const override { return sender_; }
  void abort() override { gloo_->abort(); }

 private:
  struct Step {
    Step(const op::Spec& op, c10::Stack values, op::Kernel own)
        : arguments(std::move(values)), launch(op, arguments), kernel(std::move(own)) {}

    c10::Stack arguments;
    launch::Launch launch;
    op::Kernel kernel;
  };

  void complete(const std::exception_ptr& error);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  Tensors results_;
  std::list<Step> steps_;
  std::atomic<int> sender_ = kAnyRank;
  c10::intrusive_ptr<c10::ivalue::Future> future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
};

}  // namespace npu_sim::distributed
