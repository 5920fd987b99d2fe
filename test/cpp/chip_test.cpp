#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "chip/op_records.h"
#include "chip/settings.h"

namespace npu_sim::chip {
namespace {

Environment environment_of(std::map<std::string, std::string> variables) {
  return [variables = std::move(variables)](const char* name) {
    const auto found = variables.find(name);
    return found == variables.end() ? nullptr : found->second.c_str();
  };
}

TEST(ChipNames, AreTakenAsPeopleTypeThem) {
  for (const auto& [typed, name] :
       std::map<std::string, std::string>{{"ascend910a", "Ascend910A"},
                                          {" Ascend 910B3\r", "Ascend910B3"},
                                          {"910b4-1", "Ascend910B4-1"},
                                          {"Ascend910 9382", "Ascend910_9382"},
                                          {"a2", "Ascend910B3"},
                                          {"A3", "Ascend910_9382"},
                                          {"A5", "Ascend950"},
                                          {"104", "Ascend910B"},
                                          {"260", "Ascend950"},
                                          {"950dt_9582", "Ascend950DT_9582"},
                                          {"950pr_957b", "Ascend950PR_957B"}}) {
    EXPECT_EQ(find_chip(typed, "").name, name);
  }
}

TEST(ChipNames, RejectTheUnknownAndTheAmbiguous) {
  for (const char* typed : {"", "Ascend", "910", "910B", "ascend910b", "105", "950;rm", "A4"}) {
    EXPECT_THROW(find_chip(typed, ""), std::invalid_argument) << typed;
  }
}

TEST(ChipTable, EveryRowIsFoundByItsId) {
  for (const Chip& chip : all_chips()) {
    EXPECT_EQ(find_chip(std::to_string(chip.soc_version), "").family, chip.family);
  }
}

TEST(Settings, MemorySizes) {
  for (const char* typed : {"2G", "2 GiB", "2gb", " 2048M\r", "2Gi", "2147483648", "2.0 g"}) {
    EXPECT_EQ(parse_memory(typed, ""), 2 * kGiB) << typed;
  }
  EXPECT_EQ(parse_memory("1.5gb", ""), 1536 * kMiB);
  for (const char* typed : {"2", "-1G", "0G", "G", "1,5G", "2 gigs", "nan", "inf", "1e9", "2P"}) {
    EXPECT_THROW(parse_memory(typed, ""), std::invalid_argument) << typed;
  }
}

TEST(Settings, VisibleCards) {
  for (const auto& [list, count] : std::map<std::string, int>{{"", 0},
                                                              {"2", 1},
                                                              {"0,1,3", 3},
                                                              {"1,0", 0},
                                                              {"1,1", 0},
                                                              {"0,,1", 1},
                                                              {"0,9,1", 1},
                                                              {"0,1x,2", 2},
                                                              {"-1", 0},
                                                              {"0,1\r", 2}}) {
    const auto environment =
        environment_of({{"NPU_SIM_DEVICES", "4"}, {"ASCEND_RT_VISIBLE_DEVICES", list}});
    EXPECT_EQ(read_visible_cards(environment), count) << list;
  }
}

TEST(Settings, RandomTextIsReadOrRefusedByName) {
  constexpr std::string_view kAlphabet = "0123456789AaBbGgiMe.,-_+ \r\xff";
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  for (const char* name : {"NPU_SIM_SOC", "NPU_SIM_DEVICES", "NPU_SIM_MEMORY", "NPU_SIM_STRICT",
                           "ASCEND_RT_VISIBLE_DEVICES"}) {
    for (int attempt = 0; attempt < 2000; ++attempt) {
      std::string text(random() % 4 == 0 ? random() % 40 : random() % 5, ' ');
      std::ranges::generate(text, [&] { return kAlphabet[random() % kAlphabet.size()]; });
      try {
        const Settings settings = read_settings(environment_of({{name, text}}));
        EXPECT_LE(settings.visible_cards, kMaxCards);
        EXPECT_GE(settings.memory.value_or(kGiB), 1024U);
      } catch (const std::invalid_argument& error) {
        EXPECT_NE(std::string(error.what()).find(name), std::string::npos);
      }
    }
  }
}

TEST(OpRecords, ALineHoldsFactsAndTheirWords) {
  const OpRecord record = parse_record("npu::op.out: moves;  selectors index  mask");
  EXPECT_EQ(record.op, "npu::op.out");
  EXPECT_TRUE(record.has(Fact::kMoves));
  EXPECT_FALSE(record.has(Fact::kWhole));
  EXPECT_TRUE(record.names(Fact::kSelectors, "mask"));
  EXPECT_EQ(record.words(Fact::kSelectors).size(), 2U);
}

TEST(OpRecords, AMalformedLineIsAnError) {
  for (const char* line : {"add moves", "add: mooves", "add: moves fast", "add: dtypes A2"}) {
    EXPECT_THROW(parse_record(line), std::logic_error) << line;
  }
}

}  // namespace
}  // namespace npu_sim::chip
