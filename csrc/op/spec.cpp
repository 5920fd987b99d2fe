#include "op/spec.h"

#include <map>
#include <ranges>

#include "chip/text.h"
#include "op/dtype_names.h"

namespace npu_sim::op {
namespace {

using Kind = Spec::Kind;

constexpr std::string_view kAten = "aten::";

std::string_view without_aten(std::string_view name) {
  return name.substr(name.starts_with(kAten) ? kAten.size() : 0);
}

std::optional<c10::OperatorHandle> try_find_op(std::string_view name) {
  const auto parts = chip::split(name, '.');
  return c10::Dispatcher::singleton().findSchema(
      {std::string(name.find("::") == std::string_view::npos ? kAten : "").append(parts[0]),
       std::string(parts.size() == 1 || parts[1] == "default" ? "" : parts[1])});
}

Kind kind_of(c10::TypePtr type) {
  if (const auto optional = type->cast<c10::OptionalType>()) {
    type = optional->getElementType();
  }
  switch (type->kind()) {
    case c10::TypeKind::TensorType:
      return Kind::kTensor;
    case c10::TypeKind::ListType:
      return kind_of(type->containedType(0)) == Kind::kTensor ? Kind::kTensors : Kind::kOther;
    case c10::TypeKind::NumberType:
    case c10::TypeKind::FloatType:
      return Kind::kNumber;
    case c10::TypeKind::ScalarTypeType:
      return Kind::kDtype;
    case c10::TypeKind::DeviceObjType:
      return Kind::kDevice;
    case c10::TypeKind::GeneratorType:
      return Kind::kGenerator;
    default:
      return Kind::kOther;
  }
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// Every record, by its op's name without the overload.
const auto& records_by_name() {
  static const auto* const index = [] {
    auto* built = new std::multimap<std::string_view, const chip::OpRecord*>;
    for (const chip::OpRecord& record : chip::all_op_records()) {
      built->emplace(record.op.substr(0, record.op.find('.')), &record);
    }
    return built;
  }();
  return *index;
}

const chip::OpRecord& record_of_every_op() { return *records_by_name().find("*")->second; }

}  // namespace

c10::OperatorHandle find_op(std::string_view name) {
  const auto op = try_find_op(name);
  TORCH_CHECK(op.has_value(), "There is no op named ", name);
  return *op;
}

std::string_view base_name(const c10::FunctionSchema& schema) {
  const std::string_view name = without_aten(schema.name());
  return name.substr(0, name.size() - (name.ends_with('_') && !name.ends_with("__") ? 1 : 0));
}

bool is_form_of(const c10::FunctionSchema& schema, std::string_view key) {
  const auto parts = chip::split(key, '.');
  if (base_name(schema) != parts[0] || parts.size() == 1) {
    return base_name(schema) == parts[0];
  }
  const auto functional = try_find_op(key);
  if (!functional || functional->schema().is_mutable()) {
    return parts[1] == (schema.overload_name().empty() ? "default" : schema.overload_name());
  }
  const auto inputs = std::span(schema.arguments().begin(),
                                std::ranges::find_if(schema.arguments(), &c10::Argument::is_out));
  return std::ranges::equal(inputs, functional->schema().arguments(), [](auto& a, auto& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  });
}

const chip::OpRecord& record_of(const c10::FunctionSchema& schema) {
  const auto closeness = [&](const chip::OpRecord* record) {
    return std::pair(record->op.ends_with("." + schema.overload_name()),
                     record->op.find('.') != std::string_view::npos);
  };
  const chip::OpRecord* best = nullptr;
  for (auto [each, end] = records_by_name().equal_range(base_name(schema)); each != end; ++each) {
    if ((best == nullptr || closeness(best) < closeness(each->second)) &&
        is_form_of(schema, each->second->op)) {
      best = each->second;
    }
  }
  return best != nullptr ? *best : record_of_every_op();
}

bool has_row_major_results(const c10::FunctionSchema& schema) {
  const chip::OpRecord& record = record_of(schema);
  return (record.has(Fact::kKernel) || schema.name().starts_with("npu::")) &&
         !record.has(Fact::kKeepsStrides) && !record.has(Fact::kSteps);
}

runtime::DtypeSet parse_dtypes(std::string_view list) {
  runtime::DtypeSet dtypes = 0;
  for (const std::string_view word : chip::dtypes_in(list)) {
    const auto* name = std::ranges::find(kDtypeNames, word, &DtypeName::in_table);
    TORCH_CHECK(name != kDtypeNames.end(), "op_records.txt has the unknown dtype ", word);
    dtypes |= runtime::dtype_set(name->dtype);
  }
  return dtypes;
}

Spec::Spec(c10::OperatorHandle op, Kernel host_kernel, std::string shown)
    : handle(std::move(op)),
      record(record_of(handle.schema())),
      kernel(std::move(host_kernel)),
      name(shown.empty() ? std::string(without_aten(c10::toString(handle.operator_name())))
                         : std::move(shown)) {
  const c10::FunctionSchema& schema = handle.schema();
  const chip::Words addend = record.words(Fact::kAddend);
  for (const c10::Argument& argument : schema.arguments()) {
    const std::string_view called = argument.name();
    const bool written = is_written(argument);
    const bool overwritten = argument.is_out() || record.names(Fact::kOverwrites, called) ||
                             (written && handle.hasTag(at::Tag::nondeterministic_seeded));
    const Kind kind = kind_of(argument.real_type());
    arguments.push_back({
        .name = called,
        .kind = kind,
        .written = written,
        .out = argument.is_out(),
        .read = !overwritten || record.names(Fact::kReads, called),
        .selector = record.names(Fact::kSelectors, called) ||
                    record_of_every_op().names(Fact::kSelectors, called),
        .may_be_on_cpu =
            (kind == Kind::kTensors && called == "indices") || record.names(Fact::kOnHost, called),
        .updated = record.names(Fact::kUpdates, called),
        .lines_up = pointwise || (!addend.empty() && addend[0] == called),
    });
  }
  for (const c10::Argument& result : schema.returns()) {
    const auto same = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& argument) {
      return is_written(result) && is_written(argument) &&
             argument.alias_info()->beforeSets() == result.alias_info()->beforeSets();
    });
    returned.push_back(same == schema.arguments().end()
                           ? std::nullopt
                           : std::optional<size_t>(same - schema.arguments().begin()));
  }
  const auto written = std::ranges::count_if(
      arguments, [](const Argument& argument) { return argument.written || argument.updated; });
  read_only = written == 0;
  may_allocate_after_writing =
      (written > 0 && std::ranges::count(returned, std::optional<size_t>()) > 0) ||
      (written > 1 && std::ranges::any_of(arguments, &Argument::out));

  for (auto [fact, position] :
       {std::pair(Fact::kComputesIf, &computes_if), std::pair(Fact::kSkipsIf, &skips_if),
        std::pair(Fact::kUpdatesIf, &updates_if)}) {
    if (record.has(fact)) {
      *position = position_of(record.words(fact)[0]);
    }
  }
  for (const std::string_view operand : record.words(Fact::kCube) | std::views::drop(1)) {
    cube_operands.push_back(position_of(operand));
  }
  const bool in_place = !arguments.empty() && arguments[0].written && !arguments[0].out;
  for (const chip::OpRecord::Entry& entry : record.entries) {
    const bool lists =
        entry.fact == Fact::kTakes || (entry.fact == Fact::kTakesInPlace && in_place);
    const bool limits =
        entry.fact == Fact::kAbsent || entry.fact == Fact::kLimit || entry.fact == Fact::kRefuses;
    for (const chip::Family& family : chip::kFamilies) {
      OnFamily& facts = on[index_of(family)];
      if (lists && chip::includes(entry.words[0], family)) {
        add_dtype_list(entry.words, facts);
      } else if ((limits || entry.fact == Fact::kComputesOnCpu) &&
                 chip::includes(entry.words[0], family)) {
        (limits ? facts.limits : facts.leaves_card).push_back(&entry);
      }
    }
  }
}

// `words` is like: A2 self=input,min+max f16,f32. An overload need not have every argument.
void Spec::add_dtype_list(chip::Words words, OnFamily& facts) {
  const runtime::DtypeSet refused = kListedDtypes & ~parse_dtypes(words[2]);
  for (const std::string_view subject : chip::split(words[1], ',')) {
    const auto names = chip::split(subject, '=');
    Takes takes{.shown = names.back(), .refused = refused};
    const auto promoted = chip::split(names[0], '+');
    for (const std::string_view called : promoted) {
      const auto found = std::ranges::find(arguments, called, &Argument::name);
      if (found != arguments.end() && (found->holds_tensors() || found->kind == Kind::kDtype)) {
        takes.positions.push_back(found - arguments.begin());
        (found->selector ? facts.refused_selectors : facts.refused_values) |= takes.refused;
      }
    }
    if (takes.positions.size() == promoted.size()) {
      facts.takes.push_back(std::move(takes));
    }
  }
}

void Spec::fail_to_find(std::string_view argument) const {
  C10_THROW_ERROR(Error, c10::str(name, " has no argument named ", argument));
}

bool any_tensor(Values values, c10::function_ref<bool(const at::Tensor&)> test) {
  bool found = false;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { found = found || test(tensor); });
  }
  return found;
}

c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> convert) {
  if (!value.isList()) {
    return value.isTensor() && value.toTensor().defined() ? convert(value.toTensor()) : value;
  }
  const c10::impl::GenericList mapped(value.toList().elementType());
  mapped.reserve(value.toListRef().size());
  for (const c10::IValue& item : value.toListRef()) {
    mapped.push_back(map_tensors(item, convert));
  }
  return mapped;
}

}  // namespace npu_sim::op
