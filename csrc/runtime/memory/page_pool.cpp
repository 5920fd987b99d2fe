#include "runtime/memory/page_pool.h"

#include <ATen/ceil_div.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace npu_sim::runtime {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMostParkedBytes = 16 * kHugePage;  // Older blocks have left the cache.
constexpr size_t kMostParkedBlocks = 16;
constexpr size_t kLeastGrowth = 16 * kHugePage;

// Bytes from `address` up to the next huge page.
size_t to_huge_page(const char* address) {
  return -reinterpret_cast<uintptr_t>(address) % kHugePage;
}

char* map_huge_pages(size_t bytes) {
  // The surplus allows for alignment, and proves that the rest of the process has room.
  constexpr size_t kSurplus = PagePool::kHeadroom;
  void* mapped = mmap(nullptr, bytes + kSurplus, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) {
    return nullptr;
  }
  // Keeping the top end makes successive mappings, which grow downwards, touch and merge.
  auto* low = static_cast<char*>(mapped);
  const size_t below = kSurplus - kHugePage + to_huge_page(low + 1) + 1;
  munmap(low, below);
  munmap(low + below + bytes, kSurplus - below);
  madvise(low + below, bytes, MADV_HUGEPAGE);
  return low + below;
}

}  // namespace

void* PagePool::allocate(size_t bytes) {
  bytes = at::round_up<size_t>(bytes, kPage);
  if (const auto same = std::ranges::find(parked_, bytes, &Block::bytes); same != parked_.end()) {
    char* block = same->start;
    parked_.erase(same);
    parked_bytes_ -= bytes;
    return block;
  }
  const auto best_fit = [&] { return free_by_size_.lower_bound({bytes, nullptr}); };
  unpark(kMostParkedBytes);
  if (best_fit() == free_by_size_.end()) {
    unpark(0);
  }
  if (best_fit() == free_by_size_.end() && !grow(bytes)) {
    return nullptr;
  }
  // Carving from the top leaves the rest next to the mapping that comes next.
  const auto [size, start] = *best_fit();
  char* block = start + size - bytes;
  live_.emplace(block, bytes);
  remove_free_range(start, size);
  add_free_range(start, size - bytes);
  live_bytes_ += bytes;
  peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_ - parked_bytes_);
  return block;
}

bool PagePool::free(void* data) {
  const auto block = live_.find(data);
  if (block == live_.end()) {
    return false;
  }
  unpark(kMostParkedBytes);
  parked_.insert(parked_.begin(), {static_cast<char*>(data), block->second});
  parked_bytes_ += block->second;
  if (cached_bytes() > cache_limit_) {
    trim(cache_limit_);
  }
  return true;
}

void PagePool::unpark(size_t keep) {
  while (parked_bytes_ > keep || parked_.size() > kMostParkedBlocks) {
    const auto [start, bytes] = parked_.back();
    parked_.pop_back();
    parked_bytes_ -= bytes;
    live_.erase(start);
    live_bytes_ -= bytes;
    add_free_range(start, bytes);
  }
}

void PagePool::trim(size_t keep) {
  unpark(0);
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
    const size_t cut = std::min((size - head) / kHugePage * kHugePage,
                                at::round_up<size_t>(cached_bytes_ - keep, kHugePage));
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

  size_t size = std::max(at::round_up<size_t>(bytes, kHugePage), kLeastGrowth);
  char* start = map_huge_pages(size);
  if (start == nullptr) {
    trim(0);
    size = at::round_up<size_t>(bytes, kHugePage);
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
