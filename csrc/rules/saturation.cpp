#include "rules/saturation.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "kernels/elementwise.h"
#include "runtime/overflow_flag.h"

namespace npu_sim::rules {
namespace {

using at::Tensor;
using op::Fact;
using simd::FloatClass;
using Special = Operands::Special;

// For an in-place op that updates only some elements of `self`: those. Otherwise undefined.
Tensor written_elements(const op::Spec& op, op::Values arguments) {
  if (!op.record.has(Fact::kWritesOnly) || !op.arguments[0].written) {
    return {};
  }
  const auto get = [&](const char* name) { return arguments[op.position_of(name)]; };
  const auto index = [&](const char* name) { return get(name).toTensor().to(at::kLong); };
  const Tensor none = at::zeros(get("self").toTensor().sizes(), at::kBool);
  const Tensor yes = at::full({}, true, at::kBool);
  const std::string_view pattern = op.record.words(Fact::kWritesOnly)[0];
  if (pattern == "rows") {
    none.index_fill_(get("dim").toInt(), index("index"), true);
  } else if (pattern == "scattered") {
    none.scatter_(get("dim").toInt(), index("index"), true);
  } else if (pattern == "indexed") {
    none.index_put_(get("indices").toOptionalTensorList(), yes);
  } else if (pattern == "flat") {
    none.put_(index("index"), yes.expand_as(index("index")));
  } else {
    TORCH_CHECK(pattern == "embeddings", "op_records.txt has the unknown pattern ", pattern);
    none.index_fill_(0, index("indices").flatten(), true);
  }
  return get("self").toTensor().is_complex() ? none.unsqueeze(-1) : none;
}

Tensor where_excused(const Excuse& excuse, Special special, Part part) {
  Tensor excused = excuse.cured.defined() ? part(excuse.cured)
                                          : at::full({}, excuse.everywhere ? 1 : 0, at::kByte);
  for (const Tensor& operand : excuse.operands) {
    excused = excused.bitwise_or(
        special == Special::kMask
            ? part(operand).le(mask_ceiling(operand.scalar_type())).view(at::kByte)
            : where_class(part(operand), FloatClass::kFinite).bitwise_xor_(1));
  }
  return excused;
}

int64_t count(const Tensor& elements) {
  return kernels::value_range(elements).high == 0 ? 0 : elements.count_nonzero().item<int64_t>();
}

}  // namespace

bool computes(const op::Args& args) {
  const op::Spec& op = args.op;
  if (op.moves) {
    return op.computes_if && args.values[*op.computes_if].toBool();
  }
  return !op.skips_if || !op::any_tensor(args.values[*op.skips_if], [](const Tensor& found) {
    return found.item<float>() == 1;
  });
}

ResultCheck::ResultCheck(const op::Args& args, const runtime::Rules& rules, bool on_chip)
    : op_(args.op),
      saturated_(on_chip && rules.saturate ? runtime::saturated_dtypes(*rules.chip.family) : 0),
      card_(args.card),
      operands_(args, traced_) {}

bool ResultCheck::saturates(const Tensor& values) const {
  return runtime::contains(saturated_, values.scalar_type());
}

void ResultCheck::apply(const op::Results& results) {
  const Outputs outputs = outputs_of(op_, operands_.arguments(), results);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor values = float_values(outputs[i].tensor);
    if (!values.defined()) {
      continue;
    }
    const double peak = kernels::peak_magnitude(values);
    if (traced_) {
      report_peak(values, peak);
    }
    if (std::isfinite(peak)) {
      continue;
    }
    const Tensor written = written_elements(op_, operands_.arguments());
    if (traced_ || !runtime::overflow_flag(card_)) {
      judge(values, written, operands_.excuse(Special::kNonFinite, outputs, i),
            traced_ ? operands_.excuse(Special::kMask, outputs, i) : Excuse());
    }
    if (saturates(values) && written.defined()) {
      const Tensor saturated = values.clone();
      kernels::saturate(saturated);
      values.copy_(saturated.where(written, values));
    } else if (saturates(values)) {
      kernels::saturate(values);
    }
  }
}

std::pair<Tensor, bool> ResultCheck::cast(const Tensor& operand, at::ScalarType dtype) {
  Tensor converted = operand.to(dtype);
  if (operand.scalar_type() == dtype || !has_non_finite(converted)) {
    return {converted, false};
  }
  const Excuse own = float_values(operand).defined() ? Excuse{.operands = {operand}} : Excuse();
  judge(converted, {}, own, own);
  if (saturates(converted)) {
    kernels::saturate(converted);
  }
  return {converted, saturates(converted)};
}

std::optional<c10::Stack> ResultCheck::apply_to_casts(const op::Results& results) {
  const Outputs outputs = outputs_of(op_, operands_.arguments(), results);
  if (outputs.empty() || !outputs[0].tensor.is_floating_point()) {
    return std::nullopt;
  }
  const at::ScalarType dtype = outputs[0].tensor.scalar_type();
  bool changed = false;
  const auto convert = [&](const Tensor& operand) {
    auto [converted, saturated] = cast(operand, dtype);
    changed |= saturated;
    return converted;
  };
  c10::Stack stack = operands_.arguments().vec();
  for (size_t i = 0; i < stack.size(); ++i) {
    const op::Spec::Argument& argument = op_.arguments[i];
    if (argument.holds_tensors() && !argument.selector && !argument.written) {
      stack[i] = op::map_tensors(stack[i], convert);
    }
  }
  return changed ? std::optional(std::move(stack)) : std::nullopt;
}

void ResultCheck::judge(const Tensor& values, const Tensor& written, const Excuse& non_finite,
                        const Excuse& masked) {
  bool overflowed = false;
  int64_t made = 0;
  int64_t passed_on = 0;
  for_each_piece(values.sizes(), [&](Part part) {
    const Tensor bad = where_class(part(values), FloatClass::kFinite).bitwise_xor_(1);
    if (written.defined()) {
      bad.bitwise_and_(part(written).view(at::kByte));
    }
    const Tensor own = where_excused(non_finite, Special::kNonFinite, part).bitwise_xor(1);
    overflowed = overflowed || count(bad.bitwise_and(own)) != 0;
    if (traced_) {
      // The chip flags a mask of the lowest value that overflows, but the program meant it.
      bad.bitwise_and_(where_class(part(values), FloatClass::kNegInf)
                           .bitwise_and_(where_excused(masked, Special::kMask, part))
                           .bitwise_xor_(1));
      const int64_t all = count(bad);
      const int64_t new_here = all == 0 ? 0 : count(bad.bitwise_and_(own));
      made += new_here;
      passed_on += all - new_here;
    }
  });
  if (overflowed && saturated_ != 0) {
    runtime::set_overflow_flag(card_);
  }
  const auto report = [&](op::Finding::Kind kind, int64_t elements) {
    if (elements != 0) {
      op::report({.kind = kind,
                  .op = op_.name,
                  .dtype = values.scalar_type(),
                  .shape = values.sizes().vec(),
                  .count = elements,
                  .input_range = operands_.finite_range(),
                  .saturated = saturates(values)});
    }
  };
  for (op::Listener* listener : op::listeners()) {
    if (made != 0 && values.scalar_type() == at::kHalf) {
      listener->on_peak(std::numeric_limits<at::Half>::max(), at::kHalf);
    }
  }
  report(op::Finding::Kind::kOverflow, made);
  report(op::Finding::Kind::kSaturated, saturates(values) ? passed_on : 0);
}

// A mask passing through says nothing about a module's headroom, so only the positive side counts.
void ResultCheck::report_peak(const Tensor& values, double peak) {
  const double ceiling = mask_ceiling(at::kHalf);
  if (peak >= -ceiling && operands_.any_as_low_as(ceiling)) {
    peak = kernels::value_range(values).high;
  }
  for (op::Listener* listener : op::listeners()) {
    if (std::isfinite(peak)) {
      listener->on_peak(peak, values.scalar_type());
    }
  }
}

}  // namespace npu_sim::rules
