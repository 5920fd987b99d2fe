#include "runtime/memory/pinned_memory.h"

#include <map>

#include "compat/allocators.h"
#include "runtime/device.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/memory/host_memory.h"

namespace npu_sim::runtime {
namespace {

class PinnedAllocator final : public compat::HostAllocator {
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
    count_.increase(1);
    bytes_.increase(bytes);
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
    return compat::host_stats(count_, bytes_);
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
    self.count_.decrease(1);
    self.bytes_.decrease(block.mapped().bytes);
    lock.unlock();  // Freeing the block takes the pool's lock.
  }

  void reset(void (c10::CachingAllocator::Stat::*clear)()) {
    const std::scoped_lock lock(mutex());
    (count_.*clear)();
    (bytes_.*clear)();
  }

  std::map<const char*, Block, std::greater<>> blocks_;
  c10::CachingAllocator::Stat count_;
  c10::CachingAllocator::Stat bytes_;
};

const bool kRegistered = (compat::set_host_allocator(kNpu, &PinnedAllocator::instance()), true);

}  // namespace

c10::Allocator* pinned_allocator() { return &PinnedAllocator::instance(); }

bool is_pinned(const void* data) {
  return PinnedAllocator::instance().holds(static_cast<const char*>(data));
}

}  // namespace npu_sim::runtime
