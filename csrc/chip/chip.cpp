#include "chip/chip.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>
#include <vector>

#include "chip/text.h"

namespace npu_sim::chip {
namespace {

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

const Family* find_family(std::string_view name) {
  const auto* family = std::ranges::find(kFamilies, name, &Family::name);
  if (family == kFamilies.end()) {
    throw std::logic_error("There is no chip family " + std::string(name));
  }
  return family;
}

std::span<const Chip> all_chips() {
  constexpr auto kNone = std::nullopt;
  const auto in = find_family;
  // Never destroyed: tensors and threads may outlive static destruction.
  // clang-format off
  static const auto* const chips = new std::vector<Chip>{
      // name               id   family      cube   vector memory      L2   usable
      {"Ascend910PremiumA", 100, in("910"),  32,    0,     kNone,      32},
      {"Ascend910ProA",     101, in("910"),  32,    0,     kNone,      32},
      {"Ascend910A",        102, in("910"),  32,    0,     kNone,      32},
      {"Ascend910ProB",     103, in("910"),  30,    0,     kNone,      32},
      {"Ascend910B",        104, in("910"),  30,    0,     kNone,      32},
      {"Ascend310P1",       200, in("310P"), 10,    8,     k24GB,      16},
      {"Ascend310P2",       201, in("310P"), kNone, kNone, kNone,      kNone},
      {"Ascend310P3",       202, in("310P"), 8,     7,     k24GB,      16},
      {"Ascend310P4",       203, in("310P"), kNone, kNone, kNone,      kNone},
      {"Ascend310P5",       204, in("310P"), 8,     7,     k24GB,      16},
      {"Ascend310P7",       205, in("310P"), 8,     7,     k24GB,      16},
      {"Ascend910B1",       220, in("A2"),   24,    48,    64 * kGiB,  192, 62432},
      {"Ascend910B2",       221, in("A2"),   24,    48,    64 * kGiB,  192, 62432},
      {"Ascend910B2C",      222, in("A2"),   24,    48,    64 * kGiB,  192, 62432},
      {"Ascend910B3",       223, in("A2"),   20,    40,    64 * kGiB,  192, 62432},
      {"Ascend910B4",       224, in("A2"),   20,    40,    32 * kGiB,  96,  30208},
      {"Ascend910B4-1",     225, in("A2"),   20,    40,    64 * kGiB,  168, 62432},
      {"Ascend310B1",       240, in("310B"), 1,     1,     32 * kGiB,  4},
      {"Ascend310B2",       241, in("310B"), 1,     1,     kNone,      4},
      {"Ascend310B3",       242, in("310B"), 1,     1,     kNone,      4},
      {"Ascend310B4",       243, in("310B"), 1,     1,     kNone,      4},
      {"Ascend910_9391",    250, in("A3"),   24,    48,    64 * kGiB,  192, 62740},
      {"Ascend910_9392",    251, in("A3"),   24,    48,    64 * kGiB,  192, 62740},
      {"Ascend910_9381",    252, in("A3"),   24,    48,    64 * kGiB,  192, 62740},
      {"Ascend910_9382",    253, in("A3"),   24,    48,    64 * kGiB,  192, 62740},
      {"Ascend910_9372",    254, in("A3"),   20,    40,    64 * kGiB,  192, 62740},
      {"Ascend910_9362",    255, in("A3"),   20,    40,    64 * kGiB,  168, 62740},
      {"Ascend910_9363",    256, in("A3"),   20,    40,    32 * kGiB,  168},
      {"Ascend950",         260, in("A5"),   32,    64,    128 * kGiB, 128, 125972},
      {"Ascend950PR_9579",  260, in("A5"),   28,    56,    128 * kGiB, 128, 125972},
      {"Ascend950PR_9589",  260, in("A5"),   32,    64,    128 * kGiB, 128, 125972},
      {"Ascend950PR_9599",  260, in("A5"),   36,    72,    128 * kGiB, 128, 125972},
      {"Ascend950DT_9582",  260, in("A5"),   32,    64,    96 * kGiB,  128},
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
