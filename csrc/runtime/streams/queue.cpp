#include "runtime/streams/queue.h"

#include <ATen/Parallel.h>

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace npu_sim::runtime {
namespace {

// One lock guards every queue. Never destroyed, since threads may outlive static destruction.
struct Shared {
  std::mutex mutex;
  std::condition_variable changed;
  int unfinished_jobs = 0;
  int awake_threads = 0;
  bool stopped = false;
  std::exception_ptr unreported;
};
Shared& shared = *new Shared;

thread_local const Queue* served_queue = nullptr;

template <class Change>
void update(const Change& change) {
  const std::scoped_lock lock(shared.mutex);
  change();
  shared.changed.notify_all();
}

void execute(const Queue::Job& job) {
  std::exception_ptr error;
  try {
    job.run();
  } catch (...) {
    error = std::current_exception();
    update([&] { shared.unreported = shared.unreported ? shared.unreported : error; });
  }
  job.finish(error);
}

// A second OpenMP pool would slow every parallel op in the process.
void use_one_thread() {
#ifdef _OPENMP
  at::get_num_threads();  // These two set the thread up, and must not do so afterwards.
  at::internal::lazy_init_num_threads();
  omp_set_num_threads(1);
#endif
}

}  // namespace

void Queue::submit(Job job, bool waits) {
  if (served_queue == this) {
    return execute(job);
  }
  std::unique_lock lock(shared.mutex);
  if (waits && !busy_) {
    busy_ = true;
    lock.unlock();
    execute(job);
    lock.lock();
    busy_ = false;
    shared.changed.notify_all();
  } else {
    jobs_.push_back(std::move(job));
    ++shared.unfinished_jobs;
  }
  if (!jobs_.empty() && !std::exchange(busy_, true)) {
    ++shared.awake_threads;
    std::thread([self = shared_from_this()] { self->serve(); }).detach();
  }
}

void Queue::serve() {
  use_one_thread();
  served_queue = this;
  std::unique_lock lock(shared.mutex);
  while (!jobs_.empty()) {
    {
      const Job job = std::exchange(jobs_.front(), {});
      jobs_.pop_front();
      lock.unlock();
      execute(job);
    }
    lock.lock();
    --shared.unfinished_jobs;
  }
  busy_ = false;
  --shared.awake_threads;
  shared.changed.notify_all();
}

void Queue::drain() const {
  std::unique_lock lock(shared.mutex);
  shared.changed.wait(lock, [&] { return !busy_ || served_queue == this; });
}

void Queue::synchronize_all() {
  std::unique_lock lock(shared.mutex);
  shared.changed.wait(lock, [] { return shared.unfinished_jobs == 0 || served_queue != nullptr; });
  if (shared.unreported) {
    std::rethrow_exception(std::exchange(shared.unreported, nullptr));
  }
}

void Queue::note_reported(const std::exception_ptr& error) {
  update([&] { shared.unreported = shared.unreported == error ? nullptr : shared.unreported; });
}

void Queue::stop_all() {
  std::unique_lock lock(shared.mutex);
  shared.changed.wait(lock, [] { return shared.awake_threads == 0; });
  shared.stopped = true;
}

Queue::Waiting::Waiting() {
  if (served_queue != nullptr) {
    update([] { --shared.awake_threads; });
  }
}

Queue::Waiting::~Waiting() {
  if (served_queue != nullptr) {
    std::unique_lock lock(shared.mutex);
    shared.changed.wait(lock, [] { return !shared.stopped; });
    ++shared.awake_threads;
  }
}

}  // namespace npu_sim::runtime
