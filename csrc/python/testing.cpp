#include "python/testing.h"

#include <ATen/CPUGeneratorImpl.h>

#include "launch/launch.h"
#include "runtime/generator.h"
#include "runtime/memory/allocator.h"
#include "runtime/memory/host_memory.h"

namespace npu_sim::python {
namespace {

// Whatever still happens on a card under this executor has bypassed the launch path.
struct Blocker final : launch::Executor {
  void run(launch::Launch& launch, launch::KernelRef /*kernel*/) override {
    TORCH_CHECK(false, "blocked ", launch.op.name);
  }
};

}  // namespace

void bind_testing(pybind11::module_& module) {
  module.def("cpu_kernel_calls", op::Args::cpu_kernel_calls);
  module.def("cached_host_bytes", runtime::cached_host_bytes);
  module.def("fail_allocation_after", runtime::fail_allocation_after);
  // Has the CPU's next random op draw what a freshly seeded card's would.
  module.def("seed_cpu_like_a_card", [](uint64_t seed) {
    auto* cpu = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
    cpu->set_current_seed(seed);
    cpu->set_engine(runtime::host_generator(seed, 0).get<at::CPUGeneratorImpl>()->engine());
  });
  module.def("block_launches", [](bool blocked) {
    static Blocker blocker;
    launch::exchange_executor(blocked ? blocker : launch::host_executor());
  });
}

}  // namespace npu_sim::python
