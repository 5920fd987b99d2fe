// The records of op_records.txt and the schemas of npu_schemas.txt, which the build embeds.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "chip/chip.h"

namespace npu_sim::chip {

// In the order of the vocabulary in op_records.cpp. docs/development.md explains each.
// clang-format off
enum class Fact : uint8_t {
  kKernel, kFallsBack, kComputesOnCpu, kWhole, kSteps, kNested, kNoKernel, kRaw, kAnyDevice,
  kAnyFormat,
  kAutocast, kCube, kWidens, kPromotes, kCasts, kKeepsWide, kKeepsStrides,
  kMoves, kSelects, kPointwise, kSavesState, kComputesIf, kSkipsIf, kNoDropout,
  kSelectors, kOnHost, kReads, kOverwrites, kUpdates, kUpdatesIf, kWritesOnly, kAddend,
  kTakes, kTakesInPlace, kAbsent, kLimit, kRefuses, kCheck, kNoJit, kSays,
  kBackward, kNoGradient, kOwnGradient, kNotSimulated, kSource,
};
// clang-format on

using Words = std::span<const std::string_view>;

struct OpRecord {
  struct Entry {
    Fact fact;
    std::vector<std::string_view> words;
  };

  [[nodiscard]] bool has(Fact fact) const;

  // Those after the fact's name. Empty if the record lacks it.
  [[nodiscard]] Words words(Fact fact) const;
  [[nodiscard]] bool names(Fact fact, std::string_view word) const;

  std::string_view op;
  std::vector<Entry> entries;
};

std::string_view name_of(Fact fact);

// `families` is "all", or a list such as "A2,A3".
bool includes(std::string_view families, const Family& family);

// `list` is like "bool,ints,f16". Groups such as `ints` are replaced by their members.
std::vector<std::string_view> dtypes_in(std::string_view list);

// Throws std::logic_error, quoting the line, if it is malformed.
OpRecord parse_record(std::string_view line);

std::span<const OpRecord> all_op_records();
std::vector<std::string_view> all_npu_schemas();

}  // namespace npu_sim::chip
