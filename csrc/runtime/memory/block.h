#pragma once

#include <c10/core/Allocator.h>

#include <memory>
#include <vector>

#include "chip/formats.h"
#include "runtime/memory/free_list.h"
#include "runtime/memory/ledger.h"
#include "runtime/streams/capture.h"

namespace npu_sim::runtime {

struct StorageFormat {
  chip::Format format;
  std::vector<int64_t> sizes;  // Of the tensor that fills the storage.
};

// One allocation on a card, and the context of its DataPtr. It holds a charge while it lives.
class Block final : public Recycled<Block, 256> {
 public:
  // Throws if the card is full.
  Block(size_t bytes, c10::DeviceIndex index);
  ~Block();
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  static void destroy(void* block) { delete static_cast<Block*>(block); }

  // Null for memory that is not a card's.
  static Block* of(const c10::DataPtr& data) { return data.cast_context<Block>(destroy); }

  void hold(c10::DataPtr host) {
    host_ = std::move(host);
    report_to_profiler(1);
  }

  // For Tensor.record_stream.
  void record_use(const Stream& user);

  const c10::DeviceIndex card;
  const Stream& stream;  // The one that was current when it was allocated.
  const capture::Id made_in = capture::on(stream);
  std::unique_ptr<const StorageFormat> format;  // Null unless a program has chosen one.

 private:
  void report_to_profiler(int64_t sign) const;

  c10::DataPtr host_;
  Ledger::Entry entry_;
  std::vector<const Stream*> other_users_;
};

}  // namespace npu_sim::runtime
