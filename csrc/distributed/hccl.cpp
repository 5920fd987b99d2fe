#include "distributed/hccl.h"

#include <ATen/ops/cat.h>

#include "distributed/torch_compat.h"
#include "distributed/work.h"
#include "host/alias.h"
#include "host/scope.h"
#include "policy/refusal.h"
#include "policy/result_rule.h"

namespace npu_sim::distributed {
namespace {

using at::Tensor;
using c10d::ReduceOp;
using Tensors = std::vector<Tensor>;
using TensorLists = std::vector<Tensors>;

Tensor on_host(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone(), "hccl expects npu tensors, but got one on ",
              tensor.device());
  return host::alias(tensor, /*written=*/true);
}

// Gloo reads the memory of these as one block, whatever their strides say.
Tensor block_on_host(const Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
  return on_host(tensor).as_strided({tensor.numel()}, {1});
}

Tensor flat_on_host(const Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_contiguous(), "Tensors must be contiguous");
  return block_on_host(tensor);
}

// As bytes, so that dtypes unknown to Gloo can be moved.
Tensor bytes_on_host(const Tensor& tensor) { return block_on_host(tensor).view(at::kByte); }

template <class Item, class Convert>
auto each(const std::vector<Item>& items, const Convert& convert) {
  std::vector<std::decay_t<decltype(convert(items[0]))>> converted;
  std::ranges::transform(items, std::back_inserter(converted), convert);
  return converted;
}

TensorLists lists_on_host(const TensorLists& lists) {
  return each(lists, [](const Tensors& list) { return each(list, on_host); });
}

// A reduction over the ranks of one flat host tensor, under the chip's rules.
class Reduction {
 public:
  Reduction(const Tensor& on_card, Tensor values, ReduceOp op, int ranks)
      : buffer{std::move(values)},
        host_op(op == ReduceOp::AVG ? ReduceOp(ReduceOp::SUM) : op),
        divisor_(op == ReduceOp::AVG ? ranks : 1),
        card_(on_card.device().index()) {
    static const policy::OpTraits traits("c10d::all_reduce", /*is_pointwise=*/true);
    const runtime::Rules& rules = runtime::rules();
    TORCH_CHECK(divisor_ == 1 || on_card.is_floating_point(),
                "ReduceOp.AVG needs a floating point tensor");
    policy::Inspection inspection;
    inspection.add_dtype_argument(on_card.scalar_type());
    inspection.enforce(traits, rules);
    if (policy::ResultRule::needed(rules)) {
      const host::Scope scope(card_);
      rule_ = std::make_shared<policy::ResultRule>(traits, rules, card_);
      rule_->add_operand(buffer[0], /*overwritten=*/true);
    }
  }

  // Once Gloo has reduced the buffer.
  void finish() const {
    const host::Scope scope(card_);
    if (divisor_ != 1) {
      buffer[0].div_(divisor_);
    }
    if (rule_ != nullptr) {
      rule_->apply(buffer[0]);
    }
  }

  Tensors buffer;
  ReduceOp host_op;

 private:
  int divisor_;
  c10::DeviceIndex card_;
  std::shared_ptr<policy::ResultRule> rule_;
};

class Hccl final : public c10d::Backend {
 public:
  explicit Hccl(c10::intrusive_ptr<Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  // NOLINTNEXTLINE(readability-const-return-type): the base class's signature.
  const std::string getBackendName() const override { return "hccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout); }
  void abort() override { gloo_->abort(); }
  void shutdown() override { gloo_->shutdown(); }

  WorkPtr barrier(const c10d::BarrierOptions& options) override { return gloo_->barrier(options); }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    Tensors host = each(tensors, bytes_on_host);
    return on_device(gloo_->broadcast(host, options), tensors);
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    TORCH_CHECK(tensors.size() == 1, "hccl reduces one tensor per call");
    return all_reduce(tensors, block_on_host(tensors[0]), options, [](const Tensor&) {});
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    const Tensors parts = each(tensors, block_on_host);
    return all_reduce(tensors, at::cat(parts), options, [parts](const Tensor& reduced) {
      int64_t start = 0;
      for (const Tensor& part : parts) {
        part.copy_(reduced.narrow(0, std::exchange(start, start + part.numel()), part.numel()));
      }
    });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    TORCH_CHECK(tensors.size() == 1, "hccl reduces one tensor per call");
    // Gloo uses the other ranks' tensors as scratch.
    const bool is_root = options.rootRank == getRank();
    const Tensor values = block_on_host(tensors[0]);
    Reduction reduction(tensors[0], is_root ? values : values.clone(), options.reduceOp, getSize());
    c10d::ReduceOptions host_options = options;
    host_options.reduceOp = reduction.host_op;
    const WorkPtr work = gloo_->reduce(reduction.buffer, host_options);
    return is_root ? on_device(work, tensors, [reduction] { reduction.finish(); })
                   : on_device(work, tensors);
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    TORCH_CHECK(outputs.size() == 1 && inputs.size() == 1 && std::ssize(inputs[0]) == getSize(),
                "reduce_scatter needs one input per rank");
    return reduce_and_keep(outputs, {each(inputs[0], flat_on_host)}, options);
  }

  WorkPtr NPU_SIM_REDUCE_SCATTER_SINGLE(Tensor& output, Tensor& input,
                                        const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return NPU_SIM_REDUCE_SCATTER_SINGLE_COALESCED(outputs, inputs, options);
  }

  WorkPtr NPU_SIM_REDUCE_SCATTER_SINGLE_COALESCED(
      Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) override {
    return reduce_and_keep(
        outputs, each(inputs, [&](const Tensor& input) { return shares_of(input); }), options);
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    TensorLists host_outputs = lists_on_host(outputs);
    Tensors host_inputs = each(inputs, on_host);
    return on_device(gloo_->allgather(host_outputs, host_inputs, options), outputs.at(0));
  }

  WorkPtr NPU_SIM_ALL_GATHER_SINGLE(Tensor& output, Tensor& input,
                                    const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return NPU_SIM_ALL_GATHER_SINGLE_COALESCED(outputs, inputs, options);
  }

  WorkPtr NPU_SIM_ALL_GATHER_SINGLE_COALESCED(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) override {
    Tensors host_outputs = each(outputs, flat_on_host);
    Tensors host_inputs =
        each(inputs, [](const Tensor& input) { return on_host(input).flatten().contiguous(); });
    return on_device(
        outputs.size() == 1
            ? gloo_->NPU_SIM_ALL_GATHER_SINGLE(host_outputs[0], host_inputs.at(0), options)
            : gloo_->NPU_SIM_ALL_GATHER_SINGLE_COALESCED(host_outputs, host_inputs, options),
        outputs);
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    TensorLists host_outputs = lists_on_host(outputs);
    Tensors host_inputs =
        each(inputs, [](const Tensor& input) { return on_host(input).contiguous(); });
    return on_device(gloo_->gather(host_outputs, host_inputs, options),
                     outputs.empty() ? Tensors() : outputs[0]);
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override {
    Tensors host_outputs = each(outputs, flat_on_host);
    TensorLists host_inputs =
        each(inputs, [](const Tensors& list) { return each(list, flat_on_host); });
    return on_device(gloo_->scatter(host_outputs, host_inputs, options), outputs);
  }

  WorkPtr NPU_SIM_ALL_TO_ALL_SINGLE(Tensor& output, Tensor& input,
                                    std::vector<int64_t>& output_splits,
                                    std::vector<int64_t>& input_splits,
                                    const c10d::AllToAllOptions& options) override {
    Tensor host_output = on_host(output);
    Tensor host_input = on_host(input);
    return on_device(gloo_->NPU_SIM_ALL_TO_ALL_SINGLE(host_output, host_input, output_splits,
                                                      input_splits, options),
                     {output});
  }

  // Gloo's list form needs tensors of one size.
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    const Tensors parts = each(outputs, flat_on_host);
    auto output_splits = each(outputs, std::mem_fn(&Tensor::numel));
    auto input_splits = each(inputs, std::mem_fn(&Tensor::numel));
    Tensor sent = at::cat(each(inputs, flat_on_host));
    Tensor received = at::cat(parts);
    return on_device(
        gloo_->NPU_SIM_ALL_TO_ALL_SINGLE(received, sent, output_splits, input_splits, options),
        outputs, [=] {
          const Tensors pieces = received.split_with_sizes(output_splits);
          for (size_t i = 0; i < parts.size(); ++i) {
            parts[i].copy_(pieces[i]);
          }
        });
  }

  WorkPtr send(Tensors& tensors, int rank, int tag) override {
    Tensors host = each(tensors, flat_on_host);
    return on_device(gloo_->send(host, rank, tag), tensors);
  }

  WorkPtr recv(Tensors& tensors, int rank, int tag) override {
    Tensors host = each(tensors, flat_on_host);
    return on_device(gloo_->recv(host, rank, tag), tensors);
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    Tensors host = each(tensors, flat_on_host);
    return on_device(gloo_->recvAnysource(host, tag), tensors);
  }

 private:
  template <class Options>
  WorkPtr all_reduce(const Tensors& results, Tensor values, const Options& options,
                     std::function<void(const Tensor&)> deliver) {
    Reduction reduction(results.at(0), std::move(values), options.reduceOp, getSize());
    c10d::AllreduceOptions host_options;
    host_options.reduceOp = reduction.host_op;
    host_options.timeout = options.timeout;
    WorkPtr work = gloo_->allreduce(reduction.buffer, host_options);
    return on_device(std::move(work), results, [reduction, deliver = std::move(deliver)] {
      reduction.finish();
      deliver(reduction.buffer[0]);
    });
  }

  Tensors shares_of(const Tensor& input) const {
    TORCH_CHECK(input.numel() % getSize() == 0, "The input of reduce_scatter has ", input.numel(),
                " elements, which ", getSize(), " ranks cannot share equally");
    return flat_on_host(input).tensor_split(getSize());
  }

  // Reduces every share, and keeps this rank's. shares[i] holds one tensor per rank for outputs[i].
  WorkPtr reduce_and_keep(const Tensors& outputs, const TensorLists& shares,
                          const c10d::ReduceScatterOptions& options) {
    Tensors all;
    std::vector<std::pair<Tensor, int64_t>> kept;
    int64_t start = 0;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Tensor& own = shares.at(i).at(getRank());
      TORCH_CHECK(own.numel() == outputs[i].numel() && own.dtype() == outputs[i].dtype(),
                  "The output of reduce_scatter must match this rank's share in size and dtype");
      for (const Tensor& share : shares[i]) {
        if (&share == &own) {
          kept.emplace_back(flat_on_host(outputs[i]), start);
        }
        start += all.emplace_back(share).numel();
      }
    }
    return all_reduce(outputs, at::cat(all), options, [kept](const Tensor& reduced) {
      for (const auto& [output, offset] : kept) {
        output.copy_(reduced.narrow(0, offset, output.numel()));
      }
    });
  }

  c10::intrusive_ptr<Backend> gloo_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_hccl_backend(c10::intrusive_ptr<c10d::Backend> gloo) {
  return c10::make_intrusive<Hccl>(std::move(gloo));
}

}  // namespace npu_sim::distributed
