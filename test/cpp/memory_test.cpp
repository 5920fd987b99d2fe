#include <gtest/gtest.h>
#include <malloc.h>

#include <cstring>
#include <random>

#include "chip/chip.h"
#include "runtime/memory/host_memory.h"
#include "runtime/memory/ledger.h"
#include "runtime/memory/page_pool.h"

namespace npu_sim::runtime {
namespace {

using chip::kMiB;

TEST(HostMemory, SmallBlocksHoldWhatWasAsked) {
  for (size_t bytes = 1; bytes < 131'072; ++bytes) {
    const c10::DataPtr block = allocate_host_memory(bytes);
    ASSERT_GE(malloc_usable_size(block.get()), bytes);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block.get()) % 64, 0U);
  }
}

TEST(PagePool, MergesFreedNeighboursForReuse) {
  PagePool pool(64 * kMiB);
  void* upper = pool.allocate(16 * kMiB);
  void* lower = pool.allocate(16 * kMiB);
  EXPECT_TRUE(pool.free(upper));
  EXPECT_TRUE(pool.free(lower));
  EXPECT_EQ(pool.allocate(32 * kMiB), lower);
  EXPECT_FALSE(pool.free(&pool));
  EXPECT_TRUE(pool.free(lower));
  pool.trim(0);
  EXPECT_EQ(pool.cached_bytes(), 0U);
}

TEST(PagePool, GivesEachSizeOfALoopItsOwnPlace) {
  PagePool pool(64 * kMiB);
  const auto temporary = [&](size_t bytes) {
    auto* block = static_cast<char*>(pool.allocate(bytes));
    EXPECT_TRUE(pool.free(block));
    return block;
  };
  char* large = temporary(8 * kMiB);
  char* small = temporary(4 * kMiB);
  EXPECT_TRUE(small + 4 * kMiB <= large || large + 8 * kMiB <= small);
  EXPECT_EQ(temporary(8 * kMiB), large);
  EXPECT_EQ(temporary(4 * kMiB), small);
}

TEST(PagePool, BlocksNeverOverlapAndTheCacheIsBounded) {
  PagePool pool(16 * kMiB);
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  std::map<char*, size_t> live;
  for (int step = 0; step < 5000; ++step) {
    if (live.size() > random() % 20) {
      const auto block = std::next(live.begin(), random() % live.size());
      EXPECT_EQ(*block->first, static_cast<char>(block->second));
      ASSERT_TRUE(pool.free(block->first));
      live.erase(block);
      // Pieces smaller than a huge page stay, one on each side of a live block at most.
      EXPECT_LE(pool.cached_bytes(), (16 + 4 * (live.size() + 1)) * kMiB);
    } else {
      const size_t bytes = 1 + random() % (8 * kMiB);
      const auto block = live.emplace(static_cast<char*>(pool.allocate(bytes)), bytes).first;
      *block->first = static_cast<char>(bytes);
      EXPECT_TRUE(std::next(block) == live.end() ||
                  block->first + bytes <= std::next(block)->first);
      EXPECT_TRUE(block == live.begin() ||
                  std::prev(block)->first + std::prev(block)->second <= block->first);
    }
  }
}

TEST(Ledger, AFullCardChangesNothing) {
  Ledger ledger;
  const auto entry = Ledger::entry_for(3 * kMiB, 32);
  EXPECT_EQ(entry.rounded, 3 * kMiB + 512);
  EXPECT_TRUE(ledger.charge(entry, 6 * kMiB));
  EXPECT_FALSE(ledger.charge(entry, 6 * kMiB));
  EXPECT_EQ(ledger.allocated(), entry.rounded);
  EXPECT_TRUE(ledger.charge(Ledger::entry_for(1, 32), 6 * kMiB));
  EXPECT_LE(ledger.reserved(), 6 * kMiB);
  ledger.refund(entry);
  ledger.release_unused_segments();
  EXPECT_EQ(ledger.reserved(), 2 * kMiB);
}

}  // namespace
}  // namespace npu_sim::runtime
