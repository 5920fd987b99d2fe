// Random generators. As on real accelerators, a generator's state is a seed and an offset, which
// is what DTensor assumes. Each op draws from a CPU generator that is keyed by the two.
#pragma once

#include <ATen/core/Generator.h>

namespace npu_sim::runtime {

// Neither initialises the device, so that a program can seed before it sets the environment.
const at::Generator& default_generator(c10::DeviceIndex card);
at::Generator new_generator(c10::DeviceIndex card);

// The CPU generator that is keyed by these. It is valid until the thread's next call.
const at::Generator& host_generator(uint64_t seed, uint64_t offset);

// The same for one op, advancing the offset. Throws if `generator` is not an npu generator.
const at::Generator& next_host_generator(const at::Generator& generator);

}  // namespace npu_sim::runtime
