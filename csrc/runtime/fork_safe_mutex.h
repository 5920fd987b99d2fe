#pragma once

#include <pthread.h>

#include <mutex>

namespace npu_sim::runtime {

// The one mutex of `Owner`. fork() holds it, so that a child never inherits it locked by a thread
// that the child lacks. No code may hold two of these at once.
template <class Owner>
std::mutex& fork_safe_mutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

}  // namespace npu_sim::runtime
