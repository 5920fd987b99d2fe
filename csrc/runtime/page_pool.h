// Large blocks of host memory. Fresh pages cost more to fault in than most kernels take to run, so
// freed ranges are kept and reused: the latest or else the best fit, split and merged, within a
// bound.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <unordered_map>

namespace npu_sim::runtime {

// Not thread-safe.
class PagePool {
 public:
  static constexpr size_t kPage = 4096;

  explicit PagePool(size_t cache_limit) : cache_limit_(cache_limit) {}

  // Returns null if the host has no memory left. Touches none of the pages.
  void* allocate(size_t bytes);

  // Returns false, and does nothing, for memory from elsewhere.
  bool free(void* data);

  // Returns free ranges to the system until about `keep` bytes are left.
  void trim(size_t keep);

  [[nodiscard]] size_t cached_bytes() const { return cached_bytes_ + parked_bytes_; }

 private:
  // A free place that was in use a moment ago, and so is still in the cache, or null.
  char* warm_place(size_t bytes);
  void unpark();
  bool grow(size_t bytes);
  void add_free_range(char* start, size_t bytes);
  void remove_free_range(char* start, size_t bytes);

  size_t cache_limit_;
  size_t live_bytes_ = 0;
  size_t peak_live_bytes_ = 0;
  size_t cached_bytes_ = 0;
  // The block freed last stays on the books as live, since its size is often asked for next.
  void* parked_ = nullptr;
  size_t parked_bytes_ = 0;
  char* warm_end_ = nullptr;
  std::unordered_map<void*, size_t> live_;
  std::map<char*, size_t> free_by_start_;
  std::set<std::pair<size_t, char*>> free_by_size_;
};

}  // namespace npu_sim::runtime
