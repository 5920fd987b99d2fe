// Random generators. As on real accelerators, a generator's state is a seed and an offset, which
// is what DTensor assumes. Each op draws from a CPU generator that is keyed by the two.
#pragma once

#include <ATen/core/Generator.h>

namespace npu_sim::runtime {

// Neither initialises the device, so that a program can seed before it sets the environment.
const at::Generator& default_generator(c10::DeviceIndex card);
at::Generator new_generator(c10::DeviceIndex card);

// Advances the offset, and returns the CPU generator for one op. It is valid until the thread's
// next call. Throws if `generator` is not an npu generator.
const at::Generator& next_host_generator(const at::Generator& generator);

}  // namespace npu_sim::runtime
