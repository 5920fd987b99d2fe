#include "rules/precision.h"

#include <bit>

namespace npu_sim::rules {
namespace {

using at::ScalarType;
using at::Tensor;
using op::Fact;
using runtime::dtype_set;
using runtime::DtypeSet;

struct ValueDtypes {
  explicit ValueDtypes(const op::Args& args) {
    bool has_number = false;
    for (size_t i = 0; i < args.values.size(); ++i) {
      const op::Spec::Argument& argument = args.op.arguments[i];
      has_number |= argument.kind == op::Spec::Kind::kNumber &&
                    !args.op.handle.schema().arguments()[i].default_value();
      if (argument.kind == op::Spec::Kind::kDtype && !args.values[i].isNone()) {
        all |= dtype_set(args.values[i].toScalarType());
      }
      if (!argument.holds_tensors() || argument.selector || argument.out) {
        continue;
      }
      op::for_each_tensor(args.values[i], [&](const Tensor& tensor) {
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
          has_number = true;
        } else if (all == 0 || tensor.scalar_type() != at::kFloat ||
                   !args.op.record.names(Fact::kKeepsWide, argument.name)) {
          first = all == 0 ? tensor.scalar_type() : first;
          all |= dtype_set(tensor.scalar_type());
        }
      });
    }
    // A number promotes bools, which are then no longer the op's dtype.
    all |= has_number && first == at::kBool ? dtype_set(at::kLong) : 0;
  }

  ScalarType first = ScalarType::Undefined;
  DtypeSet all = 0;
};

// An op that lacks even int64 computes integers as floats.
ScalarType wider_than(const ValueDtypes& found, DtypeSet lacked) {
  if (c10::isIntegralType(found.first, /*includeBool=*/true)) {
    return runtime::contains(lacked, at::kLong) ? at::kDouble : at::kLong;
  }
  return c10::isComplexType(found.first) ? at::kComplexFloat : at::kFloat;
}

// A kernel's writes to converted arguments that it does not return.
class Conversions {
 public:
  void convert(const op::Args& args, size_t position, DtypeSet from, ScalarType to) {
    const op::Spec::Argument& argument = args.op.arguments[position];
    args.values[position] = op::map_tensors(args.values[position], [&](const Tensor& tensor) {
      if (!runtime::contains(from, tensor.scalar_type()) || tensor.scalar_type() == to ||
          tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        return tensor;
      }
      Tensor converted = argument.out ? tensor.new_empty({0}, to) : tensor.to(to);
      if (args.op.writes(position, args.values) &&
          std::ranges::count(args.op.returned, std::optional(position)) == 0) {
        written_.emplace_back(tensor, converted);
      }
      return converted;
    });
  }

  void write_back() const {
    for (const auto& [original, converted] : written_) {
      original.copy_(converted);
    }
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> written_;
};

// `words` is like: u8,i32 i64 target.
op::Kernel casting(chip::Words words, op::Kernel kernel) {
  const DtypeSet from = op::parse_dtypes(words[0]);
  const auto to = static_cast<ScalarType>(std::countr_zero(op::parse_dtypes(words[1])));
  return [=, kernel = std::move(kernel)](const op::Args& args) {
    Conversions conversions;
    for (const std::string_view name : words.subspan(2)) {
      conversions.convert(args, args.op.position_of(name), from, to);
    }
    op::Results results = kernel(args);
    conversions.write_back();
    return results;
  };
}

}  // namespace

bool needs_widening(const op::Args& args, DtypeSet dtypes) {
  constexpr DtypeSet kPromoted = dtype_set(at::kHalf, at::kBFloat16, at::kFloat);
  const DtypeSet found = ValueDtypes(args).all;
  return std::has_single_bit(found)
             ? (found & dtypes) != 0
             : found != 0 && (found & ~kPromoted) == 0 && args.op.record.has(Fact::kPromotes);
}

op::Results run_widened(const op::Args& args, DtypeSet dtypes, op::KernelRef kernel) {
  const ValueDtypes found(args);
  const ScalarType wide = wider_than(found, dtypes);
  Conversions conversions;
  for (size_t i = 0; i < args.values.size(); ++i) {
    if (args.op.arguments[i].holds_tensors() && !args.op.arguments[i].selector) {
      conversions.convert(args, i, found.all, wide);
    } else if (args.op.arguments[i].kind == op::Spec::Kind::kDtype && !args.values[i].isNone()) {
      args.values[i] = wide;
    }
  }
  op::Results results = kernel(args);
  conversions.write_back();
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string& name = args.op.handle.schema().returns()[i].name();
    // A result with a destination is rounded on its way there.
    if (!args.op.returned[i] && name != "indices" &&
        !args.op.record.names(Fact::kKeepsWide,
                              name.empty() ? "result" + std::to_string(i) : name)) {
      results[i] = op::map_tensors(results[i], [&](const Tensor& result) {
        return result.scalar_type() == wide ? result.to(found.first) : result;
      });
    }
  }
  return results;
}

op::Kernel with_conversions(const chip::OpRecord& record, op::Kernel kernel) {
  if (record.has(Fact::kWidens) || record.has(Fact::kPromotes)) {
    const DtypeSet dtypes =
        record.has(Fact::kWidens) ? op::parse_dtypes(record.words(Fact::kWidens)[0]) : 0;
    kernel = [dtypes, kernel = std::move(kernel)](const op::Args& args) {
      return needs_widening(args, dtypes) ? run_widened(args, dtypes, kernel) : kernel(args);
    };
  }
  for (const auto& [fact, words] : record.entries) {
    if (fact == Fact::kCasts) {
      kernel = casting(words, std::move(kernel));
    }
  }
  return kernel;
}

}  // namespace npu_sim::rules
