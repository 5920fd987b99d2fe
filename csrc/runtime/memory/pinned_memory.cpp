#include "runtime/memory/pinned_memory.h"

#include <ATen/core/CachingHostAllocator.h>

#include <map>

#include "runtime/device.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/memory/host_memory.h"

namespace npu_sim::runtime {
namespace {

class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& instance() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    bytes = std::max<size_t>(bytes, 1);  // An empty tensor needs an address to count as pinned.
    c10::DataPtr memory = allocate_host_memory(bytes);
    auto* data = static_cast<char*>(memory.get());
    const std::scoped_lock lock(mutex());
    blocks_.emplace(data, Block{std::move(memory), bytes});
    stats_.allocations.increase(1);
    stats_.allocated_bytes.increase(bytes);
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  bool holds(const char* data) {
    const std::scoped_lock lock(mutex());
    const auto block = blocks_.lower_bound(data);
    return block != blocks_.end() && data < block->first + block->second.bytes;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool record_event(void* data, void* /*context*/, c10::Stream /*stream*/) override {
    return is_pinned(data);
  }
  void empty_cache() override { release_cached_host_memory(); }

  at::HostStats get_stats() override {
    const std::scoped_lock lock(mutex());
    stats_.active_requests = stats_.allocations;
    stats_.active_bytes = stats_.allocated_bytes;
    return stats_;
  }
  void reset_accumulated_stats() override {
    reset(&c10::CachingAllocator::Stat::reset_accumulated);
  }
  void reset_peak_stats() override { reset(&c10::CachingAllocator::Stat::reset_peak); }

 private:
  struct Block {
    c10::DataPtr memory;
    size_t bytes;
  };

  static std::mutex& mutex() { return fork_safe_mutex<PinnedAllocator>(); }

  static void release(void* data) {
    PinnedAllocator& self = instance();
    std::unique_lock lock(mutex());
    const auto block = self.blocks_.extract(static_cast<char*>(data));
    self.stats_.allocations.decrease(1);
    self.stats_.allocated_bytes.decrease(block.mapped().bytes);
    lock.unlock();  // Freeing the block takes the pool's lock.
  }

  void reset(void (c10::CachingAllocator::Stat::*clear)()) {
    const std::scoped_lock lock(mutex());
    (stats_.allocations.*clear)();
    (stats_.allocated_bytes.*clear)();
  }

  std::map<const char*, Block, std::greater<>> blocks_;
  at::HostStats stats_;
};

REGISTER_HOST_ALLOCATOR(kNpu, &PinnedAllocator::instance())

}  // namespace

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void* data) {
  return PinnedAllocator::instance().holds(static_cast<const char*>(data));
}

}  // namespace npu_sim::runtime
