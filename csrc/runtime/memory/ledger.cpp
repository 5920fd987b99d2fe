#include "runtime/memory/ledger.h"

#include <ATen/ceil_div.h>

#include <algorithm>

#include "chip/chip.h"
#include "compat/allocators.h"

namespace npu_sim::runtime {
namespace {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using chip::kMiB;
using compat::format_size;

// Indices into a StatArray.
constexpr size_t kAll = 0;
constexpr size_t kSmallPool = 1;
constexpr size_t kLargePool = 2;

constexpr size_t kExabyte = size_t{1} << 60;

size_t pool_of(Ledger::Entry entry) { return entry.rounded <= kMiB ? kSmallPool : kLargePool; }

size_t segment_for(Ledger::Entry entry) {
  const bool shares_large_segment = entry.rounded > kMiB && entry.rounded < 10 * kMiB;
  return shares_large_segment ? 20 * kMiB : at::round_up<size_t>(entry.rounded, 2 * kMiB);
}

void increase(StatArray& stat, size_t pool, size_t amount) {
  stat[kAll].increase(amount);
  stat[pool].increase(amount);
}

void decrease(StatArray& stat, size_t pool, size_t amount) {
  stat[kAll].decrease(amount);
  stat[pool].decrease(amount);
}

}  // namespace

Ledger::Entry Ledger::entry_for(size_t bytes, size_t padding) {
  return {.requested = bytes,
          .rounded = at::round_up<size_t>(std::min(bytes, kExabyte) + padding, 512)};
}

size_t Ledger::limit(size_t capacity) const {
  return fraction_ ? static_cast<size_t>(*fraction_ * static_cast<double>(capacity)) : capacity;
}

bool Ledger::fits(Entry entry, size_t capacity) const {
  return allocated() + entry.rounded <= limit(capacity);
}

bool Ledger::charge(Entry entry, size_t capacity) {
  if (!fits(entry, capacity)) {
    return false;
  }
  const size_t pool = pool_of(entry);
  if (stats_.allocated_bytes[pool].current + static_cast<int64_t>(entry.rounded) >
      stats_.reserved_bytes[pool].current) {
    reserve_for(entry, limit(capacity));
  }
  increase(stats_.allocation, pool, 1);
  increase(stats_.allocated_bytes, pool, entry.rounded);
  increase(stats_.requested_bytes, pool, entry.requested);
  high_water_mark_ = std::max(high_water_mark_, allocated());
  return true;
}

void Ledger::reserve_for(Entry entry, size_t limit) {
  const size_t pool = pool_of(entry);
  if (reserved() + segment_for(entry) > limit) {
    // A nearly full card gives up all its slack and takes a segment of whatever is left.
    ++stats_.num_alloc_retries;
    for (const size_t each : {kSmallPool, kLargePool}) {
      decrease(stats_.reserved_bytes, each,
               stats_.reserved_bytes[each].current - stats_.allocated_bytes[each].current);
    }
  }
  increase(stats_.reserved_bytes, pool, std::min(segment_for(entry), limit - reserved()));
  increase(stats_.segment, pool, 1);
  ++stats_.num_device_alloc;
}

void Ledger::refund(Entry entry) {
  const size_t pool = pool_of(entry);
  decrease(stats_.allocation, pool, 1);
  decrease(stats_.allocated_bytes, pool, entry.rounded);
  decrease(stats_.requested_bytes, pool, entry.requested);
}

void Ledger::release_unused_segments() {
  for (const size_t pool : {kSmallPool, kLargePool}) {
    const size_t held = stats_.reserved_bytes[pool].current;
    const size_t needed =
        std::min(held, at::round_up<size_t>(stats_.allocated_bytes[pool].current, 2 * kMiB));
    decrease(stats_.reserved_bytes, pool, held - needed);
    const int64_t segments = stats_.segment[pool].current;
    const int64_t freed =
        segments -
        std::min({segments, stats_.allocation[pool].current,
                  static_cast<int64_t>(at::round_up<size_t>(needed, 2 * kMiB) / (2 * kMiB))});
    decrease(stats_.segment, pool, freed);
    stats_.num_device_free += freed;
  }
}

std::string Ledger::record_out_of_memory(Entry entry, size_t capacity, int card) {
  ++stats_.num_ooms;
  if (entry.requested >= kExabyte) {
    return "NPU out of memory. Tried to allocate more than 1EB memory.";
  }
  release_unused_segments();
  return c10::str("NPU out of memory. Tried to allocate ", format_size(segment_for(entry)),
                  " (NPU ", card, "; ", format_size(capacity), " total capacity; ",
                  format_size(allocated()), " already allocated; ", format_size(allocated()),
                  " current active; ", format_size(capacity - std::min(capacity, reserved())),
                  " free; ", fraction_ ? format_size(limit(capacity)) + " allowed; " : "",
                  format_size(reserved()),
                  " reserved in total by PyTorch).If reserved memory is >> allocated memory try "
                  "setting max_split_size_mb to avoid fragmentation.");
}

Ledger::Stats Ledger::stats() const {
  Stats stats = stats_;
  // No stream ever holds on to a freed block.
  stats.active = stats.allocation;
  stats.active_bytes = stats.allocated_bytes;
  return stats;
}

void Ledger::for_each_stat(void (Stat::*reset)()) {
  for (StatArray* pools : {&stats_.allocation, &stats_.segment, &stats_.allocated_bytes,
                           &stats_.reserved_bytes, &stats_.requested_bytes}) {
    for (Stat& stat : *pools) {
      (stat.*reset)();
    }
  }
}

void Ledger::reset_peaks() { for_each_stat(&Stat::reset_peak); }

void Ledger::reset_totals() {
  for_each_stat(&Stat::reset_accumulated);
  stats_.num_alloc_retries = stats_.num_ooms = stats_.num_device_alloc = stats_.num_device_free = 0;
}

}  // namespace npu_sim::runtime
