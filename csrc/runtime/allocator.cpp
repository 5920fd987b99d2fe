#include "runtime/allocator.h"

#include <array>
#include <cstring>

#include "chip/settings.h"
#include "runtime/device.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/free_list.h"
#include "runtime/host_memory.h"
#include "runtime/ledger.h"
#include "runtime/rules.h"

namespace npu_sim::runtime {
namespace {

std::atomic<void (*)(const std::string&)> out_of_memory_listener = nullptr;
int64_t allocations_until_failure = -1;  // Guarded like the ledgers.

// Never destroyed, since tensors may outlive static destruction.
auto* const ledgers = new std::array<Ledger, chip::kMaxCards>;

template <class Use>
auto with_ledger(c10::DeviceIndex card, const Use& use) {
  const std::scoped_lock lock(fork_safe_mutex<Ledger>());
  return use((*ledgers)[card]);
}

Ledger::Entry entry_for(size_t bytes) {
  return Ledger::entry_for(bytes, rules().chip.family->allocation_padding);
}

[[noreturn]] void throw_out_of_memory(Ledger::Entry entry, c10::DeviceIndex card) {
  const size_t capacity = rules().capacity;
  const std::string message = with_ledger(
      card, [&](Ledger& ledger) { return ledger.record_out_of_memory(entry, capacity, card); });
  if (const auto listener = out_of_memory_listener.load()) {
    listener(message);
  }
  TORCH_CHECK_WITH(OutOfMemoryError, false, message);
}

// The context of a device DataPtr. It holds a charge for as long as it lives.
class Block final : public Recycled<Block, 256> {
 public:
  Block(size_t bytes, c10::DeviceIndex card) : entry_(entry_for(bytes)), card_(card) {
    const size_t capacity = rules().capacity;
    if (!with_ledger(card, [&](Ledger& ledger) {
          const bool injected = allocations_until_failure == 0;
          allocations_until_failure -= allocations_until_failure >= 0 ? 1 : 0;
          return !injected && ledger.charge(entry_, capacity);
        })) {
      throw_out_of_memory(entry_, card);
    }
  }

  ~Block() {
    with_ledger(card_, [&](Ledger& ledger) { ledger.refund(entry_); });
    report_to_profiler(-1);
  }

  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  static void destroy(void* block) { delete static_cast<Block*>(block); }

  static c10::DataPtr wrap(std::unique_ptr<Block> block, c10::DataPtr host) {
    block->host_ = std::move(host);
    block->report_to_profiler(1);
    void* data = block->host_.get();
    const c10::Device device(kNpu, block->card_);
    return {data, block.release(), destroy, device};
  }

 private:
  void report_to_profiler(int64_t sign) const {
    if (c10::memoryProfilingEnabled() && host_) {
      const auto [allocated, reserved] = with_ledger(
          card_, [](Ledger& ledger) { return std::pair(ledger.allocated(), ledger.reserved()); });
      c10::reportMemoryUsageToProfiler(host_.get(), sign * static_cast<int64_t>(entry_.rounded),
                                       allocated, reserved, c10::Device(kNpu, card_));
    }
  }

  c10::DataPtr host_;
  Ledger::Entry entry_;
  c10::DeviceIndex card_;
};

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DeviceIndex card = -1;

  c10::DataPtr allocate(size_t bytes) override {
    const c10::DeviceIndex chosen = card == -1 ? checked_card(card) : card;
    if (bytes == 0) {
      return {nullptr, c10::Device(kNpu, chosen)};
    }
    auto block = std::make_unique<Block>(bytes, chosen);
    return Block::wrap(std::move(block), allocate_host_memory(bytes));
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  [[nodiscard]] bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return !data || data.get_deleter() == Block::destroy;
  }
  bool initialized() override { return is_initialized(); }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    for (c10::DeviceIndex each = 0; each < chip::kMaxCards; ++each) {
      with_ledger(each, [](Ledger& ledger) { ledger.release_unused_segments(); });
    }
    release_cached_host_memory();
  }

  Ledger::Stats getDeviceStats(c10::DeviceIndex index) override {
    return with_ledger(checked_card(index), [](Ledger& ledger) { return ledger.stats(); });
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    with_ledger(checked_card(index), [](Ledger& ledger) { ledger.reset_totals(); });
  }
  void resetPeakStats(c10::DeviceIndex index) override {
    with_ledger(checked_card(index), [](Ledger& ledger) { ledger.reset_peaks(); });
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const size_t capacity = rules().capacity;
    const size_t reserved =
        with_ledger(checked_card(index), [](Ledger& ledger) { return ledger.reserved(); });
    return {capacity - std::min(capacity, reserved), capacity};
  }
};

auto* const card_allocators = [] {
  auto* allocators = new std::array<Allocator, chip::kMaxCards>;
  for (c10::DeviceIndex card = 0; card < chip::kMaxCards; ++card) {
    (*allocators)[card].card = card;
  }
  c10::SetAllocator(kNpu, new Allocator);
  return allocators;
}();

}  // namespace

c10::Allocator* card_allocator(c10::DeviceIndex card) { return &(*card_allocators)[card]; }

c10::DataPtr move_to_card(c10::DataPtr& host, size_t bytes, c10::DeviceIndex card) {
  if (bytes == 0) {
    return {nullptr, c10::Device(kNpu, card)};
  }
  auto block = std::make_unique<Block>(bytes, card);
  return Block::wrap(std::move(block), std::move(host));
}

void check_room(size_t bytes, c10::DeviceIndex card) {
  const Ledger::Entry entry = entry_for(bytes);
  const size_t capacity = rules().capacity;
  if (!with_ledger(card, [&](Ledger& ledger) { return ledger.fits(entry, capacity); })) {
    throw_out_of_memory(entry, card);
  }
}

void resize_storage(c10::StorageImpl& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr resized = card_allocator(storage.device().index())->allocate(bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes()); kept != 0) {
    std::memcpy(resized.get(), storage.data(), kept);
  }
  storage.set_data_ptr(std::move(resized));
  storage.set_nbytes(bytes);
}

void set_memory_fraction(double fraction, c10::DeviceIndex card) {
  TORCH_CHECK_VALUE(fraction >= 0 && fraction <= 1, "Invalid fraction value: ", fraction,
                    ". Allowed range: 0~1");
  with_ledger(checked_card(card), [&](Ledger& ledger) { ledger.set_fraction(fraction); });
}

size_t take_high_water_mark(c10::DeviceIndex card) {
  return with_ledger(checked_card(card),
                     [](Ledger& ledger) { return ledger.take_high_water_mark(); });
}

void set_out_of_memory_listener(void (*listener)(const std::string&)) {
  out_of_memory_listener = listener;
}

void fail_allocation_after(int64_t count) {
  const std::scoped_lock lock(fork_safe_mutex<Ledger>());
  allocations_until_failure = count;
}

}  // namespace npu_sim::runtime
