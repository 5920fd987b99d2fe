// Random generators. Each holds a CPU generator of its own, which is what CPU kernels accept.
#pragma once

#include <ATen/core/Generator.h>

namespace npu_sim::runtime {

// Neither initialises the device, so that a program can seed before it sets the environment.
const at::Generator& default_generator(c10::DeviceIndex card);
at::Generator new_generator(c10::DeviceIndex card);

// Throws if `generator` is not an npu generator.
const at::Generator& host_generator(const at::Generator& generator);

}  // namespace npu_sim::runtime
