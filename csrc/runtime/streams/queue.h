// Work that has to wait for other processes, and so goes on behind the caller's back.
#pragma once

#include <deque>
#include <functional>
#include <memory>

namespace npu_sim::runtime {

// Runs jobs in order, on a thread that lasts only while there are any.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  struct Job {
    std::function<void()> run;

    // Gets what `run` threw, or null.
    std::function<void(std::exception_ptr)> finish;
  };

  // The job runs on the calling thread if nothing is ahead of it and the caller `waits` anyway. A
  // job that another's `finish` submits goes next, since that may wait for it.
  void submit(Job job, bool waits);
  void drain() const;

  // Waits for every queue, and throws the first error that nobody has been told of.
  static void synchronize_all();
  static void note_reported(const std::exception_ptr& error);

  // A thread that touches Python while that shuts down aborts the process. After this, none of
  // ours will: those that still wait for a peer never come back.
  static void stop_all();

  // While this lives, the job only waits for a peer, and stop_all() does not wait for it.
  class Waiting {
   public:
    Waiting();
    ~Waiting();
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
  };

 private:
  void serve();

  std::deque<Job> jobs_;
  bool busy_ = false;
};

}  // namespace npu_sim::runtime
