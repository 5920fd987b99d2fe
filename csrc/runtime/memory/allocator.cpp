#include "runtime/memory/allocator.h"

#include <ATen/Context.h>

#include <array>
#include <cstring>

#include "chip/settings.h"
#include "runtime/device.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/memory/block.h"
#include "runtime/memory/host_memory.h"
#include "runtime/memory/ledger.h"
#include "runtime/rules.h"

namespace npu_sim::runtime {
namespace {

std::atomic<void (*)(const std::string&)> out_of_memory_listener = nullptr;
std::atomic<bool> opted_into_filling = false;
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

c10::DataPtr wrap(std::unique_ptr<Block> block, c10::DataPtr host) {
  void* data = host.get();
  block->hold(std::move(host));
  const c10::Device device(kNpu, block->card);
  return {data, block.release(), Block::destroy, device};
}

class Allocator final : public compat::DeviceAllocator {
 public:
  c10::DeviceIndex card = -1;

  c10::DataPtr allocate(size_t bytes) override {
    const c10::DeviceIndex chosen = card == -1 ? checked_card(card) : card;
    if (bytes == 0) {
      return {nullptr, c10::Device(kNpu, chosen)};
    }
    auto block = std::make_unique<Block>(bytes, chosen);
    return wrap(std::move(block), allocate_host_memory(bytes));
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  [[nodiscard]] bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return !data || Block::of(data) != nullptr;
  }
  bool initialized() override { return is_initialized(); }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (Block* block = Block::of(data)) {
      block->record_use(Stream::of(stream));
    }
  }

  void emptyCache(compat::PoolId /*pool*/) override {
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

Block::Block(size_t bytes, c10::DeviceIndex index)
    : card(index), stream(Stream::current(index)), entry_(entry_for(bytes)) {
  const size_t capacity = rules().capacity;
  if (!with_ledger(card, [&](Ledger& ledger) {
        const bool injected = allocations_until_failure == 0;
        allocations_until_failure -= allocations_until_failure >= 0 ? 1 : 0;
        return !injected && ledger.charge(entry_, capacity);
      })) {
    throw_out_of_memory(entry_, card);
  }
}

Block::~Block() {
  with_ledger(card, [&](Ledger& ledger) { ledger.refund(entry_); });
  report_to_profiler(-1);
}

void Block::record_use(const Stream& user) {
  with_ledger(card, [&](Ledger& /*ledger*/) {
    if (&user != &stream && std::ranges::count(other_users_, &user) == 0) {
      other_users_.push_back(&user);
    }
  });
}

void Block::report_to_profiler(int64_t sign) const {
  if (c10::memoryProfilingEnabled() && host_) {
    const auto [allocated, reserved] = with_ledger(
        card, [](Ledger& ledger) { return std::pair(ledger.allocated(), ledger.reserved()); });
    c10::reportMemoryUsageToProfiler(host_.get(), sign * static_cast<int64_t>(entry_.rounded),
                                     allocated, reserved, c10::Device(kNpu, card));
  }
}

compat::DeviceAllocator* card_allocator(c10::DeviceIndex card) { return &(*card_allocators)[card]; }

c10::DataPtr move_to_card(c10::DataPtr& host, size_t bytes, c10::DeviceIndex card) {
  if (bytes == 0) {
    return {nullptr, c10::Device(kNpu, card)};
  }
  auto block = std::make_unique<Block>(bytes, card);
  return wrap(std::move(block), std::move(host));
}

bool has_room(size_t bytes, c10::DeviceIndex card) {
  const Ledger::Entry entry = entry_for(bytes);
  const size_t capacity = rules().capacity;
  return with_ledger(card, [&](Ledger& ledger) {
    return allocations_until_failure < 0 && ledger.fits(entry, capacity);
  });
}

void check_host_request(size_t bytes, c10::DeviceIndex card) {
  const size_t allocated = with_ledger(card, [](Ledger& ledger) { return ledger.allocated(); });
  // Scratch is a few copies of the operands, or a result in a wider dtype.
  const bool may_be_scratch =
      bytes < physical_host_bytes() && (bytes / 4 <= allocated || has_room(bytes / 2, card));
  if (!may_be_scratch && !has_room(bytes, card)) {
    throw_out_of_memory(entry_for(bytes), card);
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

void opt_into_filling_memory() { opted_into_filling = true; }

bool fills_fresh_memory() {
  return opted_into_filling && at::globalContext().deterministicAlgorithms() &&
         at::globalContext().deterministicFillUninitializedMemory();
}

double memory_fraction(c10::DeviceIndex card) {
  return with_ledger(checked_card(card), [](Ledger& ledger) { return ledger.fraction(); });
}

void set_memory_fraction(double fraction, c10::DeviceIndex card) {
  TORCH_CHECK_VALUE(fraction >= 0 && fraction <= 1, "Invalid fraction value: ", fraction,
                    ". Allowed range: 0~1");
  with_ledger(checked_card(card), [&](Ledger& ledger) { ledger.set_fraction(fraction); });
}

void set_memory_fraction_of_all_cards(double fraction) {
  for (c10::DeviceIndex card = 0; card < chip::kMaxCards; ++card) {
    with_ledger(card, [&](Ledger& ledger) { ledger.set_fraction(fraction); });
  }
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
