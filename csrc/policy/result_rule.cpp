#include "policy/result_rule.h"

#include <ATen/ops/full.h>
#include <ATen/ops/view_as_real.h>

#include <cfloat>
#include <cmath>

#include "kernels/dispatch.h"
#include "kernels/elementwise.h"
#include "runtime/overflow_flag.h"

namespace npu_sim::policy {
namespace {

using kernels::Range;
using simd::FloatClass;

constexpr double kFloat16Max = 65504;
constexpr double kBFloat16Max = 0x1.FEp127;

// A mask of the lowest value is still a mask after scores have been added to it.
constexpr double kMaskShare = 255.0 / 256;

thread_local const runtime::Rules* delegated_rules = nullptr;

bool saturates(const runtime::Rules& rules, c10::ScalarType dtype) {
  return rules.saturate && (dtype == at::kHalf || dtype == at::kBFloat16 ||
                            (dtype == at::kFloat && rules.chip.family->saturates_fp32));
}

// Values at or below this are an intended mask.
double mask_ceiling(c10::ScalarType dtype) {
  return -kMaskShare *
         (dtype == at::kHalf ? kFloat16Max : (dtype == at::kDouble ? DBL_MAX : kBFloat16Max));
}

bool is_mask_number(double value) {
  return value <= mask_ceiling(at::kFloat) ||
         (value <= mask_ceiling(at::kHalf) && value >= -kFloat16Max);
}

bool is_finite(Range range) { return std::isfinite(range.low) && std::isfinite(range.high); }

// A complex tensor as its components. The sign bits that are still pending do not matter here.
at::Tensor components(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.is_conj() ? tensor.conj() : tensor) : tensor;
}

// Sets of elements are uint8 tensors of 0 and 1, which ATen vectorises and bool it does not.
at::Tensor where_class(const at::Tensor& tensor, FloatClass wanted) {
  return kernels::classify(tensor, wanted).view(at::kByte);
}

at::Tensor everywhere(bool answer) { return at::full({}, answer ? 1 : 0, at::kByte); }

at::Tensor except(const at::Tensor& elements, const at::Tensor& excluded) {
  return elements.bitwise_and(excluded.bitwise_xor(1));
}

bool any(const at::Tensor& elements) { return kernels::value_range(elements).high != 0; }

}  // namespace

Delegation::Delegation(const runtime::Rules& rules) { delegated_rules = &rules; }

Delegation::~Delegation() { delegated_rules = nullptr; }

bool Delegation::saturates(c10::ScalarType dtype) {
  return delegated_rules != nullptr && policy::saturates(*delegated_rules, dtype);
}

ResultRule::ResultRule(const OpTraits& op, const runtime::Rules& rules, c10::DeviceIndex card)
    : op_(op), rules_(rules), card_(card), observer_(active_observer.load()) {}

void ResultRule::add_operand(const c10::Scalar& scalar) {
  if (scalar.isFloatingPoint() || scalar.isComplex()) {
    const auto value = scalar.toComplexDouble();
    for (const double part : {value.real(), value.imag()}) {
      if (!std::isfinite(part) || is_mask_number(part)) {
        operands_.push_back({.range = Range{part, part}, .is_number = true});
      }
    }
  }
}

void ResultRule::add_operand(const at::Tensor& tensor, bool overwritten) {
  if (!tensor.defined() || tensor.is_nested() || tensor.numel() == 0) {
    return;
  }
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    add_operand(tensor.item());
    return;
  }
  Operand operand{.values = components(tensor),
                  .per_element = op_.pointwise && !tensor.is_complex()};
  const c10::ScalarType dtype = operand.values.scalar_type();
  if (!kernels::has_float_loops(dtype)) {
    return;
  }
  if (overwritten) {
    // Only a trace needs the range, and the magnitude alone is the cheaper scan.
    const bool ordinary =
        observer_ == nullptr
            ? std::isfinite(kernels::peak_magnitude(operand.values))
            : is_finite(range_of(operand)) && range_of(operand).low > mask_ceiling(dtype);
    if (ordinary && observer_ == nullptr) {
      return;
    }
    operand.values = ordinary ? at::Tensor() : operand.values.clone();
  }
  operands_.push_back(std::move(operand));
}

const Range& ResultRule::range_of(Operand& operand) {
  return operand.range ? *operand.range
                       : operand.range.emplace(kernels::value_range(operand.values));
}

void ResultRule::apply(const at::Tensor& result, const std::function<at::Tensor()>& written) {
  if (!result.defined() || result.layout() != at::kStrided) {
    return;
  }
  if (result.is_complex() || result.is_nested()) {
    for (Operand& operand : operands_) {
      operand.per_element = false;
    }
    apply(result.is_nested() ? result.values() : components(result),
          written ? [&] { return written().unsqueeze(-1); } : written);
    return;
  }
  if (!kernels::has_float_loops(result.scalar_type())) {
    return;
  }
  const double peak = kernels::peak_magnitude(result);
  if (observer_ != nullptr) {
    report_peak(result, peak);
  }
  if (std::isfinite(peak)) {
    return;
  }
  const at::Tensor mask = written ? written() : at::Tensor();
  if (observer_ != nullptr || !runtime::overflow_flag(card_)) {
    judge(result, mask);
  }
  if (!saturates(rules_, result.scalar_type())) {
    return;
  }
  if (mask.defined()) {
    const at::Tensor saturated = result.clone();
    kernels::saturate(saturated);
    result.copy_(saturated.where(mask, result));
  } else {
    kernels::saturate(result);
  }
}

void ResultRule::judge(const at::Tensor& result, const at::Tensor& written) {
  at::Tensor non_finite = where_class(result, FloatClass::kFinite).bitwise_xor_(1);
  if (written.defined()) {
    non_finite.bitwise_and_(written.view(at::kByte));
  }
  const at::Tensor operands_finite = where_operands_finite();
  if (rules_.saturate && any(non_finite.bitwise_and(operands_finite))) {
    runtime::set_overflow_flag(card_);
  }
  if (observer_ == nullptr) {
    return;
  }
  if (const at::Tensor masked = where_operands_mask(); any(masked)) {
    non_finite = except(non_finite, where_class(result, FloatClass::kNegInf).bitwise_and_(masked));
  }
  report_elements(Event::Kind::kOverflow, result, non_finite.bitwise_and(operands_finite));
  if (saturates(rules_, result.scalar_type())) {
    report_elements(Event::Kind::kSaturated, result, except(non_finite, operands_finite));
  }
}

// A pointwise op is judged element by element, so that a mask cannot hide an overflow beside it.
at::Tensor ResultRule::where_operands_finite() {
  at::Tensor finite = everywhere(true);
  for (Operand& operand : operands_) {
    if (is_finite(range_of(operand))) {
      continue;
    }
    if (!operand.per_element) {
      return everywhere(false);
    }
    finite = finite.bitwise_and(where_class(operand.values, FloatClass::kFinite));
  }
  return finite;
}

at::Tensor ResultRule::where_operands_mask() {
  at::Tensor masked = everywhere(false);
  for (Operand& operand : operands_) {
    if (operand.is_number && is_mask_number(range_of(operand).low)) {
      return everywhere(true);
    }
    if (!operand.values.defined()) {
      continue;
    }
    const double ceiling = mask_ceiling(operand.values.scalar_type());
    if (range_of(operand).low > ceiling) {
      continue;
    }
    const at::Tensor here = operand.values.le(ceiling).view(at::kByte);
    masked = masked.bitwise_or(operand.per_element ? here : everywhere(any(here)));
  }
  return masked;
}

// A mask passing through says nothing about a module's headroom, so only the positive side counts.
void ResultRule::report_peak(const at::Tensor& result, double peak) {
  const double ceiling = mask_ceiling(at::kHalf);
  if (peak >= -ceiling && std::ranges::any_of(operands_, [&](Operand& operand) {
        return range_of(operand).low <= ceiling;
      })) {
    peak = kernels::value_range(result).high;
  }
  if (std::isfinite(peak)) {
    observer_->on_peak(peak, result.scalar_type());
  }
}

void ResultRule::report_elements(Event::Kind kind, const at::Tensor& result,
                                 const at::Tensor& elements) {
  if (!any(elements)) {
    return;
  }
  Event event{.kind = kind,
              .op = op_.name,
              .dtype = result.scalar_type(),
              .shape = result.sizes().vec(),
              .count = elements.count_nonzero().item<int64_t>(),
              .saturated = saturates(rules_, result.scalar_type())};
  for (Operand& operand : operands_) {
    Range range = range_of(operand);
    if (!is_finite(range) && operand.values.defined()) {
      const at::Tensor finite =
          operand.values.masked_select(kernels::classify(operand.values, FloatClass::kFinite));
      range = finite.numel() == 0 ? range : kernels::value_range(finite);
    }
    if (is_finite(range)) {
      const Range so_far = event.input_range.value_or(range);
      event.input_range = Range{std::min(so_far.low, range.low), std::max(so_far.high, range.high)};
    }
  }
  if (kind == Event::Kind::kOverflow && result.scalar_type() == at::kHalf) {
    observer_->on_peak(kFloat16Max, at::kHalf);
  }
  observer_->on_event(event);
}

}  // namespace npu_sim::policy
