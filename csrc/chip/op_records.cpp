#include "chip/op_records.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

#include "chip/text.h"

namespace npu_sim::chip {
namespace {

constexpr std::string_view kRecords =
#include "records.inc"
    ;
constexpr std::string_view kSchemas =
#include "schemas.inc"
    ;

struct Word {
  std::string_view name;
  size_t least;
  size_t most = least;
};

constexpr size_t kAny = SIZE_MAX;

// Each fact's name, and how many words follow it.
// clang-format off
constexpr auto kVocabulary = std::to_array<Word>({
    {"kernel", 0, kAny}, {"falls_back", 0, 1}, {"computes_on_cpu", 1, kAny},
    {"whole", 0}, {"steps", 0}, {"nested", 0}, {"no_kernel", 0}, {"raw", 0}, {"any_device", 0},
    {"any_format", 0},
    {"autocast", 1}, {"cube", 3, kAny}, {"widens", 1}, {"promotes", 0}, {"casts", 3, kAny},
    {"keeps_wide", 1, kAny}, {"keeps_strides", 0},
    {"moves", 0}, {"selects", 0}, {"pointwise", 0}, {"saves_state", 0}, {"computes_if", 1},
    {"skips_if", 1}, {"no_dropout", 2},
    {"selectors", 1, kAny}, {"on_host", 1, kAny}, {"reads", 1}, {"overwrites", 1},
    {"updates", 1, kAny}, {"updates_if", 1}, {"writes_only", 1}, {"addend", 2},
    {"takes", 3}, {"takes_in_place", 3}, {"absent", 1}, {"limit", 5}, {"refuses", 2, kAny},
    {"check", 2}, {"no_jit", 0}, {"says", 1, kAny},
    {"backward", 2, kAny}, {"no_gradient", 0}, {"own_gradient", 1},
    {"not_simulated", 1, kAny}, {"source", 1},
});
// clang-format on
static_assert(kVocabulary.size() == static_cast<size_t>(Fact::kSource) + 1);

constexpr auto kDtypeGroups = std::to_array<std::array<std::string_view, 2>>({
    {"ints", "u8,i8,i16,i32,i64"},
    {"uints", "u16,u32,u64"},
    {"floats", "f16,bf16,f32"},
    {"complex", "c64,c128"},
    {"fp8", "f8e4m3fn,f8e5m2"},
});

std::vector<std::string_view> lines_of(std::string_view text) {
  auto lines = split(text, '\n');
  std::erase_if(lines, [](auto line) { return trim(line).empty() || line.starts_with('#'); });
  return lines;
}

}  // namespace

bool OpRecord::has(Fact fact) const { return std::ranges::count(entries, fact, &Entry::fact) != 0; }

Words OpRecord::words(Fact fact) const {
  const auto entry = std::ranges::find(entries, fact, &Entry::fact);
  return entry == entries.end() ? Words() : entry->words;
}

bool OpRecord::names(Fact fact, std::string_view word) const {
  return std::ranges::count(words(fact), word) != 0;
}

std::string_view name_of(Fact fact) { return kVocabulary[static_cast<size_t>(fact)].name; }

bool includes(std::string_view families, const Family& family) {
  return families == "all" || std::ranges::count(split(families, ','), &family, find_family) != 0;
}

std::vector<std::string_view> dtypes_in(std::string_view list) {
  std::vector<std::string_view> dtypes;
  for (const std::string_view word : split(list, ',')) {
    const auto* group = std::ranges::find(kDtypeGroups, word, [](auto& each) { return each[0]; });
    std::ranges::copy(split(group == kDtypeGroups.end() ? word : (*group)[1], ','),
                      std::back_inserter(dtypes));
  }
  return dtypes;
}

OpRecord parse_record(std::string_view line) {
  const auto require = [&](bool holds, const char* problem) {
    if (!holds) {
      throw std::logic_error(std::string("op_records.txt has ") + problem + ": " + printable(line));
    }
  };
  const size_t colon = line.find(": ");
  require(colon != std::string_view::npos, "a line that is not `op: facts`");
  OpRecord record{.op = trim(line.substr(0, colon))};
  for (const std::string_view cell : split(line.substr(colon + 2), ';')) {
    auto words = split(trim(cell), ' ');
    const auto* known = std::ranges::find(kVocabulary, words[0], &Word::name);
    require(known != kVocabulary.end(), "an unknown fact");
    words.erase(words.begin());
    std::erase(words, "");
    require(words.size() >= known->least && words.size() <= known->most,
            "a fact with the wrong number of words");
    record.entries.push_back({static_cast<Fact>(known - kVocabulary.begin()), std::move(words)});
  }
  return record;
}

std::span<const OpRecord> all_op_records() {
  static const auto* const records = [] {
    auto* all = new std::vector<OpRecord>;
    std::ranges::transform(lines_of(kRecords), std::back_inserter(*all), parse_record);
    return all;
  }();
  return *records;
}

std::vector<std::string_view> all_npu_schemas() { return lines_of(kSchemas); }

}  // namespace npu_sim::chip
