// One card's memory accounts, with torch_npu's rounding and segment sizes. Free space in segments
// counts as one piece, so the simulator never runs out through fragmentation.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <optional>
#include <string>

namespace npu_sim::runtime {

// Not thread-safe.
class Ledger {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;

  struct Entry {
    size_t requested;
    size_t rounded;
  };

  static Entry entry_for(size_t bytes, size_t padding);

  // Returns false, and changes nothing, if the entry does not fit.
  bool charge(Entry entry, size_t capacity);
  void refund(Entry entry);
  void release_unused_segments();

  [[nodiscard]] bool fits(Entry entry, size_t capacity) const;

  // Counts the failure and returns torch_npu's message for it.
  std::string record_out_of_memory(Entry entry, size_t capacity, int card);

  [[nodiscard]] double fraction() const { return fraction_.value_or(1); }
  void set_fraction(double fraction) { fraction_ = fraction; }

  [[nodiscard]] size_t allocated() const { return stats_.allocated_bytes[0].current; }
  [[nodiscard]] size_t reserved() const { return stats_.reserved_bytes[0].current; }
  [[nodiscard]] Stats stats() const;
  void reset_peaks();
  void reset_totals();

  // The peak since the last call. Tracing uses this, since programs reset the public peak.
  size_t take_high_water_mark() { return std::exchange(high_water_mark_, allocated()); }

 private:
  [[nodiscard]] size_t limit(size_t capacity) const;
  void reserve_for(Entry entry, size_t limit);
  void for_each_stat(void (c10::CachingAllocator::Stat::*reset)());

  Stats stats_;
  std::optional<double> fraction_;
  size_t high_water_mark_ = 0;
};

}  // namespace npu_sim::runtime
