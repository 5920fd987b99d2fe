#include "policy/refusal.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <cctype>

#include "policy/dtype_names.h"
#include "policy/events.h"
#include "policy/suspension.h"

namespace npu_sim::policy {
namespace {

using runtime::dtype_set;
using runtime::DtypeSet;

// An op without a row is named the way most aclnn calls are: add_relu becomes aclnnAddRelu.
std::string aclnn_name(const OpTraits& op) {
  if (op.dtypes != nullptr) {
    return std::string(op.dtypes->aclnn_op);
  }
  std::string_view base = std::string_view(op.base).substr(op.base.rfind(':') + 1);
  base.remove_prefix(base.starts_with("npu_") ? 4 : 0);
  std::string name = "aclnn";
  for (size_t i = 0; i < base.size(); ++i) {
    if (base[i] != '_') {
      name += i == 0 || base[i - 1] == '_' ? static_cast<char>(std::toupper(base[i])) : base[i];
    }
  }
  return name;
}

std::string dtype_complaint(const OpTraits& op, DtypeSet offending, DtypeSet refused) {
  std::string_view found;
  std::string accepted;
  for (const DtypeName& name : kDtypeNames) {
    if ((offending & dtype_set(name.dtype)) != 0) {
      found = name.in_errors;
    } else if (!name.in_table.empty() && (refused & dtype_set(name.dtype)) == 0) {
      accepted += std::string(name.in_errors) + ",";
    }
  }
  return c10::str(op.dtypes != nullptr ? op.dtypes->argument : "self", " not implemented for ",
                  found, ", should be in dtype support list [", accepted, "].");
}

// Marks a node; autograd offers no other place to hang data on one.
struct Exemption final : torch::autograd::FunctionPreHook {
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    return grads;
  }
};

bool is_exempt(const torch::autograd::Node* node) {
  return node != nullptr && std::ranges::any_of(node->pre_hooks(), [](const auto& hook) {
           return dynamic_cast<const Exemption*>(hook.get()) != nullptr;
         });
}

}  // namespace

void Inspection::examine(const OpTraits& op, const runtime::Rules& rules) const {
  const DtypeSet lacked = runtime::lacked_dtypes(*rules.chip.family);
  const DtypeSet unlisted = op.unlisted_dtypes(*rules.chip.family);
  const bool list_applies =
      has_one_dtype() && first_ != nullptr && first_->sym_numel().maybe_as_int() != 0;
  const DtypeSet offending = (all_ & lacked) | (list_applies ? values_ & unlisted : 0);
  if ((offending == 0 && dims_ <= kMaxDims) || !refusals_apply()) {
    return;
  }
  refuse(op.name, first_,
         "call " + aclnn_name(op) + " failed, detail:EZ1001: " +
             (offending != 0 ? dtype_complaint(op, offending, lacked | unlisted)
                             : "The self tensor cannot be larger than 8 dimensions."));
}

bool refusals_apply() {
  return runtime::rules().strict && !Suspension::active() &&
         !is_exempt(torch::autograd::get_current_node().get());
}

void refuse(const std::string& op, const c10::TensorImpl* tensor, const std::string& reason) {
  TORCH_CHECK(active_observer.load() != nullptr, reason, "\nThe simulated ",
              runtime::rules().chip.name, " refuses ", op,
              " as the real chip would. To lift this check, set NPU_SIM_STRICT=0 or pass "
              "strict=False to use_chip.");
  Event event{.kind = Event::Kind::kRefused, .op = op, .message = reason};
  if (tensor != nullptr && !tensor->has_symbolic_sizes_strides()) {
    event.dtype = tensor->dtype().toScalarType();
    event.shape = tensor->sizes().vec();
  }
  report(event);
}

void exempt_backward(const at::Tensor& result, uint64_t first_sequence_nr) {
  const uint64_t end = at::sequence_number::peek();
  std::vector<torch::autograd::Node*> pending{result.grad_fn().get()};
  while (!pending.empty()) {
    torch::autograd::Node* node = pending.back();
    pending.pop_back();
    if (node == nullptr || node->sequence_nr() < first_sequence_nr || node->sequence_nr() >= end ||
        is_exempt(node)) {
      continue;
    }
    node->add_pre_hook(std::make_unique<Exemption>());
    for (const auto& edge : node->next_edges()) {
      pending.push_back(edge.function.get());
    }
  }
}

}  // namespace npu_sim::policy
