#include "chip/op_dtypes.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "chip/text.h"

namespace npu_sim::chip {
namespace {

constexpr std::string_view kTable =
#include "op_dtypes.tsv.inc"
    ;

std::vector<OpDtypes> parse_table() {
  constexpr std::string_view kDefault = ".default";
  std::vector<OpDtypes> rows;
  for (const std::string_view line : split(kTable, '\n')) {
    if (trim(line).empty() || line.starts_with('#') || line.starts_with("aten_op")) {
      continue;
    }
    auto cells = split(trim(line), '\t');
    if (cells.size() != 6) {
      throw std::logic_error("op_dtypes.tsv needs six tab-separated cells in: " +
                             std::string(line));
    }
    if (cells[0].ends_with(kDefault)) {
      cells[0].remove_suffix(kDefault.size());
    }
    rows.push_back({.aten_op = cells[0],
                    .aclnn_op = cells[1],
                    .argument = cells[2],
                    .a2_a3 = split(cells[3], ','),
                    .a950 = split(cells[4], ',')});
  }
  return rows;
}

}  // namespace

std::span<const std::string_view> OpDtypes::accepted(DtypeLists lists) const {
  if (lists == DtypeLists::kUnknown) {
    return {};
  }
  return lists == DtypeLists::kA2A3 ? a2_a3 : a950;
}

std::span<const OpDtypes> all_op_dtypes() {
  static const auto* const rows = new std::vector(parse_table());
  return *rows;
}

const OpDtypes* find_op_dtypes(std::string_view aten_op) {
  const auto rows = all_op_dtypes();
  const auto row = std::ranges::find(rows, aten_op, &OpDtypes::aten_op);
  return row == rows.end() ? nullptr : &*row;
}

}  // namespace npu_sim::chip
