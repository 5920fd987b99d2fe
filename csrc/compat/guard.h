#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "compat/version.h"

namespace npu_sim::compat {

struct Guard : c10::impl::DeviceGuardImplInterface {
  // One bit per ScalarType.
  [[nodiscard]] virtual uint64_t unsupported_dtypes() const = 0;

#if !NPU_SIM_TORCH_BEFORE(2, 10)
  [[nodiscard]] c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const final {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits &= ~unsupported_dtypes();
    return capability;
  }
#endif
};

}  // namespace npu_sim::compat
