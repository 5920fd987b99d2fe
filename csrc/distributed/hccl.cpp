#include "distributed/hccl.h"

#include <ATen/ops/empty.h>

#include <map>
#include <numeric>

#include "compat/distributed.h"
#include "distributed/collective.h"
#include "host/scope.h"
#include "runtime/fork_safe_mutex.h"

namespace npu_sim::distributed {
namespace {

using at::Tensor;
using c10d::OpType;
using c10d::ReduceOp;
using runtime::Queue;
using TensorLists = std::vector<Tensors>;

constexpr int kCollectiveTag = INT32_MAX;

// From this size on, among three ranks or more, it pays for each to reduce only its own share.
constexpr size_t kSharedReductionBytes = size_t{1} << 16;

Tensor on_card(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone(), "hccl expects npu tensors, but got one on ",
              tensor.device());
  return tensor;
}

Tensor contiguous(const Tensor& tensor) {
  TORCH_CHECK(on_card(tensor).is_contiguous(tensor.suggest_memory_format()),
              "Tensors must be contiguous");
  return tensor;
}

Tensor flat(const Tensor& tensor) {
  return contiguous(tensor).detach().as_strided({tensor.numel()}, {1});
}

Tensor only(const Tensors& tensors) {
  TORCH_CHECK(tensors.size() == 1, "hccl takes one tensor per call, but got ", tensors.size());
  return on_card(tensors[0]);
}

std::string reduction_name(const char* collective, const ReduceOp& op, const Tensor& values) {
  constexpr std::array kNames{"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"};
  TORCH_CHECK_NOT_IMPLEMENTED(op.op_ < kNames.size(), "hccl: PREMUL_SUM is not simulated.");
  TORCH_CHECK(op.op_ != ReduceOp::AVG || values.is_floating_point(),
              "ReduceOp.AVG needs a floating point tensor");
  TORCH_CHECK(op.op_ < ReduceOp::BAND || !values.is_floating_point(), "Cannot use ReduceOp.",
              kNames[op.op_], " with non-integral dtype");
  return c10::str(collective, "(", kNames[op.op_], ")");
}

std::vector<std::weak_ptr<Queue>>& all_collective_queues() {
  static auto* const queues = new std::vector<std::weak_ptr<Queue>>;
  return *queues;
}

class Hccl final : public compat::BackendOnGloo {
 public:
  explicit Hccl(c10::intrusive_ptr<Backend> gloo) : BackendOnGloo(std::move(gloo)) {
    const std::scoped_lock lock(runtime::fork_safe_mutex<Hccl>());
    std::erase_if(all_collective_queues(), std::mem_fn(&std::weak_ptr<Queue>::expired));
    all_collective_queues().push_back(queue_);
  }

  // NOLINTNEXTLINE(readability-const-return-type): the base class's signature.
  const std::string getBackendName() const override { return "hccl"; }
  void abort() override { gloo_->abort(); }
  void shutdown() override {
    queue_->drain();
    gloo_->shutdown();
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return move(OpType::BARRIER, "barrier", options, nothing(), nothing(), {});
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const Tensor tensor = contiguous(only(tensors));
    return move(OpType::BROADCAST, c10::str("broadcast from rank ", options.rootRank), options,
                options.rootRank == rank_ ? Tensors(size_, tensor) : nothing(),
                at_rank(options.rootRank, tensor), tensors);
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return move(OpType::ALLGATHER, "all_gather", options, Tensors(size_, contiguous(only(inputs))),
                per_rank(outputs), outputs[0]);
  }

  WorkPtr NPU_SIM_ALL_GATHER_SINGLE(Tensor& output, Tensor& input,
                                    const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return NPU_SIM_ALL_GATHER_SINGLE_COALESCED(outputs, inputs, options);
  }

  WorkPtr NPU_SIM_ALL_GATHER_SINGLE_COALESCED(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) override {
    const auto work = start(OpType::_ALLGATHER_BASE, outputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      TORCH_CHECK(outputs.at(i).numel() == inputs[i].numel() * size_ &&
                      outputs[i].dtype() == inputs[i].dtype(),
                  "The output of all_gather_into_tensor must have the input's dtype, and its size "
                  "times the world size");
      work->add_exchange(with_all("all_gather_into_tensor", options),
                         Tensors(size_, contiguous(inputs[i])),
                         flat(outputs[i]).tensor_split(size_));
    }
    return work->submit(*queue_, compat::is_async(options));
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    const bool is_root = options.rootRank == rank_;
    return move(OpType::GATHER, c10::str("gather to rank ", options.rootRank), options,
                at_rank(options.rootRank, only(inputs)), is_root ? per_rank(outputs) : nothing(),
                outputs.empty() ? Tensors() : outputs[0]);
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override {
    return move(OpType::SCATTER, c10::str("scatter from rank ", options.rootRank), options,
                options.rootRank == rank_ ? per_rank(inputs) : nothing(),
                at_rank(options.rootRank, only(outputs)), outputs);
  }

  WorkPtr NPU_SIM_ALL_TO_ALL_SINGLE(Tensor& output, Tensor& input,
                                    std::vector<int64_t>& output_splits,
                                    std::vector<int64_t>& input_splits,
                                    const c10d::AllToAllOptions& options) override {
    const auto split = [&](const Tensor& tensor, const std::vector<int64_t>& sizes) {
      c10d::checkSplitSizes(sizes, on_card(tensor), size_);
      return sizes.empty() ? tensor.detach().tensor_split(size_)
                           : tensor.detach().split_with_sizes(sizes);
    };
    return move(OpType::ALLTOALL_BASE, "all_to_all_single", options, split(input, input_splits),
                split(output, output_splits), {output});
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return move(OpType::ALLTOALL, "all_to_all", options, per_rank({inputs}), per_rank({outputs}),
                outputs);
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const auto work = start(OpType::ALLREDUCE, tensors);
    for (const Tensor& tensor : tensors) {
      const Tensor values = flat(tensor);
      const Exchange exchange = with_all(
          c10::str(reduction_name("all_reduce", options.reduceOp, values), " of ", values.numel()),
          options);
      // A saturated share would not tell the other ranks to set their overflow flags.
      if (size_ <= 2 || values.nbytes() < kSharedReductionBytes || runtime::rules().saturate) {
        add_reduction(*work, exchange, Tensors(size_, values), values, options.reduceOp);
      } else {
        const Tensors shares = values.tensor_split(size_);
        add_reduction(*work, exchange, shares, shares[rank_], options.reduceOp);
        work->add_exchange(exchange, Tensors(size_, shares[rank_]), shares);
      }
    }
    return work->submit(*queue_, compat::is_async(options));
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const Tensor values = flat(only(tensors));
    const Tensors sent = at_rank(options.rootRank, values);
    const auto work = start(OpType::REDUCE, tensors);
    add_reduction(*work,
                  with_all(c10::str(reduction_name("reduce", options.reduceOp, values), " to rank ",
                                    options.rootRank),
                           options),
                  sent, options.rootRank == rank_ ? values : values.new_empty({0}),
                  options.reduceOp);
    return work->submit(*queue_, compat::is_async(options));
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    Tensors shares = per_rank(inputs);
    std::ranges::transform(shares, shares.begin(),
                           [](const Tensor& share) { return share.detach().reshape(-1); });
    return reduce_shares({only(outputs)}, {shares}, options);
  }

  WorkPtr NPU_SIM_REDUCE_SCATTER_SINGLE(Tensor& output, Tensor& input,
                                        const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return NPU_SIM_REDUCE_SCATTER_SINGLE_COALESCED(outputs, inputs, options);
  }

  WorkPtr NPU_SIM_REDUCE_SCATTER_SINGLE_COALESCED(
      Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) override {
    TensorLists shares;
    for (const Tensor& input : inputs) {
      TORCH_CHECK(input.numel() % size_ == 0, "The input of reduce_scatter has ", input.numel(),
                  " elements, which ", size_, " ranks cannot share equally");
      shares.push_back(flat(input).tensor_split(size_));
    }
    return reduce_shares(outputs, shares, options);
  }

  WorkPtr send(Tensors& tensors, int rank, int tag) override {
    return with_one(OpType::SEND, tensors, rank, tag);
  }
  WorkPtr recv(Tensors& tensors, int rank, int tag) override {
    return with_one(OpType::RECV, tensors, rank, tag);
  }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return with_one(OpType::RECVANYSOURCE, tensors, kAnyRank, tag);
  }

 private:
  c10::intrusive_ptr<Collective> start(OpType type, const Tensors& results) const {
    return c10::make_intrusive<Collective>(gloo_, type, results);
  }

  template <class CallOptions>
  Exchange with_all(std::string purpose, const CallOptions& options) const {
    std::vector<int> peers(size_);
    std::iota(peers.begin(), peers.end(), 0);
    return {std::move(purpose), std::move(peers), kCollectiveTag, options.timeout};
  }

  Tensors nothing() const { return Tensors(size_, at::empty({0})); }

  Tensors at_rank(int64_t rank, const Tensor& tensor) const {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "Invalid root rank: ", rank);
    Tensors tensors = nothing();
    tensors[rank] = tensor;
    return tensors;
  }

  Tensors per_rank(const TensorLists& lists) const {
    TORCH_CHECK(lists.size() == 1 && std::ssize(lists[0]) == size_, "hccl needs a list of ", size_,
                " tensors, one per rank");
    std::ranges::for_each(lists[0], on_card);
    return lists[0];
  }

  template <class CallOptions>
  WorkPtr move(OpType type, std::string purpose, const CallOptions& options, const Tensors& sent,
               const Tensors& received, const Tensors& results) {
    const auto work = start(type, results);
    work->add_exchange(with_all(std::move(purpose), options), sent, received);
    return work->submit(*queue_, compat::is_async(options));
  }

  // Sends each rank its share, and reduces those of this rank into `output`.
  void add_reduction(Collective& work, const Exchange& exchange, const Tensors& shares,
                     const Tensor& output, const ReduceOp& op) const {
    const host::Scope from_the_pool(output.device().index());
    Tensors parts;
    for (int rank = 0; rank < size_; ++rank) {
      parts.push_back(rank == rank_ ? shares[rank]
                                    : at::empty({output.numel()}, output.scalar_type()));
    }
    work.add_exchange(exchange, shares, parts);
    work.add_reduction(output, output.numel() == 0 ? Tensors{output} : parts, op);
  }

  WorkPtr reduce_shares(const Tensors& outputs, const TensorLists& shares,
                        const c10d::ReduceScatterOptions& options) {
    const auto work = start(OpType::REDUCE_SCATTER, outputs);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Tensor& own = shares.at(i)[rank_];
      TORCH_CHECK(own.numel() == outputs[i].numel() && own.dtype() == outputs[i].dtype(),
                  "The output of reduce_scatter must match this rank's share in size and dtype");
      add_reduction(*work,
                    with_all(reduction_name("reduce_scatter", options.reduceOp, own), options),
                    shares[i], flat(outputs[i]), options.reduceOp);
    }
    return work->submit(*queue_, compat::is_async(options));
  }

  // Only messages of one direction, peer and tag wait for each other.
  WorkPtr with_one(OpType type, const Tensors& tensors, int peer, int tag) {
    TORCH_CHECK_VALUE(peer != rank_, "hccl cannot send to or receive from the rank itself");
    TORCH_CHECK_VALUE(tag >= 0 && tag != kCollectiveTag, "Invalid tag: ", tag);
    const Tensors own{contiguous(only(tensors))};
    const auto work = start(type, tensors);
    work->add_exchange({"send", {peer}, tag, kNoTimeout}, type == OpType::SEND ? own : Tensors(),
                       type == OpType::SEND ? Tensors() : own);
    std::shared_ptr<Queue> queue;
    {
      const std::scoped_lock lock(runtime::fork_safe_mutex<Hccl>());
      std::erase_if(channels_, [](const auto& channel) { return channel.second.expired(); });
      std::weak_ptr<Queue>& channel = channels_[{type, peer, tag}];
      queue = channel.lock();
      channel = queue = queue ? queue : std::make_shared<Queue>();
    }
    return work->submit(*queue, /*async=*/true);
  }

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::map<std::tuple<OpType, int, int>, std::weak_ptr<Queue>> channels_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_hccl_backend(c10::intrusive_ptr<c10d::Backend> gloo) {
  return c10::make_intrusive<Hccl>(std::move(gloo));
}

void finish_collectives() {
  for (const std::weak_ptr<Queue>& group : std::vector(all_collective_queues())) {
    if (const auto queue = group.lock()) {
      queue->drain();
    }
  }
  Queue::stop_all();
}

}  // namespace npu_sim::distributed
