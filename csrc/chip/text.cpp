#include "chip/text.h"

#include <algorithm>
#include <cctype>

namespace npu_sim::chip {
namespace {

std::string mapped(std::string_view text, int (*convert)(int)) {
  std::string result(text);
  std::ranges::transform(result, result.begin(),
                         [&](unsigned char c) { return static_cast<char>(convert(c)); });
  return result;
}

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) {
    return {};
  }
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string lower(std::string_view text) { return mapped(text, ::tolower); }

std::string upper(std::string_view text) { return mapped(text, ::toupper); }

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    parts.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

std::string printable(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result;
  for (const unsigned char c : text) {
    if (c >= ' ' && c <= '~') {
      result += static_cast<char>(c);
    } else {
      result += {'\\', 'x', kHex[c / 16], kHex[c % 16]};
    }
  }
  return result;
}

std::string describe(std::string_view setting, std::string_view value) {
  return std::string(setting) + "='" + printable(value) + "'";
}

}  // namespace npu_sim::chip
