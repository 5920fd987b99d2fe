#include "op/spec.h"

#include <map>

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

struct Index {
  Index() {
    for (const chip::OpRecord& record : chip::all_op_records()) {
      if (record.op.ends_with('*')) {
        by_prefix.push_back(&record);
      } else {
        by_name.emplace(record.op.substr(0, record.op.find('.')), &record);
      }
    }
    // The longest first, so that "*" is last.
    std::ranges::sort(by_prefix, std::greater(), [](auto* record) { return record->op.size(); });
  }

  std::multimap<std::string_view, const chip::OpRecord*> by_name;
  std::vector<const chip::OpRecord*> by_prefix;
};

const Index& index() {
  static const auto* const built = new Index;
  return *built;
}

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
  const size_t dot = key.find('.');
  if (base_name(schema) != key.substr(0, dot)) {
    return false;
  }
  const auto functional = dot == std::string_view::npos ? std::nullopt : try_find_op(key);
  if (!functional) {
    return dot == std::string_view::npos;
  }
  const auto inputs = std::span(schema.arguments().begin(),
                                std::ranges::find_if(schema.arguments(), &c10::Argument::is_out));
  return std::ranges::equal(inputs, functional->schema().arguments(), [](auto& a, auto& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  });
}

const chip::OpRecord& record_of(const c10::FunctionSchema& schema) {
  const std::string_view base = base_name(schema);
  const chip::OpRecord* best = nullptr;
  for (auto [each, end] = index().by_name.equal_range(base); each != end; ++each) {
    if ((best == nullptr || best->op == base) && is_form_of(schema, each->second->op)) {
      best = each->second;
    }
  }
  return best != nullptr ? *best : **std::ranges::find_if(index().by_prefix, [&](auto* record) {
    return base.starts_with(record->op.substr(0, record->op.size() - 1));
  });
}

runtime::DtypeSet parse_dtypes(std::string_view list) {
  runtime::DtypeSet dtypes = 0;
  for (const std::string_view word : chip::split(list, ',')) {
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
                    index().by_prefix.back()->names(Fact::kSelectors, called),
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
  for (const auto& [fact, words] : record.entries) {
    for (const chip::Family& family : chip::kFamilies) {
      if (fact == Fact::kDtypes && chip::includes(words[0], family)) {
        unlisted_dtypes[index_of(family)] = kListedDtypes & ~parse_dtypes(words[1]);
      }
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
