#include "runtime/page_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/round_up.h"

namespace npu_sim::runtime {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kLargestWarmBlock = 8 * kHugePage;  // A larger one has left the cache.
constexpr size_t kLeastGrowth = 16 * kHugePage;

// Bytes from `address` up to the next huge page.
size_t to_huge_page(const char* address) {
  return -reinterpret_cast<uintptr_t>(address) % kHugePage;
}

char* map_huge_pages(size_t bytes) {
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) {
    return nullptr;
  }
  // Keeping the top end makes successive mappings, which grow downwards, touch and merge.
  auto* low = static_cast<char*>(mapped);
  const size_t below = to_huge_page(low + 1) + 1;
  munmap(low, below);
  munmap(low + below + bytes, kHugePage - below);
  madvise(low + below, bytes, MADV_HUGEPAGE);
  return low + below;
}

}  // namespace

void* PagePool::allocate(size_t bytes) {
  bytes = round_up(bytes, kPage);
  if (parked_ != nullptr && parked_bytes_ == bytes) {
    parked_bytes_ = 0;
    return std::exchange(parked_, nullptr);
  }
  unpark();
  char* block = warm_place(bytes);
  if (block == nullptr) {
    const std::pair<size_t, char*> wanted{bytes, nullptr};
    if (free_by_size_.lower_bound(wanted) == free_by_size_.end() && !grow(bytes)) {
      return nullptr;
    }
    // Carving from the top leaves the rest next to the mapping that comes next.
    const auto [size, start] = *free_by_size_.lower_bound(wanted);
    block = start + size - bytes;
  }
  live_.emplace(block, bytes);
  const auto [start, size] = *std::prev(free_by_start_.upper_bound(block));
  remove_free_range(start, size);
  add_free_range(start, block - start);
  add_free_range(block + bytes, start + size - (block + bytes));
  live_bytes_ += bytes;
  peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_);
  return block;
}

char* PagePool::warm_place(size_t bytes) {
  const auto above = free_by_start_.lower_bound(warm_end_);
  if (bytes > kLargestWarmBlock || above == free_by_start_.begin()) {
    return nullptr;
  }
  const auto [start, size] = *std::prev(above);
  if (start + size < warm_end_ || size < bytes) {
    return nullptr;
  }
  warm_end_ -= std::min<size_t>(bytes, warm_end_ - start);
  return warm_end_;
}

bool PagePool::free(void* data) {
  const auto block = live_.find(data);
  if (block == live_.end()) {
    return false;
  }
  unpark();
  parked_ = data;
  parked_bytes_ = block->second;
  if (cached_bytes() > cache_limit_) {
    trim(cache_limit_);
  }
  return true;
}

void PagePool::unpark() {
  if (parked_ != nullptr) {
    live_.erase(parked_);
    warm_end_ = static_cast<char*>(parked_) + parked_bytes_;
    live_bytes_ -= parked_bytes_;
    add_free_range(static_cast<char*>(std::exchange(parked_, nullptr)),
                   std::exchange(parked_bytes_, 0));
  }
}

void PagePool::trim(size_t keep) {
  unpark();
  std::vector<std::pair<size_t, char*>> largest_first;
  for (auto range = free_by_size_.rbegin();
       range != free_by_size_.rend() && range->first >= kHugePage; ++range) {
    largest_first.push_back(*range);
  }
  for (const auto& [size, start] : largest_first) {
    if (cached_bytes_ <= keep) {
      break;
    }
    const size_t head = to_huge_page(start);
    const size_t cut =
        std::min((size - head) / kHugePage * kHugePage, round_up(cached_bytes_ - keep, kHugePage));
    if (cut != 0 && munmap(start + head, cut) == 0) {
      remove_free_range(start, size);
      add_free_range(start, head);
      add_free_range(start + head + cut, size - head - cut);
    }
  }
  if (keep == 0) {
    peak_live_bytes_ = live_bytes_;
  }
}

bool PagePool::grow(size_t bytes) {
  // Holes that fit nothing must not push the footprint far past what the program has needed.
  const size_t live = live_bytes_ + bytes;
  const size_t footprint = std::max(live, peak_live_bytes_) / 8 * 9 + kLeastGrowth;
  trim(footprint - live);

  size_t size = std::max(round_up(bytes, kHugePage), kLeastGrowth);
  char* start = map_huge_pages(size);
  if (start == nullptr) {
    trim(0);
    size = round_up(bytes, kHugePage);
    start = map_huge_pages(size);
  }
  if (start != nullptr) {
    add_free_range(start, size);
  }
  return start != nullptr;
}

void PagePool::add_free_range(char* start, size_t bytes) {
  if (bytes == 0) {
    return;
  }
  if (const auto next = free_by_start_.find(start + bytes); next != free_by_start_.end()) {
    bytes += next->second;
    remove_free_range(next->first, next->second);
  }
  if (const auto after = free_by_start_.lower_bound(start); after != free_by_start_.begin()) {
    if (const auto [previous, size] = *std::prev(after); previous + size == start) {
      remove_free_range(previous, size);
      start = previous;
      bytes += size;
    }
  }
  free_by_start_.emplace(start, bytes);
  free_by_size_.emplace(bytes, start);
  cached_bytes_ += bytes;
}

void PagePool::remove_free_range(char* start, size_t bytes) {
  free_by_start_.erase(start);
  free_by_size_.erase({bytes, start});
  cached_bytes_ -= bytes;
}

}  // namespace npu_sim::runtime
