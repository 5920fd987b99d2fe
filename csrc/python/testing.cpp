#include "python/testing.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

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

struct CpuRouteCounter final : launch::Executor {
  void run(launch::Launch& launch, launch::KernelRef kernel) override {
    count += launch.on_chip ? 0 : 1;
    launch::host_executor().run(launch, kernel);
  }
  int64_t count = 0;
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
  // Calls `work`. Returns its result, and how many of its ops a card leaves to the CPU.
  module.def("count_cpu_routes", [](const pybind11::function& work) {
    CpuRouteCounter counter;
    launch::Executor& outer = launch::exchange_executor(counter);
    const auto restore = c10::make_scope_exit([&] { launch::exchange_executor(outer); });
    const pybind11::object result = work();
    return pybind11::make_tuple(result, counter.count);
  });
  module.def("block_launches", [](bool blocked) {
    static Blocker blocker;
    launch::exchange_executor(blocked ? blocker : launch::host_executor());
  });
}

}  // namespace npu_sim::python
