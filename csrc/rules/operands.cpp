#include "rules/operands.h"

#include <ATen/ExpandUtils.h>

#include "kernels/elementwise.h"

namespace npu_sim::rules {
namespace {

using at::Tensor;
using kernels::Range;
using op::Fact;

template <class Visit>
void for_each_item(const c10::IValue& value, const Visit& visit) {
  int64_t item = 0;
  op::for_each_tensor(value, [&](const Tensor& x) { visit(x, value.isList() ? item++ : -1); });
}

bool is_mask_number(double value) {
  return value <= mask_ceiling(at::kFloat) || (value <= mask_ceiling(at::kHalf) && value >= -65504);
}

}  // namespace

Outputs outputs_of(const op::Spec& op, op::Values arguments, op::Values results) {
  Outputs outputs;
  const auto add = [&](const Tensor& tensor, int64_t item) { outputs.push_back({tensor, item}); };
  // After the first result, such an op has only the CPU kernel's private state.
  const auto is_wanted = [&] { return outputs.empty() || !op.record.has(Fact::kSavesState); };
  for (size_t i = 0; i < results.size(); ++i) {
    if (op.handle.schema().returns()[i].alias_info() == nullptr && is_wanted()) {
      for_each_item(results[i], add);
    }
  }
  for (size_t i = 0; !op.read_only && i < arguments.size(); ++i) {
    if (op.writes(i, arguments) && is_wanted()) {
      for_each_item(arguments[i], add);
    }
  }
  return outputs;
}

const Range& Operands::Operand::range() {
  return known_range ? *known_range
                     : known_range.emplace(kernels::value_range(float_values(tensor)));
}

bool Operands::Operand::is(Special special) {
  if (special == Special::kNonFinite) {
    return known_range ? !is_finite(*known_range) : has_non_finite(tensor);
  }
  if (is_number) {
    return is_mask_number(range().low);
  }
  if (!tensor.defined()) {
    return false;
  }
  const Tensor values = float_values(tensor);
  const double ceiling = mask_ceiling(values.scalar_type());
  return std::isnan(range().low) ? values.le(ceiling).any().item<bool>() : range().low <= ceiling;
}

Operands::Operands(const op::Args& args, bool traced)
    : op_(args.op), card_(args.card), arguments_(args.values.begin(), args.values.end()) {
  if (op_.read_only) {
    return;
  }
  const Outputs written = outputs_of(op_, arguments_, {});
  const auto is_overwritten = [&](const Operand& operand) {
    return operand.tensor.defined() && (op_.writes(operand.position, arguments_) ||
                                        std::ranges::any_of(written, [&](const Output& output) {
                                          return output.item == -1 &&
                                                 output.tensor.is_alias_of(operand.tensor);
                                        }));
  };
  const auto is_special = [&](Operand& operand) {
    return (traced && operand.is(Special::kMask)) || operand.is(Special::kNonFinite);
  };
  // Running the op again takes all its operands.
  const bool may_rerun = !op_.pointwise && std::ranges::any_of(list(), is_overwritten) &&
                         std::ranges::any_of(list(), is_special);
  for (Operand& operand : list()) {
    if (!is_overwritten(operand)) {
      continue;
    }
    if (may_rerun || (op_.pointwise && is_special(operand))) {
      operand.tensor = operand.tensor.clone();
    } else {
      operand.known_range = traced ? operand.range() : Range{};
      operand.tensor.reset();
    }
  }
}

std::vector<Operands::Operand>& Operands::list() {
  if (list_) {
    return *list_;
  }
  std::vector<Operand>& operands = list_.emplace();
  // With beta = 0, addmm and its kin ignore the addend, which is often uninitialised.
  const chip::Words addend = op_.record.words(Fact::kAddend);
  const bool has_addend =
      addend.empty() || !arguments_[op_.position_of(addend[1])].toScalar().equal(0);
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const op::Spec::Argument& argument = op_.arguments[i];
    const auto add_number = [&](const c10::Scalar& number) {
      for (const double part : {number.toComplexDouble().real(), number.toComplexDouble().imag()}) {
        if (!std::isfinite(part) || (is_mask_number(part) && !number.isIntegral(true))) {
          operands.push_back({i, -1, {}, Range{part, part}, /*is_number=*/true});
        }
      }
    };
    if (argument.kind == op::Spec::Kind::kNumber && !arguments_[i].isNone()) {
      add_number(arguments_[i].toScalar());
    } else if (argument.holds_tensors() && argument.read &&
               (has_addend || argument.name != addend[0])) {
      for_each_item(arguments_[i], [&](const Tensor& tensor, int64_t item) {
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
          add_number(tensor.item());
        } else if (float_values(tensor).defined()) {
          operands.push_back({i, item, tensor});
        }
      });
    }
  }
  return operands;
}

Excuse Operands::excuse(Special special, const Outputs& outputs, size_t which) {
  const auto& [output, item] = outputs[which];
  Excuse excuse;
  bool spreads = false;
  for (Operand& operand : list()) {
    const bool lines_up = op_.arguments[operand.position].lines_up;
    if ((lines_up && item != -1 && operand.item != -1 && item != operand.item) ||
        !operand.is(special)) {
      continue;
    }
    if (lines_up && operand.is_number) {
      excuse.everywhere = true;
    } else if (lines_up && !output.is_complex() && !operand.tensor.is_complex() &&
               !output.is_nested() &&
               at::is_expandable_to(operand.tensor.sizes(), output.sizes())) {
      excuse.operands.push_back(operand.tensor);
    } else {
      spreads = true;
    }
  }
  if (spreads && !excuse.everywhere) {
    excuse.cured = cured(special, outputs)[which];
    excuse.everywhere = !excuse.cured.defined();
  }
  return excuse;
}

c10::Stack Operands::with_stand_ins(Special special, double stand_in) {
  c10::Stack stack;
  auto operand = list().begin();
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const auto is_next = [&](int64_t item) {
      return operand != list().end() && operand->position == i && operand->item == item;
    };
    if (is_next(-1) && operand->is_number) {
      operand = std::find_if(operand, list().end(), [&](auto& each) { return each.position != i; });
      stack.push_back(arguments_[i].isTensor() ? arguments_[i].toTensor().new_ones({})
                                               : c10::IValue(1.0));
      continue;
    }
    int64_t item = 0;
    stack.push_back(op::map_tensors(arguments_[i], [&](const Tensor& now) {
      Operand* own = is_next(arguments_[i].isList() ? item++ : -1) ? &*operand++ : nullptr;
      const Tensor& given = own != nullptr && own->tensor.defined() ? own->tensor : now;
      if (own == nullptr || !(own->is(Special::kNonFinite) || own->is(special))) {
        return op_.writes(i, arguments_) ? given.clone() : given;
      }
      Tensor copy = given.clone();
      const Tensor values = float_values(copy).nan_to_num_(stand_in, stand_in, stand_in);
      if (special == Special::kMask) {
        values.masked_fill_(values.le(mask_ceiling(values.scalar_type())), stand_in);
      }
      return copy;
    }));
  }
  if (const chip::Words off = op_.record.words(Fact::kNoDropout); !off.empty()) {
    stack[op_.position_of(off[0])] = std::stod(std::string(off[1]));
  }
  return stack;
}

// Only the op knows which operand elements reach which result. So it runs again with an ordinary
// number for each special one, and what is still not finite is an overflow. Either number alone may
// be outside the op's domain.
const std::vector<Tensor>& Operands::cured(Special special, const Outputs& outputs) {
  std::vector<Tensor>& cured = cured_[static_cast<size_t>(special)];
  // Another library's kernel may have effects that must not happen twice.
  const auto space = op_.handle.schema().getNamespace().value_or("");
  const bool may_rerun = cured.empty() && (space == "aten" || space.starts_with("npu"));
  cured.resize(outputs.size());
  for (int stand_in = 0; may_rerun && stand_in <= 1; ++stand_in) {
    const c10::Stack arguments = with_stand_ins(special, stand_in);
    c10::Stack stack = arguments;
    const op::Args args(op_, stack, card_);
    Outputs again;
    try {
      again = outputs_of(op_, arguments, op_.kernel(args));
    } catch (const c10::Error&) {
      return cured = std::vector<Tensor>(outputs.size());
    }
    for (size_t i = 0; i < std::min(again.size(), outputs.size()); ++i) {
      const Tensor values = float_values(again[i].tensor);
      if (values.defined() && values.sizes() == float_values(outputs[i].tensor).sizes()) {
        const Tensor finite = where_class(values, simd::FloatClass::kFinite);
        cured[i] = cured[i].defined() ? cured[i].bitwise_or_(finite) : finite;
      }
    }
    if (std::ranges::none_of(again, has_non_finite, &Output::tensor)) {
      break;
    }
  }
  return cured;
}

bool Operands::any_as_low_as(double value) {
  return std::ranges::any_of(list(), [&](Operand& each) { return each.range().low <= value; });
}

std::optional<Range> Operands::finite_range() {
  Range all{INFINITY, -INFINITY};
  for (Operand& operand : list()) {
    const Range own = is_finite(operand.range()) || operand.is_number
                          ? operand.range()
                          : rules::finite_range(float_values(operand.tensor));
    all = is_finite(own) ? Range{std::min(all.low, own.low), std::max(all.high, own.high)} : all;
  }
  return is_finite(all) ? std::optional(all) : std::nullopt;
}

}  // namespace npu_sim::rules
