#include "rules/conditions.h"

#include <c10/util/accumulate.h>

#include <charconv>
#include <cmath>

#include "rules/refusal.h"
#include "runtime/memory/storage_format.h"
#include "runtime/options.h"

namespace npu_sim::rules {
namespace {

using at::Tensor;

// The arguments have not been validated yet, so a condition must bear any sizes.
struct Call {
  const c10::IValue& operator[](std::string_view name) const {
    return values[op.position_of(name)];
  }
  [[nodiscard]] const Tensor& tensor(std::string_view name) const {
    return (*this)[name].toTensor();
  }
  [[nodiscard]] double number(size_t parameter) const {
    return std::stod(std::string(parameters[parameter]));
  }

  // Empty if the sizes are symbolic.
  [[nodiscard]] at::DimVector sizes(std::string_view name) const {
    return (*this)[name].isIntList() ? (*this)[name].toDimVector() : at::DimVector();
  }

  // Whether `test` holds for a number among the arguments that the parameters name.
  [[nodiscard]] bool any_number(bool (*test)(double)) const {
    return std::ranges::any_of(parameters, [&](std::string_view name) {
      return !(*this)[name].isNone() && test((*this)[name].toScalar().toDouble());
    });
  }

  // Whether `differs` holds between the first tensor that the parameters name and another.
  [[nodiscard]] bool any_pair(bool (*differs)(const Tensor&, const Tensor&)) const {
    return std::ranges::any_of(parameters.subspan(1), [&](std::string_view name) {
      return op::any_tensor((*this)[name], [&](const Tensor& other) {
        return other.is_privateuseone() && differs(tensor(parameters[0]), other);
      });
    });
  }

  // For upsampling: whether test(input size, output size, scale or 0) holds along an axis.
  template <class Test>
  [[nodiscard]] bool any_axis(at::IntArrayRef input, const Test& test) const {
    const at::DimVector output = sizes("output_size");
    const size_t end = values.size() - (op.arguments.back().out ? 1 : 0);
    bool found = false;
    for (size_t axis = 0; input.size() == output.size() + 2 && axis < output.size(); ++axis) {
      const double scale = values[end - output.size() + axis].toOptional<double>().value_or(0);
      found |= test(static_cast<double>(input[axis + 2]), static_cast<double>(output[axis]), scale);
    }
    return found;
  }

  const op::Spec& op;
  op::Values values;
  chip::Words parameters;
};

bool any_but(at::IntArrayRef numbers, int64_t usual) {
  return std::ranges::any_of(numbers, [=](int64_t each) { return each != usual; });
}

int64_t last_sizes(const Tensor& tensor, size_t count) {
  return c10::multiply_integers(
      std::span(tensor.sizes()).last(std::min(count, tensor.sizes().size())));
}

bool pads_to_nothing(const Call& call) {
  const at::DimVector pad = call.sizes("pad");
  at::DimVector sizes(call.tensor("self").sizes());
  for (size_t i = 0; i < std::min(pad.size(), 2 * sizes.size()); ++i) {
    sizes[sizes.size() - 1 - i / 2] += pad[i];
  }
  return std::ranges::count(sizes, 0) != 0 &&
         std::ranges::any_of(pad, [](auto p) { return p > 0; });
}

bool has_wide_bf16_padding(const Call& call) {
  const at::DimVector padding = call.sizes("padding");
  return call.tensor("grad_output").scalar_type() == at::kBFloat16 && padding.size() == 4 &&
         (std::ranges::min(padding) < 0 ||
          (std::ranges::max(padding) > 7 && (padding[2] != 0 || padding[3] != 0)));
}

bool has_conflicting_scales(const Call& call) {
  constexpr double kRounding = 1e-5;
  return call.any_axis(call.tensor("self").sizes(), [](double input, double output, double scale) {
    return scale > 0 && (output < std::floor(input * (scale - kRounding)) ||
                         output > std::floor(input * (scale + kRounding)));
  });
}

bool adds_to_nothing(const Call& call) {
  const Tensor& left = call.tensor("batch1");
  const Tensor& right = call.tensor("batch2");
  return left.dim() == 3 && right.dim() == 3 && call.tensor("self").numel() > 0 &&
         (call.op.name.starts_with("baddbmm") ? left.size(0) : left.size(1) * right.size(2)) == 0;
}

struct Condition {
  std::string_view name;
  const char* phrase;  // From the chip's error. Empty for one that only sends an op to the CPU.
  bool (*holds)(const Call&);
};

using C = const Call&;

// clang-format off
constexpr auto kConditions = std::to_array<Condition>({
    {"other_dtype", "Expected both tensors to have same dtype, but found another than the expected dtype.",
     [](C c) { return c.any_pair([](auto& a, auto& b) { return a.dtype() != b.dtype(); }); }},
    {"other_shape", "Expected tensor for self to have same size as the other tensor.",
     [](C c) { return c.any_pair([](auto& a, auto& b) { return a.sizes() != b.sizes(); }); }},
    {"not_per_channel", "Dim of weight and bias should be one and shape is channel num of input.",
     [](C c) { return c.any_pair([](auto& /*input*/, auto& vector) { return vector.dim() != 1; }); }},
    {"negative", "A scale or threshold cannot be negative: it should be greater than or equal to 0.",
     [](C c) { return c.any_number([](double x) { return x < 0; }); }},
    {"no_epsilon", "Expected eps to be greater than 0.",
     [](C c) { return c["eps"].toDouble() <= 0; }},
    {"shrinking_scale", "native_dropout_backward scale has to be 0 or greater than or equal to 1.",
     [](C c) { return c["scale"].toDouble() != 0 && c["scale"].toDouble() < 1; }},
    {"crossed_bounds", "min must less than max or equal to max.",
     [](C c) { return c["min_val"].toScalar().toDouble() > c["max_val"].toScalar().toDouble(); }},
    {"large_divisor", "divisorOverride only support in [-255, 0) && (0, 255].",
     [](C c) { return std::abs(c["divisor_override"].toOptional<int64_t>().value_or(1)) > 255; }},
    {"dilated", "dilation only support 1: the value of dilation should be equal 1.",
     [](C c) { return any_but(c.sizes("dilation"), 1); }},
    {"empty_output", "outputSize value should be greater than 0.",
     [](C c) { return std::ranges::count(c.sizes("output_size"), 0) != 0; }},
    {"empty_batch", "Input and output sizes should greater than 0, but the batch is empty.",
     [](C c) { return c.tensor("self").dim() > 0 && c.tensor("self").size(0) == 0; }},
    {"local_pooling", "adaptive_avg_pool3d_backward only support D=1 && H=1 && W=1 on 910A!",
     [](C c) { return last_sizes(c.tensor("grad_output"), 3) != 1; }},
    {"unpools_to_less", "The output should be greater than or equal to self in size.",
     [](C c) { const auto output = c.sizes("output_size");
               return c10::multiply_integers(output) < last_sizes(c.tensor("self"), output.size()); }},
    {"conflicting_scales", "Scale conflicts with outputSize.", has_conflicting_scales},
    {"grew_over", "scales is too large.",
     [](C c) { return c.any_axis(c.sizes("input_size"), [&](double input, double output, double scale) {
                 return (scale > 0 ? scale : output / input) > c.number(0); }); }},
    {"not_plain_2d", "When the SoC version is Ascend310B, the input's dimension can only be 4.",
     [](C c) { return c.tensor("input").dim() == 5 || (!runtime::internal_formats_allowed() &&
                      (c.tensor("input").dim() != 4 || c["transposed"].toBool())); }},
    {"pads_to_nothing", "The output size with zero element is invalid.", pads_to_nothing},
    {"wide_bf16_padding", "bf16 only supports h dim no pad or padding values less than 7 or equal 7.",
     has_wide_bf16_padding},
    {"wide_groups", "Expected C / group <= 8000 to be true, and C to not exceed 240000.",
     [](C c) { return c["C"].toInt() / std::max<int64_t>(c["group"].toInt(), 1) > 8000 || c["C"].toInt() > 240000; }},
    {"addend_of_nothing", "self and batch1@batch2 should be both empty tensors, or not.", adds_to_nothing},
    {"unit_diagonal", "unitriangular mode only support float.",
     [](C c) { return c["unitriangular"].toBool() && c.tensor("A").scalar_type() != at::kFloat; }},
    {"index_of_other_rank", "Index tensor must have the same number of dimensions as input tensor.",
     [](C c) { return c.tensor("index").numel() == 0 && c.tensor("index").dim() != c.tensor("self").dim(); }},

    {"jit", "", [](C /*call*/) { return runtime::uses_jit(*runtime::rules().chip.family); }},
    {"float64", "", [](C c) { return c.tensor("self").scalar_type() == at::kDouble; }},
    {"fractional", "", [](C c) { return c.any_number([](double x) { return x != std::trunc(x); }); }},
    {"shrinks_over", "",
     [](C c) { return c.any_axis(c.tensor("self").sizes(), [&](double input, double output, double /*scale*/) {
                 return input / output > c.number(0); }); }},
    {"unusual_reduction", "",
     [](C c) { return c["reduce"].toStringView() != "sum" || !c["include_self"].toBool() ||
                      c.tensor("self").scalar_type() != at::kFloat; }},
    {"unusual_mask", "",
     [](C c) { return c.tensor("self").dim() != 4 || c["mask_type"].toOptional<int64_t>() != 2 ||
                      (c["dim"].toOptional<int64_t>().value_or(3) + 4) % 4 != 3; }},
});
// clang-format on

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

int64_t bound(std::string_view word) {
  int64_t number = INT64_MAX;  // For "any".
  std::from_chars(word.begin(), word.end(), number);
  return number;
}

}  // namespace

std::string broken_limit(const op::Spec& op, op::Values values, chip::Words limit) {
  const auto [size, unit] = measure(limit[0], values[op.position_of(limit[1])]);
  const int64_t least = bound(limit[2]);
  const int64_t most = bound(limit[3]);
  if (!size || (*size >= least && *size <= most)) {
    return "";
  }
  if (limit[0] == "rank" && least == 0) {
    return aclnn_error(
        op, c10::str("The ", limit[1], " tensor cannot be larger than ", most, " dimensions."));
  }
  const std::string allowed = most == INT64_MAX ? c10::str(least, " or more")
                              : least == 0
                                  ? c10::str("at most ", most)
                                  : c10::str(least, most == least + 1 ? " or " : " to ", most);
  return c10::str(op.name, ": ", limit[1], " must have ", allowed, " ", unit, ", but ",
                  *size == 0 && limit[0] != "rank" ? "is empty" : c10::str("has ", *size), ".");
}

const char* condition_met(const op::Spec& op, op::Values values, chip::Words condition) {
  const auto* known = std::ranges::find(kConditions, condition[0], &Condition::name);
  TORCH_CHECK(known != kConditions.end(), "op_records.txt has the unknown condition ",
              condition[0]);
  return known->holds({op, values, condition.subspan(1)}) ? known->phrase : nullptr;
}

}  // namespace npu_sim::rules
