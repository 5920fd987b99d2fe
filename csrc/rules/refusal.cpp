#include "rules/refusal.h"

#include <ATen/native/TypeProperties.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <cctype>

#include "op/dtype_names.h"
#include "op/listener.h"
#include "rules/conditions.h"
#include "rules/formats.h"
#include "rules/steps.h"
#include "runtime/options.h"

namespace npu_sim::rules {
namespace {

using op::Fact;
using runtime::dtype_set;
using runtime::DtypeSet;

// Unless its record says, an op is named the way most aclnn calls are: add_relu is aclnnAddRelu.
std::string aclnn_name(const op::Spec& op) {
  const c10::FunctionSchema& schema = op.handle.schema();
  if (const chip::Words calls = op.record.words(Fact::kKernel); !calls.empty()) {
    const bool in_place = !schema.name().ends_with(op::base_name(schema));
    const std::string& overload = schema.overload_name();
    const std::string form = (in_place ? "_" : "") +
                             (overload.empty() ? (in_place ? "" : ".default") : "." + overload) +
                             "=";
    const auto own = std::ranges::find_if(calls, [&](auto call) { return call.starts_with(form); });
    std::string name(own == calls.end() ? calls[0] : own->substr(form.size()));
    const bool is_renamed = in_place && own == calls.end() && !name.starts_with("aclnnForeach");
    return is_renamed ? name.insert(std::strlen("aclnn"), "Inplace") : name;
  }
  std::string_view base = op::base_name(schema);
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

std::string dtype_complaint(std::string_view shown, DtypeSet offending, DtypeSet refused) {
  std::string_view found;
  std::string accepted;
  for (const op::DtypeName& name : op::kDtypeNames) {
    if (runtime::contains(offending, name.dtype)) {
      found = name.in_errors;
    } else if (!name.in_table.empty() && !runtime::contains(refused, name.dtype)) {
      accepted += std::string(name.in_errors) + ",";
    }
  }
  return c10::str("Tensor ", shown, " not implemented for ", found,
                  ", should be in dtype support list [", accepted, "].");
}

// The dtypes that a list judges. Host tensors are only numbers to the chip.
DtypeSet judged_dtypes(const op::Spec::Takes& takes, op::Values values) {
  DtypeSet each = 0;
  at::native::ResultTypeState promoted;
  for (const size_t position : takes.positions) {
    each |= values[position].isInt() ? dtype_set(values[position].toScalarType()) : 0;
    op::for_each_tensor(values[position], [&](const at::Tensor& tensor) {
      each |= tensor.is_privateuseone() ? dtype_set(tensor.scalar_type()) : 0;
      if (takes.positions.size() > 1) {
        promoted = at::native::update_result_type_state(tensor, promoted);
      }
    });
  }
  return takes.positions.size() > 1 ? dtype_set(at::native::result_type(promoted)) : each;
}

// The lists say nothing of empty tensors, or of a call that has its input cast first.
bool lists_apply(const op::Spec& op, op::Values values, bool has_one_dtype) {
  // Only lists of like tensors reach a foreach kernel.
  const bool is_foreach = op.record.has(Fact::kSteps);
  const auto is_unusual = [&](const at::Tensor& tensor) {
    return tensor.sym_numel().maybe_as_int() == 0 || (is_foreach && !tensor.is_contiguous());
  };
  for (size_t i = 0; i < values.size() && !op.arguments[i].out; ++i) {
    const bool casts = op.arguments[i].kind == op::Spec::Kind::kDtype && !values[i].isNone();
    if (((casts || is_foreach) && !has_one_dtype) || op::any_tensor(values[i], is_unusual)) {
      return false;
    }
  }
  return true;
}

bool takes_jit_kernel(const op::Spec& op, op::Values values, const chip::Family& family) {
  return (runtime::uses_jit(family) || (!family.aclnn_only && has_internal_format(values))) &&
         op.handle.schema().name().starts_with("aten::") && !op.record.has(Fact::kNoJit);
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
  static const auto* const nodes = [] {
    auto* all = new std::vector<std::string_view>;
    for (const chip::OpRecord& record : chip::all_op_records()) {
      std::ranges::copy(record.words(Fact::kOwnGradient), std::back_inserter(*all));
    }
    return all;
  }();
  return is_marked(node) || std::ranges::count(*nodes, node.name()) != 0;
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
        if (argument.selector) {
          selectors_ |= dtype;
        } else {
          (on_card && !argument.out ? values_ : others_) |= dtype;
          first_ = first_ == nullptr && on_card ? tensor.unsafeGetTensorImpl() : first_;
        }
      });
    }
  }
}

// Empty if the chip takes the call.
std::string Inspection::complaint(const op::Spec& op, op::Values values,
                                  const chip::Family& family) const {
  const op::Spec::OnFamily& facts = op.on[index_of(family)];
  const DtypeSet lacked = runtime::lacked_dtypes(family);
  const auto in_own_words = [&](const std::string& otherwise) {
    const chip::Words says = op.record.words(Fact::kSays);
    return says.empty() ? otherwise : c10::str(op.name, ": ", c10::Join(" ", says), ".");
  };
  if ((all_ & lacked) != 0) {
    const DtypeSet refused = lacked | (facts.takes.empty() ? 0 : facts.takes[0].refused);
    return aclnn_error(op, dtype_complaint("self", all_ & lacked, refused));
  }
  if (dims_ > kMaxDims) {
    return aclnn_error(op, "The self tensor cannot be larger than 8 dimensions.");
  }
  if (takes_jit_kernel(op, values, family)) {
    return "";  // No source gives its limits.
  }
  for (const chip::OpRecord::Entry* limit : facts.limits) {
    if (limit->fact == Fact::kAbsent) {
      return in_own_words(c10::str("call ", aclnn_name(op),
                                   " failed, detail:EZ9999: this chip has no kernel for it."));
    }
  }
  for (const op::Spec::Takes& takes : facts.takes) {
    const DtypeSet offending =
        (all_ & takes.refused) == 0 ? 0 : judged_dtypes(takes, values) & takes.refused;
    if (offending != 0 && lists_apply(op, values, has_one_dtype())) {
      return in_own_words(
          aclnn_error(op, dtype_complaint(takes.shown, offending, lacked | takes.refused)));
    }
  }
  for (const chip::OpRecord::Entry* limit : facts.limits) {
    const chip::Words words = chip::Words(limit->words).subspan(1);
    if (limit->fact == Fact::kLimit) {
      if (std::string broken = broken_limit(op, values, words); !broken.empty()) {
        return broken;
      }
    } else if (const char* detail = condition_met(op, values, words)) {
      return aclnn_error(op, detail);
    }
  }
  return "";
}

bool Inspection::examine(const op::Spec& op, op::Values values, const chip::Family& family) const {
  const std::string reason = complaint(op, values, family);
  if (!reason.empty()) {
    refuse(op.name, first_, reason);
  }
  return !reason.empty();
}

std::string aclnn_error(const op::Spec& op, const std::string& detail) {
  return "call " + aclnn_name(op) + " failed, detail:EZ1001: " + detail +
         " The error code is 161002.";
}

bool reaches_the_chip() {
  const auto node = torch::autograd::get_current_node();
  return !Steps::active() && (node == nullptr || !has_own_gradient(*node));
}

bool refusals_apply() { return runtime::rules().strict && reaches_the_chip(); }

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
