// The ranks that one of torch_npu's ops names by their communicator, and collectives among them.
// Such an op gets device tensors, and runs as launches of its own.
#pragma once

#include "distributed/hccl.h"
#include "launch/launch.h"

namespace npu_sim::distributed {

// Lets find_group() find it, for as long as it lives.
void remember_group(const c10::intrusive_ptr<Hccl>& group);

// The one whose communicator on this card has this name, or null.
c10::intrusive_ptr<Hccl> find_group(c10::DeviceIndex card, const std::string& name);

class Group {
 public:
  // Also refuses what the op's record does. `size` names the argument that repeats the group's.
  Group(const op::Args& args, std::string_view name, std::string_view size = {})
      : hccl_(find_group(launch::Launch(args.op, args.values).stream.card,
                         args[name].toStringRef())) {
    args.require(hccl_ != nullptr, "no communicator of this card is named '",
                 args[name].toStringRef(), "'. Take ", name, " from get_hccl_comm_name().");
    if (!size.empty()) {
      args.require(args.integer(size) == this->size(), size, " is ", args.integer(size),
                   ", but the group has ", this->size(), " ranks");
    }
  }

  [[nodiscard]] int64_t rank() const { return hccl_->getRank(); }
  [[nodiscard]] int64_t size() const { return hccl_->getSize(); }

  // The rows of all ranks, in their order.
  [[nodiscard]] at::Tensor gather(const at::Tensor& rows) const {
    at::Tensor own = rows.contiguous();
    at::Tensor all = with_rows(rows, rows.size(0) * size());
    hccl_->NPU_SIM_ALL_GATHER_SINGLE(all, own, {})->wait();
    return all;
  }

  [[nodiscard]] at::Tensor sum(const at::Tensor& owned) const {
    Tensors tensors{owned.contiguous()};
    hccl_->allreduce(tensors, {})->wait();
    return tensors[0];
  }

  // This rank's share of the rows of the sum.
  [[nodiscard]] at::Tensor sum_share(const at::Tensor& rows) const {
    at::Tensor all = rows.contiguous();
    at::Tensor share = with_rows(rows, rows.size(0) / size());
    hccl_->NPU_SIM_REDUCE_SCATTER_SINGLE(share, all, {})->wait();
    return share;
  }

  // All-to-all. Without counts of rows for each rank, all get as many.
  [[nodiscard]] at::Tensor exchange(const at::Tensor& rows, Hccl::Sizes sent = {},
                                    Hccl::Sizes received = {}) const {
    at::Tensor own = rows.contiguous();
    at::Tensor others =
        with_rows(rows, received.empty() ? rows.size(0) : c10::sum_integers(received));
    hccl_->NPU_SIM_ALL_TO_ALL_SINGLE(others, own, received, sent, {})->wait();
    return others;
  }

 private:
  static at::Tensor with_rows(const at::Tensor& like, int64_t rows) {
    Hccl::Sizes shape = like.sizes().vec();
    shape[0] = rows;
    return like.new_empty(shape);
  }

  c10::intrusive_ptr<Hccl> hccl_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

// Calls the default overload of another op, as Python would.
inline c10::Stack call_op(const char* name, c10::Stack arguments,
                          const std::unordered_map<std::string, c10::IValue>& keywords = {}) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  for (size_t i = arguments.size(); i < declared.size(); ++i) {
    const auto given = keywords.find(declared[i].name());
    arguments.push_back(given != keywords.end()
                            ? given->second
                            : declared[i].default_value().value_or(c10::IValue()));
  }
  op.callBoxed(arguments);
  return arguments;
}

}  // namespace npu_sim::distributed
