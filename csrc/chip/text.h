// String helpers for reading what people type.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace npu_sim::chip {

std::string_view trim(std::string_view text);
std::string lower(std::string_view text);
std::string upper(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);

// Escapes all but printable ASCII, so that any bytes can stand in a Python exception.
std::string printable(std::string_view text);

// SETTING='value', for error messages.
std::string describe(std::string_view setting, std::string_view value);

}  // namespace npu_sim::chip
