#include "distributed/group.h"

#include "runtime/fork_safe_mutex.h"

namespace npu_sim::distributed {
namespace {

std::vector<c10::weak_intrusive_ptr<Hccl>>& all_groups() {
  static auto* const groups = new std::vector<c10::weak_intrusive_ptr<Hccl>>;
  return *groups;
}

}  // namespace

void remember_group(const c10::intrusive_ptr<Hccl>& group) {
  const std::scoped_lock lock(runtime::fork_safe_mutex<Hccl>());
  std::erase_if(all_groups(), [](const auto& each) { return each.expired(); });
  all_groups().emplace_back(group);
}

c10::intrusive_ptr<Hccl> find_group(c10::DeviceIndex card, const std::string& name) {
  std::unique_lock lock(runtime::fork_safe_mutex<Hccl>());
  const std::vector groups(all_groups().rbegin(), all_groups().rend());
  lock.unlock();
  // The newest first: a destroyed group that Python still holds may have had the same name.
  for (const auto& each : groups) {
    if (auto group = each.lock(); group && group->communicators().is_named(card, name)) {
      return group;
    }
  }
  return {};
}

}  // namespace npu_sim::distributed
