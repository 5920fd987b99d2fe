#include "runtime/host_memory.h"

#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <utility>

#include "runtime/fork_safe_mutex.h"
#include "runtime/page_pool.h"

namespace npu_sim::runtime {
namespace {

// AddressSanitizer only sees the bounds of blocks that come straight from malloc.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kCaching = false;
#else
constexpr bool kCaching = true;
#endif

constexpr size_t kLeastPooledBytes = size_t{128} << 10;

PagePool& pool() {
  static auto* const pages = [] {
    const auto physical = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    return new PagePool(std::min(physical / 8, size_t{1} << 30));
  }();
  return *pages;
}

// An aligned malloc is a tenth of a tiny op, so each thread keeps a few of the smallest blocks.
constexpr size_t kSmallestBin = 64;
constexpr size_t kBins = 7;

struct SmallBlocks {
  struct Bin {
    std::array<void*, 16> blocks;
    size_t count;
  };
  std::array<Bin, kBins> bins;
  bool open;  // False before the thread's first allocation, and again once it is exiting.
};

thread_local SmallBlocks small_blocks{};

struct SmallBlocksCleanup {
  SmallBlocksCleanup() { small_blocks.open = true; }
  ~SmallBlocksCleanup() {
    small_blocks.open = false;
    for (auto& bin : small_blocks.bins) {
      while (bin.count != 0) {
        c10::free_cpu(bin.blocks[--bin.count]);
      }
    }
  }
};

template <size_t kBin>
void recycle(void* block) {
  auto& bin = small_blocks.bins[kBin];
  if (small_blocks.open && bin.count < bin.blocks.size()) {
    bin.blocks[bin.count++] = block;
  } else {
    c10::free_cpu(block);
  }
}

constexpr auto kRecyclers = []<size_t... kBin>(std::index_sequence<kBin...>) {
  return std::array<c10::DeleterFnPtr, kBins>{recycle<kBin>...};
}(std::make_index_sequence<kBins>{});

[[noreturn]] void throw_host_exhausted(size_t bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, false, "The host ran out of memory. Tried to allocate ",
                   c10::CachingAllocator::format_size(bytes),
                   " of host memory for the simulated NPU; the card itself is not full.");
}

void* allocate_unpooled(size_t bytes) {
  try {
    return c10::alloc_cpu(bytes);
  } catch (const c10::Error&) {
    throw_host_exhausted(bytes);
  }
}

c10::DataPtr owning(void* data, c10::DeleterFnPtr deleter) {
  return {data, data, deleter, c10::Device(c10::kCPU)};
}

}  // namespace

c10::DataPtr allocate_host_memory(size_t bytes) {
  if (kCaching && bytes != 0 && bytes <= kSmallestBin << (kBins - 1)) {
    const size_t index = std::bit_width((bytes - 1) / kSmallestBin);
    if (auto& bin = small_blocks.bins[index]; bin.count != 0) {
      return owning(bin.blocks[--bin.count], kRecyclers[index]);
    }
    thread_local const SmallBlocksCleanup cleanup;
    return owning(allocate_unpooled(kSmallestBin << index), kRecyclers[index]);
  }
  if (!kCaching || bytes < kLeastPooledBytes) {
    return owning(allocate_unpooled(bytes), c10::free_cpu);
  }
  std::unique_lock lock(fork_safe_mutex<PagePool>());
  void* data = pool().allocate(bytes);
  lock.unlock();
  if (data == nullptr) {
    throw_host_exhausted(bytes);
  }
  return owning(data, [](void* block) { free_pooled_memory(block); });
}

bool free_pooled_memory(void* data) {
  if (reinterpret_cast<uintptr_t>(data) % PagePool::kPage != 0) {
    return false;
  }
  const std::scoped_lock lock(fork_safe_mutex<PagePool>());
  return pool().free(data);
}

void release_cached_host_memory() {
  const std::scoped_lock lock(fork_safe_mutex<PagePool>());
  pool().trim(0);
}

size_t cached_host_bytes() {
  const std::scoped_lock lock(fork_safe_mutex<PagePool>());
  return pool().cached_bytes();
}

}  // namespace npu_sim::runtime
