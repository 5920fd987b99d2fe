// Shares a pass over memory between PyTorch's threads.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>

namespace npu_sim::kernels {

// Below this many bytes of traffic per thread, starting the pool costs more than it saves.
inline constexpr int64_t kGrainBytes = 288 << 10;

// `effort` is the time that the work takes, as the bytes that a plain scan would read in it.
inline int64_t threads_for(int64_t effort) {
  return effort < 2 * kGrainBytes ? 1
                                  : std::min<int64_t>(effort / kGrainBytes, at::get_num_threads());
}

// Calls body(begin, end) on each thread's share of `count` units of work.
template <class Body>
void share(int64_t count, int64_t threads, const Body& body) {
  if (threads > 1) {
    at::parallel_for(0, count, at::divup(count, threads), body);
  } else if (count != 0) {
    body(0, count);
  }
}

}  // namespace npu_sim::kernels
