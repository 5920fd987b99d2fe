// The "hccl" backend, which torch_npu calls ProcessGroupHCCL.
#pragma once

#include "compat/distributed.h"
#include "distributed/batch.h"
#include "distributed/communicator.h"

namespace npu_sim::distributed {

struct HcclOptions final : c10d::Backend::Options {
  HcclOptions() : Options("hccl") {}

  std::chrono::milliseconds op_timeout{10'000};
  bool is_high_priority_stream = false;
  std::vector<uint32_t> global_ranks;
  std::string group_id;
  Config config;
};

class Hccl final : public compat::BackendWithOptions {
 public:
  using Sizes = std::vector<int64_t>;
  using TensorLists = std::vector<Tensors>;

  // `gloo` carries its messages, except those of collectives if there are `links`.
  Hccl(c10::intrusive_ptr<Backend> gloo, std::shared_ptr<const Links> links,
       const HcclOptions& options);

  // NOLINTNEXTLINE(readability-const-return-type): the base class's signature.
  const std::string getBackendName() const override { return "hccl"; }
  void abort() override;
  void shutdown() override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collective_count_; }
  Communicators& communicators() { return communicators_; }

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr NPU_SIM_ALL_GATHER_SINGLE(at::Tensor& output, at::Tensor& input,
                                    const c10d::AllgatherOptions& options) override;
  WorkPtr NPU_SIM_ALL_GATHER_SINGLE_COALESCED(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) override;
  WorkPtr all_gather_uneven(const at::Tensor& output, const at::Tensor& input, const Sizes& splits,
                            const c10d::AllgatherOptions& options);
  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override;
  WorkPtr NPU_SIM_ALL_TO_ALL_SINGLE(at::Tensor& output, at::Tensor& input, Sizes& output_splits,
                                    Sizes& input_splits,
                                    const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr NPU_SIM_REDUCE_SCATTER_SINGLE(at::Tensor& output, at::Tensor& input,
                                        const c10d::ReduceScatterOptions& options) override;
  WorkPtr NPU_SIM_REDUCE_SCATTER_SINGLE_COALESCED(
      Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_uneven(const at::Tensor& output, const at::Tensor& input,
                                const Sizes& splits, const c10d::ReduceScatterOptions& options);

  // Hccl has no tags: messages match in order.
  WorkPtr send(Tensors& tensors, int rank, int /*tag*/) override;
  WorkPtr recv(Tensors& tensors, int rank, int /*tag*/) override;
  WorkPtr recvAnysource(Tensors& tensors, int /*tag*/) override;

  // One work stands for all the calls between these.
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

 private:
  struct Call;

  template <class CallOptions>
  Call start(c10d::OpType type, const Tensors& results, const CallOptions& options, Seat seat);
  template <class CallOptions>
  Call start(c10d::OpType type, const Tensors& results, const CallOptions& options,
             const at::Tensor& any);
  WorkPtr submit(Call& call);

  WorkPtr all_gather_each(const char* name, const Tensors& outputs, const Tensors& inputs,
                          const c10d::AllgatherOptions& options);
  WorkPtr all_reduce_each(const char* name, const Tensors& tensors,
                          const c10d::AllreduceOptions& options);
  WorkPtr reduce_scatter_each(const char* name, const Tensors& outputs, const Tensors& inputs,
                              const c10d::ReduceScatterOptions& options);
  WorkPtr with_one(c10d::OpType type, const Tensors& tensors, int peer);

  [[nodiscard]] Tensors nothing() const;
  [[nodiscard]] Tensors at_rank(int64_t rank, const at::Tensor& tensor) const;
  [[nodiscard]] const Tensors& per_rank(const TensorLists& lists) const;
  [[nodiscard]] Tensors split_rows(const at::Tensor& tensor, const Sizes& rows) const;

  c10::intrusive_ptr<Backend> gloo_;
  std::shared_ptr<const Links> links_;
  Communicators communicators_;
  std::atomic<uint64_t> collective_count_ = 0;
  std::shared_ptr<runtime::Queue> queue_ = std::make_shared<runtime::Queue>();
  std::map<std::pair<c10d::OpType, int>, std::weak_ptr<runtime::Queue>> channels_;
  Batch batch_;
};

// Lets every collective finish, and then stops our threads. Call it before Python shuts down.
void finish_collectives();

}  // namespace npu_sim::distributed
