#include "runtime/memory/host_memory.h"

#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <utility>

#include "compat/allocators.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/memory/free_list.h"
#include "runtime/memory/page_pool.h"

namespace npu_sim::runtime {
namespace {

constexpr size_t kLeastPooledBytes = size_t{128} << 10;

PagePool& pool() {
  static auto* const pages = new PagePool(std::min(physical_host_bytes() / 8, size_t{1} << 30));
  return *pages;
}

[[noreturn]] void throw_host_exhausted(size_t bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, false, "The host ran out of memory. Tried to allocate ",
                   compat::format_size(bytes),
                   " of host memory for the simulated NPU; the card itself is not full.");
}

// Tensors also take memory that we do not allocate, and so does raising an error. If the heap ran
// out there, the error would be a bare std::bad_alloc. So it must run out here first: each time
// that a thread has taken a share of the headroom, it checks that the whole is still free.
void keep_headroom(size_t bytes) {
  constexpr size_t kBookkeepingBytes = 1024;
  thread_local size_t taken = 0;
  taken += bytes + kBookkeepingBytes;
  if (taken >= PagePool::kHeadroom / 4) {
    c10::free_cpu(c10::alloc_cpu(PagePool::kHeadroom));
    taken = 0;
  }
}

void* allocate_unpooled(size_t bytes) {
  try {
    keep_headroom(bytes);
    return c10::alloc_cpu(bytes);
  } catch (const std::exception&) {
    throw_host_exhausted(bytes);
  }
}

c10::DataPtr owning(void* data, c10::DeleterFnPtr deleter) {
  return {data, data, deleter, c10::Device(c10::kCPU)};
}

// Bins grow from 64 bytes, by four even steps to each doubling.
constexpr size_t bytes_of_bin(size_t bin) { return (4 + bin % 4) << (4 + bin / 4); }

constexpr size_t bin_for(size_t bytes) {
  const size_t below = std::max(bytes, bytes_of_bin(0)) - 1;
  const size_t shift = std::bit_width(below) - 3;
  return 4 * shift + (below >> shift) - 19;
}

constexpr size_t kBins = bin_for(kLeastPooledBytes) + 1;
static_assert(bin_for(1) == 0 && bin_for(65) == 1 && bytes_of_bin(kBins - 1) == kLeastPooledBytes);

template <size_t kBin>
struct Bin {
  using List = FreeList<Bin, bytes_of_bin(kBin) <= PagePool::kPage ? 16 : 4>;

  static void* allocate() { return allocate_unpooled(bytes_of_bin(kBin)); }
  static void free(void* block) { c10::free_cpu(block); }
  static c10::DataPtr take() { return owning(List::allocate(), List::free); }
};

constexpr auto kTakeFromBin = []<size_t... kBin>(std::index_sequence<kBin...>) {
  return std::array{Bin<kBin>::take...};
}(std::make_index_sequence<kBins>{});

}  // namespace

c10::DataPtr allocate_host_memory(size_t bytes) {
  if (!kCachesMemory || bytes == 0) {
    return owning(allocate_unpooled(bytes), c10::free_cpu);
  }
  if (bytes < kLeastPooledBytes) {
    return kTakeFromBin[bin_for(bytes)]();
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

size_t physical_host_bytes() { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

size_t cached_host_bytes() {
  const std::scoped_lock lock(fork_safe_mutex<PagePool>());
  return pool().cached_bytes();
}

}  // namespace npu_sim::runtime
