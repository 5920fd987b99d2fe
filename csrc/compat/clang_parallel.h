// Lets at::parallel_for use torch's threads under Clang, which gets this file before every source.
// Clang's own OpenMP code needs LLVM's runtime, a second pool beside the GNU one in PyPI's torch.
// GCC's entry point is in both runtimes.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

#define INTRA_OP_PARALLEL

extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);

namespace at::internal {

class ThreadIdGuard;

template <class Body, class Guard = ThreadIdGuard>
void invoke_parallel(int64_t begin, int64_t end, int64_t grain, const Body& body) {
  std::atomic_flag failed;
  std::exception_ptr first_error;
  auto run_share = [&] {
    const auto parts_of = [&](int64_t size) { return (end - begin + size - 1) / size; };
    const int64_t threads =
        std::min<int64_t>(omp_get_num_threads(), parts_of(grain > 0 ? grain : 1));
    const int thread = omp_get_thread_num();
    const int64_t share = parts_of(threads);
    const int64_t first = begin + thread * share;
    if (first >= end) {
      return;
    }
    try {
      const Guard numbered(thread);
      body(first, std::min(end, first + share));
    } catch (...) {
      if (!failed.test_and_set()) {
        first_error = std::current_exception();
      }
    }
  };
  GOMP_parallel([](void* run) { (*static_cast<decltype(run_share)*>(run))(); }, &run_share, 0, 0);
  if (first_error) {
    std::rethrow_exception(first_error);
  }
}

}  // namespace at::internal
