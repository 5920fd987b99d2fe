// Large blocks of host memory. Fresh pages cost more to fault in than most kernels take to run, so
// freed ranges are kept and reused: a recent one of the same size or else the best fit, split and
// merged, within a bound.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

namespace npu_sim::runtime {

// Not thread-safe.
class PagePool {
 public:
  static constexpr size_t kPage = 4096;
  static constexpr size_t kHeadroom = size_t{16} << 20;  // Left to the rest of the process.

  explicit PagePool(size_t cache_limit) : cache_limit_(cache_limit) {}

  // Returns null if the host has no memory left. Touches none of the pages.
  void* allocate(size_t bytes);

  // Returns false, and does nothing, for memory from elsewhere.
  bool free(void* data);

  // Returns free ranges to the system until about `keep` bytes are left.
  void trim(size_t keep);

  [[nodiscard]] size_t cached_bytes() const { return cached_bytes_ + parked_bytes_; }

 private:
  struct Block {
    char* start;
    size_t bytes;
  };

  // Frees the oldest parked blocks until at most `keep` bytes are parked.
  void unpark(size_t keep);
  bool grow(size_t bytes);
  void add_free_range(char* start, size_t bytes);
  void remove_free_range(char* start, size_t bytes);

  size_t cache_limit_;
  size_t live_bytes_ = 0;
  size_t peak_live_bytes_ = 0;
  size_t cached_bytes_ = 0;
  // The latest blocks freed, newest first, stay whole and on the books as live. Threads split a
  // block of the same size in the same way, so each finds its part in its own cache. Cutting
  // another size from it would move lines between cores, which can be slower than memory.
  std::vector<Block> parked_;
  size_t parked_bytes_ = 0;
  std::unordered_map<void*, size_t> live_;
  std::map<char*, size_t> free_by_start_;
  std::set<std::pair<size_t, char*>> free_by_size_;
};

}  // namespace npu_sim::runtime
