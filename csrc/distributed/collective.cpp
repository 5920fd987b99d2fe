#include "distributed/collective.h"

#include <ATen/ops/add.h>
#include <ATen/ops/bitwise_and.h>
#include <ATen/ops/bitwise_or.h>
#include <ATen/ops/bitwise_xor.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/mul.h>

#include "graph/graph.h"
#include "launch/install.h"
#include "op/listener.h"
#include "op/registry.h"

namespace npu_sim::distributed {
namespace {

using at::Tensor;
using c10d::ReduceOp;

Tensor combine(int64_t op, Tensor out, const Tensor& a, const Tensor& b) {
  switch (op) {
    case ReduceOp::PRODUCT:
      return at::mul_out(out, a, b);
    case ReduceOp::MIN:
      return at::minimum_out(out, a, b);
    case ReduceOp::MAX:
      return at::maximum_out(out, a, b);
    case ReduceOp::BAND:
      return at::bitwise_and_out(out, a, b);
    case ReduceOp::BOR:
      return at::bitwise_or_out(out, a, b);
    case ReduceOp::BXOR:
      return at::bitwise_xor_out(out, a, b);
    default:
      return at::add_out(out, a, b);
  }
}

// In the order of the ranks, so that all get the same bits.
void fold(int64_t op, const Tensor& output, const Tensors& parts) {
  const Tensor running = parts.size() > 2 ? output.new_empty(output.sizes()) : output;
  Tensor total = parts[0];
  for (size_t i = 1; i < parts.size(); ++i) {
    total = combine(op, i + 1 == parts.size() ? output : running, total, parts[i]);
  }
  output.copy_(total);
}

// The CPU has no arithmetic on uint64. As int64 it has the same sums and products, and with the
// top bit flipped the same order.
void fold_unsigned(int64_t op, const Tensor& output, Tensors parts) {
  const int64_t flip = op == ReduceOp::MIN || op == ReduceOp::MAX ? INT64_MIN : 0;
  for (Tensor& part : parts) {
    part = part.view(at::kLong).bitwise_xor(flip);
  }
  fold(op, output.view(at::kLong), parts);
  output.view(at::kLong).bitwise_xor_(flip);
}

op::Results reduce(const op::Args& args) {
  const Tensor& output = args.tensor("self");
  const int64_t op = args.integer("op");
  const double factor = args.real("factor");
  Tensors parts = args["parts"].toTensorVector();
  Tensor total = output;
  // Bytes are reduced as int32, which only an average can tell.
  if (op == ReduceOp::AVG && (output.dtype() == at::kByte || output.dtype() == at::kBool)) {
    total = output.new_empty(output.sizes(), at::kInt);
    std::ranges::transform(parts, parts.begin(), [](const Tensor& x) { return x.to(at::kInt); });
  }
  total.dtype() == at::kUInt64 ? fold_unsigned(op, total, parts) : fold(op, total, parts);
  if (op == ReduceOp::PREMUL_SUM) {
    total.mul_(factor);
  } else if (op == ReduceOp::AVG && at::isIntegralType(total.scalar_type(), true)) {
    total.div_(static_cast<int64_t>(factor), "trunc");
  } else if (op == ReduceOp::AVG) {
    total.div_(factor);
  }
  output.copy_(total);
  return {};
}

const op::Spec* exchange_op = nullptr;
const op::Spec* reduce_op = nullptr;

const op::Setup kCollectiveSetup([] {
  using launch::define_op;
  exchange_op =
      new op::Spec(define_op("npu_sim::exchange(Tensor[] sent, Tensor(a!)[] received) -> ()"),
                   nullptr, "c10d::exchange");
  reduce_op = new op::Spec(
      define_op("npu_sim::all_reduce(Tensor(a!) self, Tensor[] parts, int op, float factor) -> ()"),
      reduce, "c10d::all_reduce");
});

}  // namespace

void Collective::add_exchange(Exchange exchange, const Tensors& sent, const Tensors& received) {
  steps_.emplace_back(*exchange_op, c10::Stack{sent, received},
                      [this, exchange = std::move(exchange)](const op::Args& args) {
                        sender_ = exchange.run(*gloo_, args["sent"].toTensorVector(),
                                               args["received"].toTensorVector());
                        return op::Results();
                      });
}

void Collective::add_reduction(const Tensor& output, const Tensors& parts, ReduceOp::RedOpType op,
                               double factor) {
  steps_.emplace_back(*reduce_op, c10::Stack{output, parts, static_cast<int64_t>(op), factor},
                      reduce);
}

WorkPtr Collective::submit(runtime::Queue& queue, bool async) {
  const auto self = c10::intrusive_ptr<Collective>::reclaim_copy(this);
  if (!steps_.empty() &&
      runtime::capture::on(steps_.front().launch.stream) != runtime::capture::kNone) {
    // A replay runs the steps itself, after the calls that were made before it.
    graph::save(steps_.front().launch.stream,
                [self, earlier = queue.shared_from_this()] { earlier->drain(); });
    for (const Step& step : std::exchange(steps_, {})) {
      graph::save(step.launch, step.kernel);
    }
    complete(nullptr);
    return self;
  }
  std::vector<std::function<std::shared_ptr<void>()>> hand_overs;
  std::ranges::transform(op::listeners(), std::back_inserter(hand_overs),
                         &op::Listener::on_hand_over);
  const auto run = [self, hand_overs] {
    std::vector<std::shared_ptr<void>> taken_over;
    taken_over.reserve(hand_overs.size());
    for (const auto& take_over : hand_overs) {
      taken_over.push_back(take_over ? take_over() : nullptr);
    }
    for (Step& step : std::exchange(self->steps_, {})) {
      step.launch.run(step.kernel);
    }
  };
  queue.submit({run, [self](const std::exception_ptr& error) { self->complete(error); }},
               /*waits=*/!async);
  return self;
}

WorkPtr Collective::follow(const std::vector<WorkPtr>& parts) {
  const auto self = c10::intrusive_ptr<Collective>::reclaim_copy(this);
  struct Progress {
    std::mutex mutex;
    size_t unfinished = 0;
    std::exception_ptr error;
  };
  const auto progress = std::make_shared<Progress>();
  progress->unfinished = parts.size();
  if (parts.empty()) {
    complete(nullptr);
  }
  for (const WorkPtr& part : parts) {
    // Not by getFuture(), which would take the part's error as reported.
    dynamic_cast<Collective&>(*part).future_->addCallback(
        [self, progress](c10::ivalue::Future& future) {
          std::unique_lock lock(progress->mutex);
          progress->error = progress->error ? progress->error : future.exception_ptr();
          if (--progress->unfinished == 0) {
            lock.unlock();
            self->complete(progress->error);
          }
        });
  }
  return self;
}

void Collective::complete(const std::exception_ptr& error) {
  error ? future_->setError(error) : future_->markCompleted(results_);
  finish(error);
}

bool Collective::wait(std::chrono::milliseconds timeout) {
  try {
    return Work::wait(timeout);
  } catch (...) {
    runtime::Queue::note_reported(exception());
    throw;
  }
}

c10::intrusive_ptr<c10::ivalue::Future> Collective::getFuture() {
  future_->addCallback(
      [](c10::ivalue::Future& future) { runtime::Queue::note_reported(future.exception_ptr()); });
  return future_;
}

}  // namespace npu_sim::distributed
