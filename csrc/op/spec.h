// What is known of one overload of an op: its schema, joined with its record.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>

#include <functional>
#include <optional>
#include <vector>

#include "chip/op_records.h"
#include "runtime/dtype_support.h"

namespace npu_sim::op {

using chip::Fact;
using Values = c10::ArrayRef<c10::IValue>;
using Results = c10::SmallVector<c10::IValue, 2>;

class Args;
using Kernel = std::function<Results(const Args&)>;
using KernelRef = c10::function_ref<Results(const Args&)>;

// `name` is like "add.Tensor", "add.default" or "npu::npu_swiglu".
c10::OperatorHandle find_op(std::string_view name);

// The op's name without "aten::", its overload, or the underscore of an in-place form.
std::string_view base_name(const c10::FunctionSchema& schema);

// Whether the overload is the functional, in-place or out= form of `key`, an op as records name it.
bool is_form_of(const c10::FunctionSchema& schema, std::string_view key);

const chip::OpRecord& record_of(const c10::FunctionSchema& schema);

// A kernel on the chip allocates its results from their sizes alone.
bool has_row_major_results(const c10::FunctionSchema& schema);

// `list` is like "f16,bf16".
runtime::DtypeSet parse_dtypes(std::string_view list);

struct Spec {
  enum class Kind : uint8_t { kOther, kTensor, kTensors, kNumber, kDtype, kDevice, kGenerator };

  struct Argument {
    std::string_view name;
    Kind kind;
    bool written;
    bool out;
    bool read;  // False for out= and for the target of a random fill, which may be uninitialised.
    bool selector;  // An index, mask or count: it says which values to use.
    bool may_be_on_cpu;
    bool updated;   // Written, although the schema does not say so.
    bool lines_up;  // Each element affects only the results' elements at its own position.

    [[nodiscard]] bool holds_tensors() const {
      return kind == Kind::kTensor || kind == Kind::kTensors;
    }
  };

  // The dtypes that a chip refuses for one argument, or for several once they are promoted.
  struct Takes {
    c10::SmallVector<size_t, 3> positions;
    std::string_view shown;
    runtime::DtypeSet refused;
  };

  // What the record says of one family of chips.
  struct OnFamily {
    runtime::DtypeSet refused_values = 0;  // By any of `takes`.
    runtime::DtypeSet refused_selectors = 0;
    std::vector<Takes> takes;
    std::vector<const chip::OpRecord::Entry*> limits;
    std::vector<const chip::OpRecord::Entry*> leaves_card;
  };

  // The name in findings and errors is `shown`, or by default the op's own.
  Spec(c10::OperatorHandle op, Kernel host_kernel, std::string shown = "");

  // Inline, so that a literal name is compared as one word.
  [[nodiscard, gnu::always_inline]] size_t position_of(std::string_view argument) const {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (argument == arguments[i].name) {
        return i;
      }
    }
    fail_to_find(argument);
  }
  [[noreturn]] void fail_to_find(std::string_view argument) const;

  [[nodiscard]] bool writes(size_t position, Values values) const {
    return arguments[position].written ||
           (arguments[position].updated && (!updates_if || values[*updates_if].toBool()));
  }

  c10::OperatorHandle handle;
  const chip::OpRecord& record;
  Kernel kernel;
  std::string name;
  std::vector<Argument> arguments;

  // For each result, the written argument that it is, if it is one.
  std::vector<std::optional<size_t>> returned;

  // The record's facts that every launch asks for.
  bool moves = record.has(Fact::kMoves);
  bool selects = record.has(Fact::kSelects);
  bool no_kernel = record.has(Fact::kNoKernel);
  bool raw = record.has(Fact::kRaw);
  bool any_device = record.has(Fact::kAnyDevice) || record.has(Fact::kWhole);
  bool falls_back = record.has(Fact::kFallsBack);
  bool row_major = has_row_major_results(handle.schema());
  bool pointwise = record.has(Fact::kPointwise) || handle.hasTag(at::Tag::pointwise);
  std::optional<size_t> computes_if;
  std::optional<size_t> skips_if;
  std::optional<size_t> updates_if;
  c10::SmallVector<size_t, 3> cube_operands;
  std::array<OnFamily, chip::kFamilies.size()> on;

  bool read_only = true;
  bool may_allocate_after_writing = false;
  mutable bool has_warned = false;

 private:
  void add_dtype_list(chip::Words words, OnFamily& facts);
};

// Calls visit(tensor) for each defined tensor in a tensor, a list, or a None.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  for (const c10::IValue& item : value.isList() ? value.toListRef() : Values(value)) {
    if (item.isTensor() && item.toTensor().defined()) {
      visit(item.toTensor());
    }
  }
}

bool any_tensor(Values values, c10::function_ref<bool(const at::Tensor&)> test);

// `value`, with each defined tensor in it converted.
c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> convert);

}  // namespace npu_sim::op
