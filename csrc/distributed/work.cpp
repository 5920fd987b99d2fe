#include "distributed/work.h"

namespace npu_sim::distributed {
namespace {

class DeviceWork final : public c10d::Work {
 public:
  DeviceWork(WorkPtr host_work, std::vector<at::Tensor> results, std::function<void()> finish)
      : Work(-1, host_work->retrieveOpType()),
        host_work_(std::move(host_work)),
        outcome_(std::make_shared<Outcome>(std::move(results), std::move(finish))) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const bool completed = host_work_->wait(timeout);
    if (completed) {
      outcome_->settle();
    }
    return completed;
  }

  bool isCompleted() override {
    const bool completed = host_work_->isCompleted();
    if (completed && host_work_->isSuccess()) {
      outcome_->settle();
    }
    return completed;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return host_work_->getFuture()->then(
        [outcome = outcome_](c10::ivalue::Future& host_future) {
          host_future.value();  // Rethrows Gloo's error.
          outcome->settle();
          return c10::IValue(outcome->results);
        },
        c10::ListType::ofTensors());
  }

  bool isSuccess() const override { return host_work_->isSuccess(); }
  std::exception_ptr exception() const override { return host_work_->exception(); }
  int sourceRank() const override { return host_work_->sourceRank(); }
  std::vector<at::Tensor> result() override { return outcome_->results; }
  void abort() override { host_work_->abort(); }

 private:
  struct Outcome {
    Outcome(std::vector<at::Tensor> tensors, std::function<void()> last_step)
        : results(std::move(tensors)), finish(std::move(last_step)) {}

    void settle() {
      const std::scoped_lock lock(mutex);
      if (finish) {
        std::exchange(finish, nullptr)();
      }
    }

    std::vector<at::Tensor> results;
    std::function<void()> finish;
    std::mutex mutex;
  };

  WorkPtr host_work_;
  std::shared_ptr<Outcome> outcome_;
};

}  // namespace

WorkPtr on_device(WorkPtr host_work, std::vector<at::Tensor> results,
                  std::function<void()> finish) {
  return c10::make_intrusive<DeviceWork>(std::move(host_work), std::move(results),
                                         std::move(finish));
}

}  // namespace npu_sim::distributed
