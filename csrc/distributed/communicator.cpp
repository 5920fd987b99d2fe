#include "distributed/communicator.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "runtime/device.h"
#include "runtime/fork_safe_mutex.h"

namespace npu_sim::distributed {
namespace {

constexpr size_t kLongestName = 127;

// From createHcclCommConfigWithOptions in torch_npu, which ignores any other key.
constexpr std::array kIntegerKeys{"hccl_buffer_size",       "qos_traffic_class",
                                  "qos_service_level",      "hccl_sdma_qos",
                                  "hccl_op_expansion_mode", "hccl_world_rank_id"};
constexpr std::array kStringKeys{"group_name", "hccl_algo", "hccl_retry_enable",
                                 "hccl_retry_params", "hccl_buffer_name"};

void check(const Config& config) {
  const char* buffer_size = std::getenv("HCCL_BUFFSIZE");  // NOLINT(concurrency-mt-unsafe)
  TORCH_CHECK(buffer_size == nullptr || std::strtol(buffer_size, nullptr, 10) > 0,
              "HCCL_BUFFSIZE should be positive.");
  for (const auto& [key, value] : config) {
    const auto* natural = std::get_if<uint32_t>(&value);
    const bool is_string = std::holds_alternative<std::string>(value);
    TORCH_CHECK(is_string || std::ranges::count(kStringKeys, key) == 0, "Value type of ", key,
                " should be string.");
    bool fits = natural != nullptr || std::ranges::count(kIntegerKeys, key) == 0;
    if (key == "hccl_job_id") {
      fits = std::holds_alternative<uint64_t>(value);
    } else if (key == "hccl_exec_timeout") {
      fits = natural != nullptr || std::holds_alternative<int32_t>(value);
      TORCH_CHECK(natural == nullptr || *natural <= INT32_MAX,
                  "Value type of hccl_exec_timeout exceeds INT32_MAX(2147483647).");
    }
    TORCH_CHECK(fits, "Value type of ", key, " should be int.");
  }
}

auto locked() { return std::scoped_lock(runtime::fork_safe_mutex<Communicators>()); }

}  // namespace

const Communicators::Communicator& Communicators::find_or_make(c10::DeviceIndex card,
                                                               const std::string& name) {
  if (!made_.contains(card)) {
    check(config_);
    made_[card] = {Seat::of(rank_, card), name};
  }
  return made_[card];
}

Seat Communicators::seat_on(c10::DeviceIndex card) {
  const auto lock = locked();
  return find_or_make(card, default_name_).seat;
}

Seat Communicators::seat_for_barrier() {
  const c10::DeviceIndex current = runtime::checked_card(-1);
  const auto lock = locked();
  return find_or_make(made_.empty() ? current : made_.begin()->first, default_name_).seat;
}

std::string Communicators::name(bool makes) {
  const c10::DeviceIndex card = runtime::checked_card(-1);
  const auto lock = locked();
  if (!makes && !made_.contains(card)) {
    return {};
  }
  // As in torch_npu, this entry stays even if it is empty, and no name can be chosen after it.
  const std::string& chosen = chosen_names_[card];
  return find_or_make(card, chosen.empty() ? default_name_ : chosen).name;
}

void Communicators::choose_name(const std::string& name) {
  TORCH_CHECK(!name.empty() && name.size() <= kLongestName,
              "The length of the name must be between 1 and ", kLongestName,
              ", Invalid hcclCommName:", name);
  const c10::DeviceIndex card = runtime::checked_card(-1);
  const auto lock = locked();
  const std::string& chosen = chosen_names_.emplace(card, name).first->second;
  TORCH_CHECK(chosen == name,
              "The current ProcessGroup has already set the name and cannot be duplicated, "
              "Invalid hcclCommName:",
              name, ", current hcclCommName:", chosen);
}

bool Communicators::is_named(c10::DeviceIndex card, const std::string& name) {
  const auto lock = locked();
  return made_.contains(card) && made_[card].name == name;
}

void Communicators::clear() {
  const auto lock = locked();
  made_.clear();
  chosen_names_.clear();
}

}  // namespace npu_sim::distributed
