#include "chip/chip.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>
#include <vector>

#include "chip/text.h"

namespace npu_sim::chip {
namespace {

using enum Modes;
using enum DtypeLists;

// clang-format off
//                          name          modes            fp32   bf16   fp8    lists     pad status jit    rotary
constexpr Family kTraining {"910",        kSaturationOnly, true,  false, false, kUnknown, 32, true,  true,  false};
constexpr Family kInference{"310P",       kSaturationOnly, true,  false, false, kUnknown, 32, true,  true,  false};
constexpr Family kEdge     {"310B",       kSaturationOnly, true,  true,  false, kUnknown, 32, false, false, false};
constexpr Family kA2       {"A2",         kEither,         false, true,  false, kA2A3,    32, false, false, true};
constexpr Family kA3       {"A3",         kEither,         false, true,  false, kA2A3,    32, false, false, true};
constexpr Family kA5       {"A5",         kInfNanOnly,     false, true,  true,  kA950,    0,  false, false, false};
// clang-format on

constexpr std::string_view kPrefix = "Ascend";
constexpr uint64_t k24GB = 24'000'000'000;

constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kFamilyAliases{
    {{"a2", "910b3"}, {"a3", "910_9382"}, {"a5", "950"}}};

// torch_npu takes any name with this start as one kind of chip, listed or not.
constexpr std::string_view kOpenEndedName = "950";

// Formally a first-generation chip, but nearly everyone who types it means A2.
constexpr std::string_view kAmbiguousName = "910b";

// Lower case without "Ascend" or spaces. A space inside a name stands for an underscore.
std::string normalised(std::string_view typed) {
  std::string text = lower(trim(typed));
  if (text.starts_with(lower(kPrefix))) {
    text.erase(0, std::min(text.find_first_not_of(" -_", kPrefix.size()), text.size()));
  }
  return text;
}

std::string without_separators(std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\t' || c == '_' || c == '-'; });
  return text;
}

const Chip* listed_chip(const std::string& name) {
  const std::string wanted = without_separators(name);
  for (const Chip& chip : all_chips()) {
    if (wanted == without_separators(normalised(chip.name)) ||
        wanted == std::to_string(chip.soc_version)) {
      return &chip;
    }
  }
  return nullptr;
}

std::string choices() {
  std::string text;
  for (const Chip& chip : all_chips()) {
    text += chip.name + ", ";
  }
  return text + "the families A2, A3 and A5, or a numeric id from `npu-sim chips`";
}

}  // namespace

std::span<const Chip> all_chips() {
  constexpr auto kNone = std::nullopt;
  // Never destroyed: tensors and threads may outlive static destruction.
  // clang-format off
  static const auto* const chips = new std::vector<Chip>{
      // name               id   family       cube   vector memory      L2
      {"Ascend910PremiumA", 100, &kTraining,  32,    0,     kNone,      32},
      {"Ascend910ProA",     101, &kTraining,  32,    0,     kNone,      32},
      {"Ascend910A",        102, &kTraining,  32,    0,     kNone,      32},
      {"Ascend910ProB",     103, &kTraining,  30,    0,     kNone,      32},
      {"Ascend910B",        104, &kTraining,  30,    0,     kNone,      32},
      {"Ascend310P1",       200, &kInference, 10,    8,     k24GB,      16},
      {"Ascend310P2",       201, &kInference, kNone, kNone, kNone,      kNone},
      {"Ascend310P3",       202, &kInference, 8,     7,     k24GB,      16},
      {"Ascend310P4",       203, &kInference, kNone, kNone, kNone,      kNone},
      {"Ascend310P5",       204, &kInference, 8,     7,     k24GB,      16},
      {"Ascend310P7",       205, &kInference, 8,     7,     k24GB,      16},
      {"Ascend910B1",       220, &kA2,        24,    48,    64 * kGiB,  192},
      {"Ascend910B2",       221, &kA2,        24,    48,    64 * kGiB,  192},
      {"Ascend910B2C",      222, &kA2,        24,    48,    64 * kGiB,  192},
      {"Ascend910B3",       223, &kA2,        20,    40,    64 * kGiB,  192},
      {"Ascend910B4",       224, &kA2,        20,    40,    32 * kGiB,  96},
      {"Ascend910B4-1",     225, &kA2,        20,    40,    32 * kGiB,  168},
      {"Ascend310B1",       240, &kEdge,      1,     1,     32 * kGiB,  4},
      {"Ascend310B2",       241, &kEdge,      1,     1,     kNone,      4},
      {"Ascend310B3",       242, &kEdge,      1,     1,     kNone,      4},
      {"Ascend310B4",       243, &kEdge,      1,     1,     kNone,      4},
      {"Ascend910_9391",    250, &kA3,        24,    48,    64 * kGiB,  192},
      {"Ascend910_9392",    251, &kA3,        24,    48,    64 * kGiB,  192},
      {"Ascend910_9381",    252, &kA3,        24,    48,    64 * kGiB,  192},
      {"Ascend910_9382",    253, &kA3,        24,    48,    64 * kGiB,  192},
      {"Ascend910_9372",    254, &kA3,        20,    40,    64 * kGiB,  192},
      {"Ascend910_9362",    255, &kA3,        20,    40,    64 * kGiB,  168},
      {"Ascend910_9363",    256, &kA3,        20,    40,    32 * kGiB,  168},
      {"Ascend950",         260, &kA5,        32,    64,    128 * kGiB, 128},
      {"Ascend950PR_9579",  260, &kA5,        28,    56,    128 * kGiB, 128},
      {"Ascend950PR_9589",  260, &kA5,        32,    64,    128 * kGiB, 128},
      {"Ascend950PR_9599",  260, &kA5,        36,    72,    128 * kGiB, 128},
      {"Ascend950DT_9582",  260, &kA5,        32,    64,    96 * kGiB,  128},
  };
  // clang-format on
  return *chips;
}

Chip find_chip(std::string_view typed, std::string_view setting) {
  std::string name = normalised(typed);
  if (without_separators(name) == kAmbiguousName) {
    throw std::invalid_argument(
        describe(setting, typed) +
        " is ambiguous. For Atlas A2 (Ascend910B1 to Ascend910B4) use A2 or Ascend910B3; for the "
        "first-generation Ascend910B use its id, 104.");
  }
  for (const auto& [alias, target] : kFamilyAliases) {
    if (name == alias) {
      name = target;
    }
  }
  if (const Chip* chip = listed_chip(name)) {
    return *chip;
  }
  if (name.starts_with(kOpenEndedName) &&
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") == std::string::npos) {
    Chip variant = *listed_chip(std::string(kOpenEndedName));
    variant.name = std::string(kPrefix) + upper(name);
    return variant;
  }
  throw std::invalid_argument("Unsupported soc version: " + printable(trim(typed)) + ". " +
                              describe(setting, typed) + " must be one of " + choices() + ".");
}

}  // namespace npu_sim::chip
