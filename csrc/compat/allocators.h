// The allocator interfaces of torch 2.10, completed where an older one lacks a part.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "compat/version.h"

namespace npu_sim::compat {

#if NPU_SIM_TORCH_BEFORE(2, 8)
using c10::CachingDeviceAllocator::format_size;

struct HostAllocator : c10::Allocator {
  virtual bool record_event(void* data, void* context, c10::Stream stream) = 0;
  virtual void empty_cache() = 0;
  virtual at::HostStats get_stats() = 0;
  virtual void reset_accumulated_stats() = 0;
  virtual void reset_peak_stats() = 0;
};
inline void set_host_allocator(c10::DeviceType /*type*/, HostAllocator* /*allocator*/) {}
#else
using at::HostAllocator;
using c10::CachingAllocator::format_size;

inline void set_host_allocator(c10::DeviceType type, HostAllocator* allocator) {
  at::setHostAllocator(type, allocator);
}
#endif

inline at::HostStats host_stats(c10::CachingAllocator::Stat blocks,
                                c10::CachingAllocator::Stat bytes) {
  at::HostStats stats;
  stats.allocated_bytes = bytes;
#if NPU_SIM_TORCH_BEFORE(2, 10)
  stats.allocation = blocks;
#else
  stats.allocations = stats.active_requests = blocks;
  stats.active_bytes = bytes;
#endif
  return stats;
}

using PoolId = std::pair<unsigned long long, unsigned long long>;

#if NPU_SIM_TORCH_BEFORE(2, 9)
struct DeviceAllocator : c10::Allocator {
  virtual bool initialized() = 0;
  virtual void emptyCache(PoolId pool) = 0;
  virtual void recordStream(const c10::DataPtr& data, c10::Stream stream) = 0;
  virtual c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex card) = 0;
  virtual void resetAccumulatedStats(c10::DeviceIndex card) = 0;
  virtual void resetPeakStats(c10::DeviceIndex card) = 0;
  virtual std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex card) = 0;
};
#elif NPU_SIM_TORCH_BEFORE(2, 10)
struct DeviceAllocator : c10::DeviceAllocator {
  virtual std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex card) = 0;
};
#else
using c10::DeviceAllocator;
#endif

}  // namespace npu_sim::compat
