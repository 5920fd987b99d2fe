#include "rules/refusal.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <cctype>

#include "op/dtype_names.h"
#include "op/listener.h"
#include "rules/steps.h"

namespace npu_sim::rules {
namespace {

using op::Fact;
using runtime::dtype_set;
using runtime::DtypeSet;

// Unless its record says, an op is named the way most aclnn calls are: add_relu is aclnnAddRelu.
std::string aclnn_name(const op::Spec& op) {
  if (op.record.has(Fact::kError)) {
    return std::string(op.record.words(Fact::kError)[0]);
  }
  std::string_view base = op::base_name(op.handle.schema());
  base.remove_prefix(base.rfind(':') + 1);
  base.remove_prefix(base.starts_with("npu_") ? 4 : 0);
  std::string name = "aclnn";
  for (size_t i = 0; i < base.size(); ++i) {
    if (base[i] != '_') {
      name += i == 0 || base[i - 1] == '_' ? static_cast<char>(std::toupper(base[i])) : base[i];
    }
  }
  return name;
}

std::string dtype_complaint(const op::Spec& op, DtypeSet offending, DtypeSet refused) {
  std::string_view found;
  std::string accepted;
  for (const op::DtypeName& name : op::kDtypeNames) {
    if (runtime::contains(offending, name.dtype)) {
      found = name.in_errors;
    } else if (!name.in_table.empty() && !runtime::contains(refused, name.dtype)) {
      accepted += std::string(name.in_errors) + ",";
    }
  }
  const chip::Words error = op.record.words(Fact::kError);
  return c10::str(error.empty() ? "self" : c10::Join(" ", error.subspan(1)),
                  " not implemented for ", found, ", should be in dtype support list [", accepted,
                  "].");
}

struct Measured {
  std::optional<int64_t> size;  // Empty if it is symbolic, or the argument has none.
  const char* unit = "";
};

Measured measure(std::string_view what, const c10::IValue& value) {
  if (what == "length" && value.isList()) {
    return {value.toListRef().size(), "tensors"};
  }
  if (!value.isTensor() || !value.toTensor().defined()) {
    return {};
  }
  const at::Tensor& tensor = value.toTensor();
  if (what == "last_dim") {
    return {tensor.dim() == 0 ? 1 : tensor.sym_size(-1).maybe_as_int(),
            "elements in its last dimension"};
  }
  TORCH_CHECK(what == "rank" || what == "elements", "op_records.txt limits the unknown ", what);
  return what == "rank" ? Measured{tensor.dim(), "dimensions"}
                        : Measured{tensor.sym_numel().maybe_as_int(), "elements"};
}

// `limit` is: families, measure, argument, least, most.
void enforce_limit(const op::Spec& op, op::Values values, chip::Words limit) {
  const auto [size, unit] = measure(limit[1], values[op.position_of(limit[2])]);
  const int64_t least = std::stoll(std::string(limit[3]));
  const int64_t most = limit[4] == "any" ? INT64_MAX : std::stoll(std::string(limit[4]));
  if (!size || (*size >= least && *size <= most)) {
    return;
  }
  const std::string allowed = most == INT64_MAX ? c10::str(least, " or more")
                              : least == 0
                                  ? c10::str("at most ", most)
                                  : c10::str(least, most == least + 1 ? " or " : " to ", most);
  refuse(op.name, nullptr,
         c10::str(op.name, ": ", limit[2], " must have ", allowed, " ", unit, ", but ",
                  *size == 0 && limit[1] != "rank" ? "is empty" : c10::str("has ", *size), "."));
}

// Marks a node; autograd offers no other place to hang data on one.
struct Exemption final : torch::autograd::FunctionPreHook {
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    return grads;
  }
};

bool is_marked(const torch::autograd::Node& node) {
  return std::ranges::any_of(node.pre_hooks(), [](const auto& hook) {
    return dynamic_cast<const Exemption*>(hook.get()) != nullptr;
  });
}

// The chip does not run PyTorch's formula, so it cannot refuse a step of it.
bool has_own_gradient(const torch::autograd::Node& node) {
  const std::string name = node.name();
  return is_marked(node) || std::ranges::any_of(chip::all_op_records(), [&](const auto& record) {
           return record.names(Fact::kOwnGradient, name);
         });
}

}  // namespace

Inspection::Inspection(const op::Spec& op, op::Values values) {
  for (size_t i = 0; i < values.size(); ++i) {
    const op::Spec::Argument& argument = op.arguments[i];
    if (argument.kind == op::Spec::Kind::kDtype && !values[i].isNone()) {
      all_ |= dtype_set(values[i].toScalarType());
      values_ |= dtype_set(values[i].toScalarType());
    } else if (argument.holds_tensors()) {
      op::for_each_tensor(values[i], [&](const at::Tensor& tensor) {
        const DtypeSet dtype = dtype_set(tensor.scalar_type());
        const bool on_card = tensor.is_privateuseone();
        if (on_card) {
          all_ |= dtype;
          dims_ = std::max(dims_, tensor.dim());
          cards_ |= uint64_t{1} << tensor.device().index();
        }
        has_host_tensors_ |= !on_card;
        if (!argument.selector) {
          (on_card && !argument.out ? values_ : others_) |= dtype;
          has_host_values_ |= !on_card;
          first_ = first_ == nullptr && on_card ? tensor.unsafeGetTensorImpl() : first_;
        }
      });
    }
  }
}

void Inspection::examine(const op::Spec& op, op::Values values, const chip::Family& family) const {
  const DtypeSet lacked = runtime::lacked_dtypes(family);
  const DtypeSet unlisted = op.unlisted_dtypes[index_of(family)];
  // The lists say nothing of mixed dtypes, or of computing with host values.
  const bool list_applies = std::has_single_bit(values_) && (op.moves || !has_host_values_) &&
                            first_ != nullptr && first_->sym_numel().maybe_as_int() != 0;
  const DtypeSet offending = (all_ & lacked) | (list_applies ? values_ & unlisted : 0);
  if (offending != 0 || dims_ > kMaxDims) {
    refuse(op.name, first_,
           "call " + aclnn_name(op) + " failed, detail:EZ1001: " +
               (offending != 0 ? dtype_complaint(op, offending, lacked | unlisted)
                               : "The self tensor cannot be larger than 8 dimensions."));
  }
  for (const auto& [fact, words] : op.record.entries) {
    if (fact == Fact::kLimit && chip::includes(words[0], family)) {
      enforce_limit(op, values, words);
    }
  }
}

bool refusals_apply() {
  const auto node = torch::autograd::get_current_node();
  return runtime::rules().strict && !Steps::active() &&
         (node == nullptr || !has_own_gradient(*node));
}

void refuse(const std::string& op, const c10::TensorImpl* tensor, const std::string& reason) {
  if (!refusals_apply()) {
    return;
  }
  op::Finding finding{.kind = op::Finding::Kind::kRefused, .op = op, .message = reason};
  if (tensor != nullptr && !tensor->has_symbolic_sizes_strides()) {
    finding.dtype = c10::typeMetaToScalarType(tensor->dtype());
    finding.shape = tensor->sizes().vec();
  }
  TORCH_CHECK(op::report(finding), reason, "\nThe simulated ", runtime::rules().chip.name,
              " refuses ", op,
              " as the real chip would. To lift this check, set NPU_SIM_STRICT=0 or pass "
              "strict=False to use_chip.");
}

void check(const op::Args& args, std::string_view name, bool holds, const char* message) {
  const auto& entries = args.op.record.entries;
  const auto own = std::ranges::find_if(entries, [&](const auto& entry) {
    return entry.fact == Fact::kCheck && entry.words[1] == name;
  });
  TORCH_INTERNAL_ASSERT(own != entries.end(), "The record of ", args.op.name, " lacks ", name);
  if (!holds && chip::includes(own->words[0], *runtime::rules().chip.family)) {
    refuse(args.op.name, nullptr, c10::str(args.short_name(), ": ", message));
  }
}

void exempt_backward(const at::Tensor& result, uint64_t first_sequence_nr) {
  const uint64_t end = at::sequence_number::peek();
  std::vector<torch::autograd::Node*> pending{result.grad_fn().get()};
  while (!pending.empty()) {
    torch::autograd::Node* node = pending.back();
    pending.pop_back();
    if (node == nullptr || node->sequence_nr() < first_sequence_nr || node->sequence_nr() >= end ||
        is_marked(*node)) {
      continue;
    }
    node->add_pre_hook(std::make_unique<Exemption>());
    for (const auto& edge : node->next_edges()) {
      pending.push_back(edge.function.get());
    }
  }
}

}  // namespace npu_sim::rules
