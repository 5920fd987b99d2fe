// The allocator, the flag and the trace path from many threads, for ThreadSanitizer.
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <gtest/gtest.h>

#include <thread>

#include "op/listener.h"
#include "runtime/device.h"
#include "runtime/memory/allocator.h"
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
      runtime::card_allocator(0)->emptyCache({});
    }
  });
  for (c10::DeviceIndex card = 0; card < kCards; ++card) {
    const auto allocations = runtime::card_allocator(card)->getDeviceStats(card).allocation[0];
    EXPECT_EQ(allocations.current, 0);
    EXPECT_GE(allocations.freed, kRounds * kThreads / kCards);
  }
}

struct Counter final : op::Listener {
  bool on_finding(const op::Finding& finding) override {
    overflowed_elements += finding.count;
    return false;
  }

  std::atomic<int64_t> overflowed_elements = 0;
};

TEST(Concurrency, FlagsAndEventsStayWithTheirCard) {
  const runtime::ChipOverride chip("Ascend910A", std::nullopt, std::nullopt);
  Counter counter;
  op::add_listener(&counter);
  on_each_thread([](const at::TensorOptions& options, int /*round*/) {
    const bool overflows = options.device().index() % 2 == 1;
    EXPECT_EQ(at::full({3}, overflows ? 12 : 0, options).exp().max().item<float>(),
              overflows ? 65504 : 1);
  });
  op::remove_listener(&counter);
  EXPECT_EQ(counter.overflowed_elements, 3 * kRounds * kThreads / 2);
  for (int card = 0; card < kCards; ++card) {
    EXPECT_EQ(runtime::overflow_flag(card), card % 2 == 1);
  }
}

// A 910A refuses bf16 and a 950 overflows it. Only an op that saw both chips could saturate it.
TEST(Concurrency, EachOpSeesOneChip) {
  std::atomic<int> refused = 0;
  std::atomic<int> ran = 0;
  on_each_thread([&](const at::TensorOptions& options, int round) {
    const at::Tensor input = at::full({4096}, 100, at::kBFloat16).to(options.device());
    const runtime::ChipOverride chip(round % 2 == 0 ? "910A" : "950", std::nullopt, std::nullopt);
    try {
      EXPECT_TRUE(input.exp().cpu().isinf().all().item<bool>());
      ++ran;
    } catch (const c10::Error& error) {
      EXPECT_NE(error.msg().find("DT_BFLOAT16"), std::string::npos);
      ++refused;
    }
  });
  EXPECT_GT(refused, 0);
  EXPECT_GT(ran, 0);
  EXPECT_EQ(runtime::rules().chip.name, "Ascend950");
}

}  // namespace
}  // namespace npu_sim
