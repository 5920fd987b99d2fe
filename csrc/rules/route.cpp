#include "rules/route.h"

#include <mutex>
#include <set>

#include "rules/conditions.h"
#include "rules/refusal.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/options.h"

namespace npu_sim::rules {
namespace {

struct Warnings {
  // Several overloads may fall back through one operator.
  static void give_once(const std::string& warning) {
    static auto* const given = new std::set<std::string>;
    std::unique_lock lock(runtime::fork_safe_mutex<Warnings>());
    if (given->insert(warning).second) {
      lock.unlock();
      TORCH_WARN(warning);
    }
  }
};

void announce_fallback(const op::Spec& op) {
  const chip::Words through = op.record.words(op::Fact::kFallsBack);
  const std::string name = c10::str("'aten::", through.empty() ? op.name : through[0], "'");
  TORCH_CHECK(!runtime::options().forbids_cpu_fallback, "The operator ", name,
              " would execute its main computation on CPU through dispatcher backend fallback "
              "because no kernel is registered for the NPU PrivateUse1 backend, but CPU fallback "
              "is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE=1.");
  Warnings::give_once("CAUTION: The operator " + name +
                      " is not currently supported on the NPU backend and will fall back to run on "
                      "the CPU. This may have performance implications.");
}

}  // namespace

bool detail::leaves_card(const op::Spec& op, op::Values values, const chip::Family& family) {
  const bool leaves =
      op.falls_back ||
      std::ranges::any_of(op.on[index_of(family)].leaves_card, [&](const auto* entry) {
        return entry->words.size() == 1 ||
               condition_met(op, values, chip::Words(entry->words).subspan(1)) != nullptr;
      });
  const std::atomic_ref has_warned(op.has_warned);
  if (leaves && !has_warned && reaches_the_chip()) {
    op.falls_back
        ? announce_fallback(op)
        : Warnings::give_once(c10::str("Warning: kernel [", op::base_name(op.handle.schema()),
                                       "] is not supported by NPU currently. Now this "
                                       "kernel is running on CPU."));
    has_warned = true;
  }
  return leaves;
}

}  // namespace npu_sim::rules
