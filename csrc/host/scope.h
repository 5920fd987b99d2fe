#pragma once

#include <c10/core/Device.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace npu_sim::host {

// While this lives, the thread's CPU ops work for a card: they allocate from the device's pool, and
// neither autograd nor autocast sees them.
class Scope {
 public:
  explicit Scope(c10::DeviceIndex card);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  c10::DeviceIndex outer_card_;
  c10::impl::ExcludeDispatchKeyGuard below_autograd_;
};

}  // namespace npu_sim::host
