// What ATen and the profiler ask of an accelerator.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "runtime/device.h"
#include "runtime/generator.h"
#include "runtime/memory/allocator.h"
#include "runtime/memory/pinned_memory.h"
#include "runtime/memory/storage_format.h"
#include "runtime/rules.h"

namespace npu_sim::runtime {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return card_count() > 0; }
  void init() const override { rules(); }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*card*/) const override {
    return is_initialized();
  }

  [[nodiscard]] c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(card_count());
  }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override { return current_card(); }
  void setCurrentDevice(c10::DeviceIndex card) const override { exchange_card(checked_card(card)); }
  [[nodiscard]] c10::DeviceIndex exchangeDevice(c10::DeviceIndex card) const override {
    return exchange_card(checked_card(card));
  }
  [[nodiscard]] c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex card) const override {
    return exchangeDevice(card);
  }

  // All cards share the host's address space, so a bare pointer can live on any of them.
  at::Device getDeviceFromPtr(void* /*data*/) const override { return {kNpu, current_card()}; }

  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex card) const override {
    return default_generator(checked_card(card));
  }
  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex card) const override {
    return new_generator(card == -1 ? card : checked_card(card));
  }

  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  [[nodiscard]] at::Allocator* getPinnedMemoryAllocator() const override {
    return pinned_allocator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(!rules().strict || !has_internal_format(*storage.unsafeGetStorageImpl()),
                "Try to resize a storage without base format");
    resize_storage(*storage.unsafeGetStorageImpl(), bytes);
  }
};

// An op's device time is the host time that it took.
struct ProfilerClock final : torch::profiler::impl::ProfilerStubs {
  using Event = torch::profiler::impl::ProfilerVoidEventStub;

  void record(c10::DeviceIndex* card, Event* event, int64_t* host_ns) const override {
    const int64_t now = c10::getTime();
    *event = std::make_shared<int64_t>(now);
    if (card != nullptr) {
      *card = current_card();
    }
    if (host_ns != nullptr) {
      *host_ns = now;
    }
  }

  float elapsed(const Event* start, const Event* end) const override {
    const auto ns = *static_cast<int64_t*>(end->get()) - *static_cast<int64_t*>(start->get());
    return static_cast<float>(ns) / 1000;
  }

  void onEachDevice(std::function<void(int)> visit) const override {
    for (int card = 0; card < card_count(); ++card) {
      visit(card);
    }
  }

  [[nodiscard]] bool enabled() const override { return true; }
  void synchronize() const override {}

  // These annotate a vendor profiler's timeline, and there is none.
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
};

const bool kRegistered = [] {
  c10::register_privateuse1_backend("npu");
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  torch::profiler::impl::registerPrivateUse1Methods(new ProfilerClock);
  return true;
}();

}  // namespace
}  // namespace npu_sim::runtime
