// The options and their errors are from NPUAllocatorConfig.cpp in Ascend/pytorch.
#include "runtime/memory/allocator_settings.h"

#include <c10/util/env.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <string>

#include "chip/text.h"
#include "runtime/memory/allocator.h"
#include "runtime/rules.h"

namespace npu_sim::runtime {
namespace {

struct Option {
  std::string_view name;
  bool is_switch;
  bool may_change;
};

// clang-format off
constexpr auto kOptions = std::to_array<Option>({
    // name                              switch may change
    {"base_addr_aligned_kb",             false, false},
    {"expandable_segments",              true,  true},
    {"garbage_collection_threshold",     false, false},
    {"large_segment_size_mb",            false, false},
    {"max_non_split_rounding_mb",        false, true},
    {"max_split_size_mb",                false, true},
    {"multi_stream_lazy_reclaim",        true,  false},
    {"page_size",                        false, false},
    {"per_process_memory_fraction",      false, true},
    {"pin_memory_expandable_segments",   true,  false},
    {"pinned_max_cached_size_mb",        false, true},
    {"pinned_max_round_threshold_mb",    false, true},
    {"pinned_mem_register",              true,  false},
    {"pinned_reserve_segment_size_mb",   false, false},
    {"pinned_use_background_threads",    true,  false},
    {"release_lock_on_npumalloc",        true,  true},
    {"roundup_power2_divisions",         false, false},
    {"segment_size_mb",                  false, false},
    {"throw_on_npumalloc_oom",           true,  true},
});
// clang-format on

using Values = std::map<std::string_view, std::string_view>;

// "key:value,key:[a:b,c:d]". A list's later items are skipped.
Values parse(std::string_view settings) {
  Values values;
  bool in_list = false;
  for (const std::string_view item : chip::split(settings, ',')) {
    const size_t colon = std::min(item.find(':'), item.size());
    if (!in_list && !chip::trim(item).empty()) {
      values[chip::trim(item.substr(0, colon))] =
          chip::trim(item.substr(std::min(colon + 1, item.size())));
    }
    in_list = (in_list || item.find('[') != std::string_view::npos) &&
              item.find(']') == std::string_view::npos;
  }
  return values;
}

void check(const Values& values, bool is_change) {
  for (const auto& [key, value] : values) {
    const auto* option = std::ranges::find(kOptions, key, &Option::name);
    TORCH_CHECK_VALUE(option != kOptions.end(), "Unrecognized key '", chip::printable(key),
                      "' in NPU allocator config");
    TORCH_CHECK_VALUE(option->may_change || !is_change,
                      "torch_npu.npu.memory._set_allocator_settings() unsupported setting: ", key);
    TORCH_CHECK_VALUE(!option->is_switch || value == "True" || value == "False",
                      "Expected a single True/False argument for ", key);
  }
  const auto expandable = values.find("expandable_segments");
  TORCH_CHECK(expandable == values.end() || expandable->second == "False" ||
                  !(values.contains("max_split_size_mb") ||
                    values.contains("garbage_collection_threshold")),
              "`max_split_size_mb` or `garbage_collection_threshold`, cannot be enabled with "
              "`expandable_segments`, please set `expandable_segments` to `False`.");
}

void configure(std::string_view settings, bool is_change) {
  const Values values = parse(settings);
  if (rules().strict) {
    check(values, is_change);
  }
  if (const auto given = values.find("per_process_memory_fraction"); given != values.end()) {
    const std::string text(given->second);
    char* end = nullptr;
    const double fraction = std::strtod(text.c_str(), &end);
    TORCH_CHECK_VALUE(!text.empty() && *end == 0 && fraction >= 0 && fraction <= 1,
                      "per_process_memory_fraction is invalid, set it in [0.0, 1.0]");
    set_memory_fraction_of_all_cards(fraction);
  }
}

}  // namespace

void read_allocator_settings() {
  const auto own = c10::utils::get_env("PYTORCH_NPU_ALLOC_CONF");
  const auto common = c10::utils::get_env("PYTORCH_ALLOC_CONF");
  TORCH_CHECK(!own || !common || !rules().strict,
              "Both PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF have been set, please set only "
              "one of them.");
  configure(own.value_or(common.value_or("")), /*is_change=*/false);
}

void change_allocator_settings(std::string_view settings) {
  configure(settings, /*is_change=*/true);
}

}  // namespace npu_sim::runtime
