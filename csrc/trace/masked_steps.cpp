#include "trace/masked_steps.h"

#include <torch/csrc/autograd/engine.h>

#include "host/alias.h"
#include "rules/elements.h"

namespace npu_sim::trace {
namespace {

using at::Tensor;

// One run of an autograd node that has made Inf or NaN.
struct Formula {
  // Memory that holds such values.
  struct Carrier {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    bool used = false;  // Else it may be the formula's result.

    [[nodiscard]] bool holds(const Tensor& tensor) const {
      return storage._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl();
    }
  };

  void settle() {
    if (!settled.exchange(true) && (absorbed || !std::ranges::all_of(carriers, &Carrier::used))) {
      for (const auto& report : reports) {
        report();
      }
    }
  }

  const torch::autograd::Node* node = torch::autograd::get_current_node().get();
  std::vector<std::function<void()>> reports;
  std::vector<Carrier> carriers;
  bool just_reported = false;
  bool absorbed = false;  // By arithmetic, as in 1 / Inf, which gives a finite but wrong value.
  std::atomic<bool> settled = false;
};

thread_local std::shared_ptr<Formula> formula;

}  // namespace

bool hold_for_formula(const std::function<void()>& report) {
  if (torch::autograd::get_current_node() == nullptr) {
    return false;
  }
  if (formula == nullptr) {
    formula = std::make_shared<Formula>();
    torch::autograd::Engine::get_default_engine().queue_callback(
        [own = formula] { own->settle(); });
  }
  formula->reports.push_back(report);
  formula->just_reported = true;
  return true;
}

void settle_finished_formula() {
  if (formula != nullptr &&
      (formula->settled || formula->node != torch::autograd::get_current_node().get())) {
    std::exchange(formula, nullptr)->settle();
  }
}

void follow_non_finite_values(const launch::Launch& launch) {
  if (formula == nullptr) {
    return;
  }
  const bool made = std::exchange(formula->just_reported, false);
  std::vector<Tensor> outputs;
  const auto add = [&](const Tensor& tensor) {
    if (tensor.is_floating_point() || tensor.is_complex()) {
      outputs.push_back(tensor);
    }
  };
  for (const c10::IValue& result : launch.results) {
    op::for_each_tensor(result, add);
  }
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    if (launch.op.writes(i, launch.arguments)) {
      op::for_each_tensor(launch.arguments[i], add);
    }
  }
  bool reads = false;
  for (Formula::Carrier& carrier : formula->carriers) {
    if (!outputs.empty() &&
        op::any_tensor(launch.arguments, [&](auto& x) { return carrier.holds(x); })) {
      reads = carrier.used = true;
    }
  }
  if (!made && !reads) {
    return;
  }
  bool passes_on = false;
  for (const Tensor& output : outputs) {
    std::erase_if(formula->carriers, [&](const auto& carrier) { return carrier.holds(output); });
    if (rules::has_non_finite(host::alias(output, /*written=*/false))) {
      formula->carriers.push_back({output.storage().getWeakStorageImpl()});
      passes_on = true;
    }
  }
  formula->absorbed |= !passes_on && (made || !launch.op.moves);
}

}  // namespace npu_sim::trace
