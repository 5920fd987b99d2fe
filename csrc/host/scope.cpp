#include "host/scope.h"

#include <c10/core/CPUAllocator.h>

#include "runtime/memory/allocator.h"
#include "runtime/memory/host_memory.h"

namespace npu_sim::host {
namespace {

thread_local c10::DeviceIndex served_card = -1;

// A kernel's scratch is not device memory, and results are charged only once they exist. But a
// request this large is looked at before it can exhaust the host.
constexpr size_t kCheckedBytes = size_t{1} << 30;

// Outside a Scope it is the allocator that it replaced.
class CpuAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (served_card == -1) {
      return original->allocate(bytes);
    }
    if (bytes >= kCheckedBytes) {
      runtime::check_host_request(bytes, served_card);
    }
    return runtime::allocate_host_memory(bytes);
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) {
      if (!runtime::free_pooled_memory(data)) {
        original->raw_deallocate(data);
      }
    };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static inline c10::Allocator* const original = c10::GetCPUAllocator();
};

const bool kInstalled = (c10::SetCPUAllocator(new CpuAllocator), true);

}  // namespace

Scope::Scope(c10::DeviceIndex card)
    : outer_card_(std::exchange(served_card, card)),
      below_autograd_(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                      c10::autocast_dispatch_keyset) {}

Scope::~Scope() { served_card = outer_card_; }

}  // namespace npu_sim::host
