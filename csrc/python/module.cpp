// torch_npu_sim._C. Loading it registers the device.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "host/alias.h"
#include "launch/install.h"
#include "python/distributed.h"
#include "python/graph.h"
#include "python/testing.h"
#include "python/trace.h"
#include "runtime/device.h"
#include "runtime/generator.h"
#include "runtime/memory/allocator.h"
#include "runtime/memory/allocator_settings.h"
#include "runtime/memory/shared_memory.h"
#include "runtime/memory/storage_format.h"
#include "runtime/options.h"
#include "runtime/overflow_flag.h"
#include "runtime/rules.h"

namespace npu_sim::python {
namespace {

namespace py = pybind11;
using runtime::Rules;

// Turns c10's errors and warnings into Python's.
template <class Function>
void def(py::module_& module, const char* name, Function function) {
  module.def(name, torch::wrap_pybind_function(std::move(function)));
}

void bind_rules(py::module_& module) {
  py::class_<Rules>(module, "Rules")
      .def_readonly("chip", &Rules::chip)
      .def_readonly("saturate", &Rules::saturate)
      .def_readonly("strict", &Rules::strict)
      .def_readonly("capacity", &Rules::capacity);
  def(module, "rules", [] { return runtime::rules(); });
  def(module, "is_initialized", [] { return runtime::is_initialized(); });
  def(module, "init", [] { runtime::mark_in_use(); });
  def(module, "in_bad_fork", [] { return runtime::in_bad_fork(); });
  def(module, "card_count", [] { return runtime::card_count(); });

  using Override = std::optional<runtime::ChipOverride>;
  struct OverrideHandle {
    Override active;
  };
  py::class_<OverrideHandle>(module, "ChipOverride").def("close", [](OverrideHandle& handle) {
    handle.active.reset();
  });
  def(module, "override_chip",
      [](const std::string& name, std::optional<bool> saturate, std::optional<bool> strict) {
        auto handle = std::make_unique<OverrideHandle>();
        try {
          handle->active.emplace(name, saturate, strict);
        } catch (const std::invalid_argument& error) {
          TORCH_CHECK_VALUE(false, error.what());
        }
        return handle;
      });
}

void bind_options(py::module_& module) {
  using runtime::Options;
  py::class_<Options> options(module, "Options");
  const auto bind = [&]<class Value>(const char* name, std::atomic<Value> Options::* field) {
    options.def_property(
        name, [=](const Options& all) { return (all.*field).load(); },
        [=](Options& all, Value value) { all.*field = value; });
  };
  bind("jit_compile", &Options::jit_compile);
  bind("fp32_to_fp16", &Options::fp32_to_fp16);
  bind("cube_math_type", &Options::cube_math_type);
  bind("conv_hf32", &Options::conv_hf32);
  bind("matmul_hf32", &Options::matmul_hf32);
  bind("compatible", &Options::compatible);
  module.def("options", runtime::options, py::return_value_policy::reference);
  def(module, "uses_jit", [] { return runtime::uses_jit(*runtime::rules().chip.family); });
  module.def("has_row_major_results", op::has_row_major_results);
}

void bind_cards(py::module_& module) {
  def(module, "current_card", [] { return int{runtime::checked_card(-1)}; });
  def(module, "exchange_card",
      [](int64_t card) { return int{runtime::exchange_card(runtime::checked_card(card))}; });
  def(module, "default_generator", [](int card) { return runtime::default_generator(card); });
  def(module, "overflow_flag",
      [](int card) { return runtime::overflow_flag(runtime::checked_card(card)); });
  def(module, "take_overflow_flag",
      [](int card) { return runtime::clear_overflow_flag(runtime::checked_card(card)); });
}

std::map<std::string, int64_t> memory_stats(int card) {
  const auto stats = runtime::card_allocator(0)->getDeviceStats(runtime::checked_card(card));
  std::map<std::string, int64_t> flat{{"max_split_size", stats.max_split_size},
                                      {"num_alloc_retries", stats.num_alloc_retries},
                                      {"num_device_alloc", stats.num_device_alloc},
                                      {"num_device_free", stats.num_device_free},
                                      {"num_ooms", stats.num_ooms},
                                      {"num_sync_all_streams", stats.num_sync_all_streams}};
  const auto add = [&](const std::string& name, const c10::CachingAllocator::Stat& stat) {
    flat.insert({{name + ".current", stat.current},
                 {name + ".peak", stat.peak},
                 {name + ".allocated", stat.allocated},
                 {name + ".freed", stat.freed}});
  };
  for (const auto& [name, pools] : std::map<std::string, c10::CachingAllocator::StatArray>{
           {"allocation", stats.allocation},
           {"allocated_bytes", stats.allocated_bytes},
           {"segment", stats.segment},
           {"reserved_bytes", stats.reserved_bytes},
           {"active", stats.active},
           {"active_bytes", stats.active_bytes},
           {"inactive_split", stats.inactive_split},
           {"inactive_split_bytes", stats.inactive_split_bytes},
           {"requested_bytes", stats.requested_bytes}}) {
    add(name + ".all", pools[0]);
    add(name + ".small_pool", pools[1]);
    add(name + ".large_pool", pools[2]);
  }
  add("oversize_allocations", stats.oversize_allocations);
  add("oversize_segments", stats.oversize_segments);
  return flat;
}

// torch.accelerator has all of these only from torch 2.10 on.
void bind_memory(py::module_& module) {
  using runtime::checked_card;
  compat::DeviceAllocator* cards = runtime::card_allocator(0);
  def(module, "memory_stats", [](int card) { return memory_stats(card); });
  def(module, "memory_info", [=](int card) { return cards->getMemoryInfo(checked_card(card)); });
  def(module, "reset_peak_stats", [=](int card) { cards->resetPeakStats(checked_card(card)); });
  def(module, "reset_total_stats",
      [=](int card) { cards->resetAccumulatedStats(checked_card(card)); });
  def(module, "empty_cache", [=] { cards->emptyCache({}); });
  def(module, "set_memory_fraction",
      [](double fraction, int card) { runtime::set_memory_fraction(fraction, card); });
  def(module, "memory_fraction", [](int card) { return runtime::memory_fraction(card); });
  def(module, "set_allocator_settings", [](const std::string& settings) {
    checked_card(-1);
    runtime::change_allocator_settings(settings);
  });
  def(module, "opt_into_filling_memory", [] { runtime::opt_into_filling_memory(); });
  def(module, "move_into_host_memory", [](const at::Tensor& device, const at::Tensor& host) {
    runtime::move_into_host_memory(device.storage(), host.storage());
  });
  def(module, "borrow_host_memory", [](const at::Tensor& device, const at::Tensor& host) {
    runtime::borrow_host_memory(device.storage(), host.storage());
  });
  def(module, "allow_internal_formats", [](bool on) { runtime::allow_internal_formats(on); });
  def(module, "take_high_water_mark", [](int card) { return runtime::take_high_water_mark(card); });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  launch::install();
  bind_rules(module);
  bind_options(module);
  bind_cards(module);
  bind_memory(module);
  bind_trace(module);
  def(module, "host_alias",
      [](const at::Tensor& tensor) { return host::alias(tensor, /*written=*/false); });
  bind_distributed(module);
  bind_graphs(module);
  bind_testing(module);
}

}  // namespace npu_sim::python
