// The allocator, the flag and the trace path from many threads, for ThreadSanitizer.
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <gtest/gtest.h>

#include <thread>

#include "policy/events.h"
#include "runtime/device.h"
#include "runtime/memory/pinned_memory.h"
#include "runtime/overflow_flag.h"
#include "runtime/rules.h"

namespace npu_sim {
namespace {

constexpr int kThreads = 8;
constexpr int kCards = 4;
constexpr int kRounds = 200;

template <class Work>
void on_each_thread(const Work& work) {
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&work, thread] {
      const c10::Device card(runtime::kNpu, static_cast<c10::DeviceIndex>(thread % kCards));
      for (int round = 0; round < kRounds; ++round) {
        work(at::TensorOptions(card).dtype(at::kHalf), round);
      }
    });
  }
}

TEST(Concurrency, AccountsAddUp) {
  on_each_thread([](const at::TensorOptions& options, int round) {
    const at::Tensor tensor = at::empty({int64_t{1} << (round % 22)}, options);
    const c10::DataPtr pinned = runtime::pinned_allocator()->allocate(tensor.nbytes());
    EXPECT_TRUE(runtime::is_pinned(pinned.get()));
    if (round % 50 == 0) {
      c10::getDeviceAllocator(runtime::kNpu)->emptyCache();
    }
  });
  for (c10::DeviceIndex card = 0; card < kCards; ++card) {
    const auto allocations =
        c10::getDeviceAllocator(runtime::kNpu)->getDeviceStats(card).allocation[0];
    EXPECT_EQ(allocations.current, 0);
    EXPECT_GE(allocations.freed, kRounds * kThreads / kCards);
  }
}

struct Counter final : policy::Observer {
  void on_event(const policy::Event& event) override { overflowed_elements += event.count; }
  void on_op() override {}
  void on_peak(double /*magnitude*/, c10::ScalarType /*dtype*/) override {}

  std::atomic<int64_t> overflowed_elements = 0;
};

TEST(Concurrency, FlagsAndEventsStayWithTheirCard) {
  const runtime::ChipOverride chip("Ascend910A", std::nullopt, std::nullopt);
  Counter counter;
  policy::active_observer = &counter;
  on_each_thread([](const at::TensorOptions& options, int /*round*/) {
    const bool overflows = options.device().index() % 2 == 1;
    EXPECT_EQ(at::full({3}, overflows ? 12 : 0, options).exp().max().item<float>(),
              overflows ? 65504 : 1);
  });
  policy::active_observer = nullptr;
  EXPECT_EQ(counter.overflowed_elements, 3 * kRounds * kThreads / 2);
  for (int card = 0; card < kCards; ++card) {
    EXPECT_EQ(runtime::overflow_flag(card), card % 2 == 1);
  }
}

TEST(Concurrency, EachOpSeesOneChip) {
  on_each_thread([](const at::TensorOptions& options, int round) {
    const runtime::ChipOverride chip(round % 2 == 0 ? "910A" : "950", std::nullopt, std::nullopt);
    const auto result = at::full({}, 12, options).exp().item<float>();
    EXPECT_TRUE(result == 65504 || std::isinf(result));
  });
  EXPECT_EQ(runtime::rules().chip.name, "Ascend950");
}

}  // namespace
}  // namespace npu_sim
