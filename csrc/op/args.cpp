#include "op/args.h"

#include <atomic>

namespace npu_sim::op {
namespace {

std::atomic<int64_t> cpu_kernel_count = 0;

// torch_npu.float16 and its kin are CANN's ids, after PyTorch's.
constexpr int64_t kFirstAclDtype = 256;
constexpr std::array<std::pair<int, at::ScalarType>, 11> kAclDtypes{{{0, at::kFloat},
                                                                     {1, at::kHalf},
                                                                     {2, at::kChar},
                                                                     {3, at::kInt},
                                                                     {4, at::kByte},
                                                                     {6, at::kShort},
                                                                     {9, at::kLong},
                                                                     {12, at::kBool},
                                                                     {27, at::kBFloat16},
                                                                     {35, at::kFloat8_e5m2},
                                                                     {36, at::kFloat8_e4m3fn}}};

bool is_unset(const c10::IValue& value, const c10::IValue& default_value) {
  if (value.isTensor()) {
    return !value.toTensor().defined();
  }
  return value.isNone() || (value.isList() && value.toListRef().empty()) || value == default_value;
}

}  // namespace

const Tensor& Args::floats(std::string_view name) const {
  const Tensor& found = tensor(name);
  require(found.defined(), name, " must be a tensor, not None");
  const at::ScalarType dtype = found.scalar_type();
  require(dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat, name,
          " must be float16, bfloat16 or float32, but got ", dtype);
  return found;
}

std::optional<at::ScalarType> Args::dtype(std::string_view name) const {
  const auto number = (*this)[name].toOptional<int64_t>();
  for (const auto& [acl_id, dtype] : kAclDtypes) {
    if (number == kFirstAclDtype + acl_id) {
      return dtype;
    }
  }
  require_simulated(
      !number || (*number >= 0 && *number < static_cast<int64_t>(at::ScalarType::Undefined)),
      c10::str(name, "=", number.value_or(0)));
  return number ? std::optional(static_cast<at::ScalarType>(*number)) : std::nullopt;
}

Results Args::run_on_cpu(c10::DispatchKey key) const {
  // Threads may lose a count. A locked add would be felt on a tiny op.
  cpu_kernel_count.store(cpu_kernel_calls() + 1, std::memory_order_relaxed);
  op.handle.redispatchBoxed(c10::DispatchKeySet(key), &values);
  Results results;
  for (c10::IValue& result : values) {
    results.push_back(std::move(result));
  }
  return results;
}

int64_t Args::cpu_kernel_calls() { return cpu_kernel_count.load(std::memory_order_relaxed); }

void Args::require_simulated(bool holds, const std::string& what) const {
  TORCH_CHECK_NOT_IMPLEMENTED(holds, short_name(), ": ", what, " is not simulated.");
}

void Args::require_unseen_unset() const {
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::Argument& option = op.handle.schema().arguments()[i];
    if ((seen_ >> i % 64 & 1) == 0 && option.default_value() &&
        !is_unset(values[i], *option.default_value())) {
      require_simulated(false, "the option " + option.name());
    }
  }
}

void Args::ignore(std::initializer_list<std::string_view> options) const {
  for (size_t i = 0; i < op.arguments.size(); ++i) {
    seen_ |= uint64_t{std::ranges::count(options, op.arguments[i].name) != 0} << i % 64;
  }
}

std::string_view Args::short_name() const {
  const std::string_view name = op.handle.schema().name();
  return name.substr(name.rfind(':') + 1);
}

}  // namespace npu_sim::op
