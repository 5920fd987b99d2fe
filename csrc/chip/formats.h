// The layouts that a card's storage can have. From FormatHelper.cpp in Ascend/pytorch.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace npu_sim::chip {

// The values are the vendor's ids.
enum class Format : uint8_t {
  kNchw = 0,
  kNhwc = 1,
  kNd = 2,
  kNc1hwc0 = 3,
  kFractalZ = 4,
  kNdhwc = 27,
  kFractalNz = 29,
  kNcdhw = 30,
  kNdc1hwc0 = 32,
  kFractalZ3d = 33,
  kFractalNzC16 = 50,
  kFractalNzC32 = 51,
  kFractalNzC2 = 52,
  kFractalNzC4 = 53,
  kFractalNzC8 = 54,
};

struct FormatInfo {
  Format format;
  std::string_view name;
  Format base;              // The plain format that it rearranges. A plain format is its own base.
  int64_t block_width = 0;  // For the variants of FRACTAL_NZ that fix it.
};

std::span<const FormatInfo> all_formats();
const FormatInfo& info_of(Format format);

inline bool is_internal(Format format) { return info_of(format).base != format; }
inline bool is_nz(Format format) {
  return is_internal(format) && info_of(format).base == Format::kNd;
}

// The format of a storage that nobody has cast.
Format default_format(size_t rank);

// What torch_npu allocates when it is asked for `format` with these sizes.
Format fitted_format(Format format, std::span<const int64_t> sizes);

// Internal formats pad some dimensions to whole blocks. FRACTAL_NZ's blocks are 32 bytes wide,
// counted in elements of `item_bytes`. Throws std::invalid_argument if the rank does not suit.
int64_t stored_elements(Format format, std::span<const int64_t> sizes, int64_t item_bytes);

}  // namespace npu_sim::chip
