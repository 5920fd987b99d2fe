// Checks and their messages follow torch_npu/csrc/distributed/ProcessGroupHCCL.cpp.
#include "distributed/hccl.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include <numeric>

#include "distributed/limits.h"
#include "host/scope.h"
#include "runtime/fork_safe_mutex.h"

namespace npu_sim::distributed {
namespace {

using at::Tensor;
using c10d::OpType;
using c10d::ReduceOp;
using runtime::Queue;

// Gloo's tags, which keep the two kinds of message apart.
constexpr int kCollectiveTag = 0;
constexpr int kSendTag = 1;

// From this size on, among three ranks or more, it pays for each to reduce only its own share.
constexpr size_t kSharedReductionBytes = size_t{1} << 16;

Tensor only(const Tensors& tensors) {
  TORCH_CHECK(tensors.size() == 1, "hccl takes one tensor per call, but got ", tensors.size());
  return contiguous(tensors[0]);
}

Tensor movable(const char* call, const Tensor& tensor) {
  check_movable(call, tensor);
  return in_memory_order(tensor);
}

bool have_one_shape(const Tensors& tensors) {
  return std::ranges::all_of(tensors, [&](const Tensor& x) { return x.is_same_size(tensors[0]); });
}

void check_same_card(const char* call, const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.device() == b.device(), "Corresponding input/output tensors to ", call,
              " must all reside on the same device");
}

void check_same_dtype(const Tensor& output, const Tensor& input) {
  TORCH_CHECK(output.dtype() == input.dtype(),
              "output tensor must have the same type as input tensor");
}

double premultiplier(const ReduceOp& op) {
  const auto& factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  if (factor.tensor_factor.defined()) {
    TORCH_WARN_ONCE("hccl reads only a float as the factor of PREMUL_SUM. A tensor counts as 0.");
  }
  return factor.double_factor;
}

std::vector<std::weak_ptr<Queue>>& all_collective_queues() {
  static auto* const queues = new std::vector<std::weak_ptr<Queue>>;
  return *queues;
}

}  // namespace

// A collective of all the ranks, while its steps are added.
struct Hccl::Call {
  void move(std::string purpose, const Tensors& sent, const Tensors& received) {
    exchange.purpose = std::move(purpose);
    work->add_exchange(exchange, sent, received);
  }

  // torch_npu scales the caller's own tensor.
  void premultiply(const Tensor& input, const ReduceOp& op) const {
    if (op == ReduceOp::PREMUL_SUM) {
      work->add_reduction(input, {input}, ReduceOp::PREMUL_SUM, premultiplier(op));
    }
  }

  // Sends each rank its share, and reduces those of this rank into `output`.
  void reduce(const std::string& purpose, const Tensors& shares, const Tensor& output,
              const ReduceOp& op) {
    const host::Scope from_the_pool(output.device().index());
    Tensors parts;
    for (const int peer : exchange.peers) {
      parts.push_back(peer == exchange.seat.rank
                          ? shares[peer]
                          : at::empty({output.numel()}, output.scalar_type()));
    }
    move(c10::str(purpose, " (", name_of(op), ")"), shares, parts);
    // A sum saturates before it is divided.
    const bool divides_apart =
        op == ReduceOp::AVG && runtime::rules().saturate && output.is_floating_point();
    work->add_reduction(output, output.numel() == 0 ? Tensors{output} : parts,
                        divides_apart || op == ReduceOp::PREMUL_SUM ? ReduceOp::SUM : op.op_,
                        static_cast<double>(parts.size()));
    if (divides_apart) {
      divide(output);
    }
  }

  void divide(const Tensor& sum) const {
    work->add_reduction(sum, {sum}, ReduceOp::AVG, static_cast<double>(exchange.peers.size()));
  }

  c10::intrusive_ptr<Collective> work;
  Exchange exchange;
  bool async;
};

Hccl::Hccl(c10::intrusive_ptr<Backend> gloo, std::shared_ptr<const Links> links,
           const HcclOptions& options)
    : BackendWithOptions(gloo->getRank(), gloo->getSize(),
                         c10::make_intrusive<HcclOptions>(options)),
      gloo_(std::move(gloo)),
      links_(std::move(links)),
      communicators_(rank_, options.group_id, options.config) {
  const std::scoped_lock lock(runtime::fork_safe_mutex<Hccl>());
  std::erase_if(all_collective_queues(), std::mem_fn(&std::weak_ptr<Queue>::expired));
  all_collective_queues().push_back(queue_);
}

void Hccl::abort() {
  if (links_) {
    links_->cut();
  }
  gloo_->abort();
}

void Hccl::shutdown() {
  queue_->drain();
  gloo_->shutdown();
}

template <class CallOptions>
Hccl::Call Hccl::start(OpType type, const Tensors& results, const CallOptions& options, Seat seat) {
  std::vector<int> peers(size_);
  std::iota(peers.begin(), peers.end(), 0);
  const auto timeout = options.timeout > kNoTimeout ? options.timeout : this->options->timeout;
  return {c10::make_intrusive<Collective>(gloo_, type, results),
          {"", std::move(peers), kCollectiveTag, timeout, seat, links_},
          compat::is_async(options)};
}

template <class CallOptions>
Hccl::Call Hccl::start(OpType type, const Tensors& results, const CallOptions& options,
                       const Tensor& any) {
  return start(type, results, options, communicators_.seat_on(on_card(any).device().index()));
}

WorkPtr Hccl::submit(Call& call) {
  ++collective_count_;
  return batch_.add(call.work->submit(*queue_, call.async));
}

Tensors Hccl::nothing() const { return Tensors(size_, at::empty({0})); }

Tensors Hccl::at_rank(int64_t rank, const Tensor& tensor) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "Invalid root rank: ", rank);
  Tensors tensors = nothing();
  tensors[rank] = tensor;
  return tensors;
}

const Tensors& Hccl::per_rank(const TensorLists& lists) const {
  TORCH_CHECK(lists.size() == 1 && std::ssize(lists[0]) == size_,
              "Tensor list input to scatter/gather must match number of collective participants, "
              "which is ",
              size_);
  std::ranges::for_each(lists[0], on_card);
  return lists[0];
}

Tensors Hccl::split_rows(const Tensor& tensor, const Sizes& rows) const {
  TORCH_CHECK(tensor.dim() > 0, "Scalar tensors (0-dim tensors) are not supported");
  c10d::checkSplitSizes(rows, tensor, size_);
  const Tensor values = in_memory_order(contiguous(tensor));
  if (rows.empty()) {
    return values.tensor_split(size_);
  }
  Sizes counts = rows;
  for (int64_t& count : counts) {
    TORCH_CHECK(count >= 0, "Split sizes must not be negative, but are ", at::IntArrayRef(rows));
    count *= tensor.numel() / std::max<int64_t>(tensor.size(0), 1);
  }
  return values.split_with_sizes(counts);
}

// ---- Moves ----

WorkPtr Hccl::barrier(const c10d::BarrierOptions& options) {
  Call call = start(OpType::BARRIER, {}, options, communicators_.seat_for_barrier());
  call.move("barrier", nothing(), nothing());
  return submit(call);
}

WorkPtr Hccl::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const Tensor values = movable("broadcast", only(tensors));
  if (size_ > 1) {
    check_broadcast(tensors[0]);
  }
  Call call = start(OpType::BROADCAST, tensors, options, values);
  call.move(c10::str("broadcast from rank ", options.rootRank),
            options.rootRank == rank_ ? Tensors(size_, values) : nothing(),
            at_rank(options.rootRank, values));
  return submit(call);
}

WorkPtr Hccl::allgather(TensorLists& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) {
  const Tensors received = dense_and_alike(per_rank(outputs));
  const Tensor input = only(inputs);
  check_movable("allgather", input);
  if (have_one_shape(received)) {
    check_same_card("scatter/gather", received[0], input);
    TORCH_CHECK(received[0].numel() == input.numel(),
                "All tensor operands to scatter/gather must have the same size");
  }
  Call call = start(OpType::ALLGATHER, received, options, input);
  call.move("all_gather", Tensors(size_, input), received);
  return submit(call);
}

WorkPtr Hccl::NPU_SIM_ALL_GATHER_SINGLE(Tensor& output, Tensor& input,
                                        const c10d::AllgatherOptions& options) {
  return all_gather_each("_allgather_base", {contiguous(output)}, {contiguous(input)}, options);
}

WorkPtr Hccl::NPU_SIM_ALL_GATHER_SINGLE_COALESCED(Tensors& outputs, Tensors& inputs,
                                                  const c10d::AllgatherOptions& options) {
  return all_gather_each("allgather_into_tensor_coalesced", outputs, inputs, options);
}

WorkPtr Hccl::all_gather_each(const char* name, const Tensors& outputs, const Tensors& inputs,
                              const c10d::AllgatherOptions& options) {
  TORCH_CHECK(!inputs.empty() && inputs.size() == outputs.size(), name,
              " needs one output for each input");
  Call call = start(OpType::_ALLGATHER_BASE, outputs, options, inputs[0]);
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_same_dtype(outputs[i], inputs[i]);
    TORCH_CHECK(outputs[i].numel() == inputs[i].numel() * size_,
                "output tensor size must be equal to world_size times input tensor size");
    call.move("all_gather_into_tensor", Tensors(size_, movable(name, inputs[i])),
              in_memory_order(outputs[i]).tensor_split(size_));
  }
  return submit(call);
}

WorkPtr Hccl::all_gather_uneven(const Tensor& output, const Tensor& input, const Sizes& splits,
                                const c10d::AllgatherOptions& options) {
  check_same_dtype(output, input);
  Call call = start(OpType::ALLGATHER, {output}, options, input);
  call.move("all_gather_into_tensor_uneven",
            Tensors(size_, movable("all_gather_into_tensor_uneven", contiguous(input))),
            split_rows(output, splits));
  return submit(call);
}

// torch_npu builds it on all_gather, so sizes may differ.
WorkPtr Hccl::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const Tensor input = only(inputs);
  check_movable("gather", input);
  const bool is_root = options.rootRank == rank_;
  const Tensors received = is_root ? dense_and_alike(per_rank(outputs)) : nothing();
  Call call = start(OpType::GATHER, is_root ? received : Tensors(), options, input);
  call.move(c10::str("gather to rank ", options.rootRank), at_rank(options.rootRank, input),
            received);
  return submit(call);
}

WorkPtr Hccl::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) {
  const Tensor values = movable("scatter", only(outputs));
  const bool is_root = options.rootRank == rank_;
  if (is_root) {
    c10d::assertTypeAndSizesMatch(
        [](const std::string& message) {
          C10_THROW_ERROR(ValueError, "ProcessGroupHCCL::scatter: " + message);
        },
        per_rank(inputs), outputs[0].options(), outputs[0].sizes());
    check_same_card("scatter/gather", inputs[0][0], values);
  }
  Call call = start(OpType::SCATTER, outputs, options, values);
  call.move(c10::str("scatter from rank ", options.rootRank), is_root ? inputs[0] : nothing(),
            at_rank(options.rootRank, values));
  return submit(call);
}

WorkPtr Hccl::NPU_SIM_ALL_TO_ALL_SINGLE(Tensor& output, Tensor& input, Sizes& output_splits,
                                        Sizes& input_splits, const c10d::AllToAllOptions& options) {
  Tensor sent = contiguous(input);
  check_movable("alltoall_base", input);
  if (output_splits.empty() && input_splits.empty()) {
    TORCH_CHECK(output.numel() == input.numel() && output.dtype() == input.dtype(),
                "Tensors are not equal in size or data type");
    sent = input.dim() == 0 ? input : in_memory_order(input);  // Only the output's rows count.
  }
  const Tensors received = split_rows(output, output_splits);
  // hicann/hccl, src/ops/all_to_all_v/all_to_all_v_op.cc.
  if (input.numel() != 0 && input.const_data_ptr() == output.const_data_ptr()) {
    refuse_call("alltoall_base", input,
                "HCCL function error: HcclAlltoAll, error code is 1. sendBuf and recvBuf cannot be "
                "the same: all_to_all_single does not work in place.");
    sent = sent.clone();
  }
  Call call = start(OpType::ALLTOALL_BASE, {output}, options, input);
  call.move("all_to_all_single", split_rows(sent, input_splits), received);
  return submit(call);
}

WorkPtr Hccl::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  TORCH_CHECK(std::ssize(outputs) == size_, "the size of output_tensors and worldsize must equal");
  TORCH_CHECK(std::ssize(inputs) == size_,
              "the size of input_tensors and output_tensors must equal");
  Tensors sent = inputs;
  for (int peer = 0; peer < size_; ++peer) {
    TORCH_CHECK(contiguous(outputs[peer]).device() == outputs[0].device() &&
                    contiguous(inputs[peer]).device() == outputs[0].device(),
                "tensors must be on the same device");
    check_movable("alltoall", inputs[peer]);
    // torch_npu copies the inputs into one buffer, so outputs may overwrite them.
    if (std::ranges::any_of(outputs,
                            [&](const Tensor& x) { return x.is_alias_of(inputs[peer]); })) {
      sent[peer] = inputs[peer].detach().clone();
    }
  }
  Call call = start(OpType::ALLTOALL, outputs, options, outputs[0]);
  call.move("all_to_all", sent, outputs);
  return submit(call);
}

// ---- Reductions ----

WorkPtr Hccl::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return all_reduce_each("allreduce", {only(tensors)}, options);
}

WorkPtr Hccl::allreduce_coalesced(Tensors& tensors,
                                  const c10d::AllreduceCoalescedOptions& options) {
  return all_reduce_each("allreduce_coalesced", dense_and_alike(tensors), options);
}

WorkPtr Hccl::all_reduce_each(const char* name, const Tensors& tensors,
                              const c10d::AllreduceOptions& options) {
  Call call = start(OpType::ALLREDUCE, tensors, options, tensors[0]);
  for (const Tensor& tensor : tensors) {
    check_reducible(name, tensor, options.reduceOp, Frontend::kWidensBytesAndChecks);
    const Tensor values = in_memory_order(tensor);
    const std::string purpose = c10::str("all_reduce of ", values.numel());
    call.premultiply(values, options.reduceOp);
    // A saturated share would not tell the other ranks to set their overflow flags.
    if (size_ <= 2 || values.nbytes() < kSharedReductionBytes || runtime::rules().saturate) {
      call.reduce(purpose, Tensors(size_, values), values, options.reduceOp);
    } else {
      const Tensors shares = values.tensor_split(size_);
      call.reduce(purpose, shares, shares[rank_], options.reduceOp);
      call.move(purpose, Tensors(size_, shares[rank_]), shares);
    }
  }
  return submit(call);
}

WorkPtr Hccl::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  check_reducible("reduce", only(tensors), options.reduceOp, Frontend::kWidensBytesAndChecks);
  const Tensor values = in_memory_order(tensors[0]);
  const bool is_root = options.rootRank == rank_;
  Call call = start(OpType::REDUCE, tensors, options, values);
  call.premultiply(values, options.reduceOp);
  call.reduce(c10::str("reduce to rank ", options.rootRank), at_rank(options.rootRank, values),
              is_root ? values : values.new_empty({0}), options.reduceOp);
  // torch_npu divides on every rank.
  if (!is_root && options.reduceOp == ReduceOp::AVG) {
    call.divide(values);
  }
  return submit(call);
}

WorkPtr Hccl::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                             const c10d::ReduceScatterOptions& options) {
  const Tensor output = in_memory_order(only(outputs));
  TORCH_CHECK(inputs.size() == 1, "hccl takes one list per call, but got ", inputs.size());
  Tensors shares = dense_and_alike(inputs[0]);
  const bool is_even = have_one_shape(shares);
  check_same_card("reduce_scatter", shares[0], output);
  check_same_dtype(output, shares[0]);
  check_reducible("reduce_scatter", shares[0], options.reduceOp,
                  is_even ? Frontend::kChecks : Frontend::kNone);
  for (Tensor& share : shares) {
    share = share.detach().reshape(-1);
    share = options.reduceOp == ReduceOp::PREMUL_SUM ? share.clone() : share;
  }
  // torch_npu joins an even list, and cuts it again by the output's size.
  if (is_even && (std::ssize(shares) != size_ || shares[0].numel() != output.numel())) {
    const Tensor joined = at::cat(shares);
    shares = at::constant_pad_nd(joined, {0, output.numel() * size_ - joined.numel()})
                 .tensor_split(size_);
  }
  TORCH_CHECK(std::ssize(shares) == size_ && shares[rank_].numel() == output.numel(),
              "reduce_scatter needs an input for each rank, and an output of this rank's size");
  Call call = start(OpType::REDUCE_SCATTER, outputs, options, output);
  for (const Tensor& share : shares) {
    call.premultiply(share, options.reduceOp);
  }
  call.reduce("reduce_scatter", shares, output, options.reduceOp);
  return submit(call);
}

WorkPtr Hccl::NPU_SIM_REDUCE_SCATTER_SINGLE(Tensor& output, Tensor& input,
                                            const c10d::ReduceScatterOptions& options) {
  return reduce_scatter_each("_reduce_scatter_base", {output}, {contiguous(input)}, options);
}

WorkPtr Hccl::NPU_SIM_REDUCE_SCATTER_SINGLE_COALESCED(Tensors& outputs, Tensors& inputs,
                                                      const c10d::ReduceScatterOptions& options) {
  return reduce_scatter_each("reduce_scatter_tensor_coalesced", dense_and_alike(outputs),
                             dense_and_alike(inputs), options);
}

WorkPtr Hccl::reduce_scatter_each(const char* name, const Tensors& outputs, const Tensors& inputs,
                                  const c10d::ReduceScatterOptions& options) {
  TORCH_CHECK(inputs.size() == outputs.size(), name, " needs one output for each input");
  Call call = start(OpType::REDUCE_SCATTER, outputs, options, inputs[0]);
  for (size_t i = 0; i < inputs.size(); ++i) {
    TORCH_CHECK(inputs[i].dtype() == outputs[i].dtype(),
                "input tensor must be the same type as the output tensor.");
    TORCH_CHECK(inputs[i].numel() == outputs[i].numel() * size_,
                "input tensor must be the same size as output size times world size");
    check_reducible(name, inputs[i], options.reduceOp, Frontend::kChecks);
    const Tensor values = in_memory_order(inputs[i]);
    call.premultiply(values, options.reduceOp);
    call.reduce("reduce_scatter", values.tensor_split(size_), in_memory_order(outputs[i]),
                options.reduceOp);
  }
  return submit(call);
}

WorkPtr Hccl::reduce_scatter_uneven(const Tensor& output, const Tensor& input, const Sizes& splits,
                                    const c10d::ReduceScatterOptions& options) {
  check_same_dtype(contiguous(output), input);
  const Tensors shares = split_rows(input, splits);
  TORCH_CHECK(shares[rank_].numel() == output.numel(),
              "The output of reduce_scatter_tensor_uneven must have this rank's share, of ",
              shares[rank_].numel(), " elements");
  check_reducible("reduce_scatter_tensor_uneven", input, options.reduceOp, Frontend::kNone);
  Call call = start(OpType::REDUCE_SCATTER, {output}, options, input);
  call.premultiply(in_memory_order(input), options.reduceOp);
  call.reduce("reduce_scatter_tensor_uneven", shares, in_memory_order(output), options.reduceOp);
  return submit(call);
}

// ---- Between two ranks ----

WorkPtr Hccl::send(Tensors& tensors, int rank, int /*tag*/) {
  return with_one(OpType::SEND, tensors, rank);
}

WorkPtr Hccl::recv(Tensors& tensors, int rank, int /*tag*/) {
  return with_one(OpType::RECV, tensors, rank);
}

WorkPtr Hccl::recvAnysource(Tensors& tensors, int /*tag*/) {
  refuse_call("recv", only(tensors), "ProcessGroupHCCL does not support recv without src");
  return with_one(OpType::RECVANYSOURCE, tensors, kAnyRank);
}

// Only messages of one direction and peer wait for each other.
WorkPtr Hccl::with_one(OpType type, const Tensors& tensors, int peer) {
  const bool sends = type == OpType::SEND;
  TORCH_CHECK_VALUE(type == OpType::RECVANYSOURCE || (peer >= 0 && peer < size_),
                    "Invalid rank: ", peer);
  const Tensors own{movable(sends ? "send" : "recv", only(tensors))};
  const auto work = c10::make_intrusive<Collective>(gloo_, type, tensors);
  if (peer == rank_) {
    TORCH_CHECK(batch_.add_own_message(sends, own[0]), sends ? "destRank" : "srcRank",
                " cannot be equal to self, except in batch_isend_irecv");
    return work->follow({});
  }
  work->add_exchange(
      {"send", {peer}, kSendTag, options->timeout, communicators_.seat_on(own[0].device().index())},
      sends ? own : Tensors(), sends ? Tensors() : own);
  std::shared_ptr<Queue> queue;
  {
    const std::scoped_lock lock(runtime::fork_safe_mutex<Hccl>());
    std::weak_ptr<Queue>& channel = channels_[{type, peer}];
    queue = channel.lock();
    channel = queue = queue ? queue : std::make_shared<Queue>();
  }
  return batch_.add(work->submit(*queue, /*async=*/true));
}

void Hccl::startCoalescing() { batch_.open(); }

WorkPtr Hccl::endCoalescing() {
  auto [works, sent, received] = batch_.close();
  TORCH_CHECK(sent.size() == received.size(), "Rank ", rank_, " sends ", sent.size(),
              " messages to itself in this batch, but receives ", received.size());
  const auto make = [&] {
    return c10::make_intrusive<Collective>(gloo_, OpType::COALESCED, Tensors());
  };
  if (!sent.empty()) {
    const auto own = make();
    own->add_exchange({"send", std::vector(sent.size(), rank_), kSendTag, options->timeout,
                       communicators_.seat_on(sent[0].device().index())},
                      sent, received);
    works.push_back(own->submit(*std::make_shared<Queue>(), /*async=*/false));
  }
  return works.empty() ? nullptr : make()->follow(works);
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
