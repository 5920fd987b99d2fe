// The calls of one coalesced block, such as batch_isend_irecv. Any thread may use it.
#pragma once

#include <mutex>

#include "distributed/collective.h"

namespace npu_sim::distributed {

class Batch {
 public:
  struct Contents {
    std::vector<WorkPtr> works;
    // Only in a batch can a rank send to itself. These pair up in order when it closes.
    Tensors sent_to_self;
    Tensors received_from_self;
  };

  // A block that raised was never closed, so this forgets what it held.
  void open() {
    const std::scoped_lock lock(mutex_);
    contents_.emplace();
  }

  Contents close() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(contents_, std::nullopt).value_or(Contents());
  }

  // Returns `work`, which is noted if the batch is open.
  WorkPtr add(WorkPtr work) {
    const std::scoped_lock lock(mutex_);
    if (contents_) {
      // Or a batch that is never closed would keep every tensor alive.
      std::erase_if(contents_->works,
                    [](const WorkPtr& each) { return each->isCompleted() && !each->exception(); });
      contents_->works.push_back(work);
    }
    return work;
  }

  // False if the batch is not open.
  bool add_own_message(bool sends, const at::Tensor& tensor) {
    const std::scoped_lock lock(mutex_);
    if (contents_) {
      (sends ? contents_->sent_to_self : contents_->received_from_self).push_back(tensor);
    }
    return contents_.has_value();
  }

 private:
  std::mutex mutex_;
  std::optional<Contents> contents_;
};

}  // namespace npu_sim::distributed
