#include "chip/formats.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <vector>

namespace npu_sim::chip {
namespace {

using enum Format;

constexpr int64_t kBlock = 16;
constexpr int64_t kBlockBytes = 32;

constexpr auto kFormats = std::to_array<FormatInfo>({
    {kNchw, "NCHW", kNchw},
    {kNhwc, "NHWC", kNhwc},
    {kNd, "ND", kNd},
    {kNc1hwc0, "NC1HWC0", kNchw},
    {kFractalZ, "FRACTAL_Z", kNchw},
    {kNdhwc, "NDHWC", kNcdhw},
    {kFractalNz, "FRACTAL_NZ", kNd},
    {kNcdhw, "NCDHW", kNcdhw},
    {kNdc1hwc0, "NDC1HWC0", kNcdhw},
    {kFractalZ3d, "FRACTAL_Z_3D", kNcdhw},
    {kFractalNzC16, "FRACTAL_NZ_C0_16", kNd, 16},
    {kFractalNzC32, "FRACTAL_NZ_C0_32", kNd, 32},
    {kFractalNzC2, "FRACTAL_NZ_C0_2", kNd, 2},
    {kFractalNzC4, "FRACTAL_NZ_C0_4", kNd, 4},
    {kFractalNzC8, "FRACTAL_NZ_C0_8", kNd, 8},
});

void check_rank(const FormatInfo& info, std::span<const int64_t> sizes) {
  if ((info.base == kNcdhw && sizes.size() < 5) || (info.base == kNhwc && sizes.size() != 4)) {
    std::string listed;
    for (const int64_t size : sizes) {
      listed += (listed.empty() ? "" : ", ") + std::to_string(size);
    }
    throw std::invalid_argument("dim ([" + listed + "]) cannot convert to " +
                                std::string(info.name));
  }
}

}  // namespace

std::span<const FormatInfo> all_formats() { return kFormats; }

const FormatInfo& info_of(Format format) {
  return *std::ranges::find(kFormats, format, &FormatInfo::format);
}

Format default_format(size_t rank) { return rank == 5 ? kNcdhw : (rank == 4 ? kNchw : kNd); }

Format fitted_format(Format format, std::span<const int64_t> sizes) {
  const size_t rank = sizes.size();
  if (format == kNcdhw) {
    return default_format(rank);
  }
  if (format == kNchw || format == kNd) {
    return rank == 4 ? kNchw : kNd;
  }
  const bool too_small = rank == 0 || (format == kFractalNz && rank == 1) ||
                         (is_nz(format) && rank == 1 && sizes[0] == 1);
  return too_small ? kNd : format;
}

int64_t stored_elements(Format format, std::span<const int64_t> sizes, int64_t item_bytes) {
  const FormatInfo& info = info_of(format);
  check_rank(info, sizes);
  std::vector<int64_t> padded(sizes.begin(), sizes.end());
  const auto pad = [&](size_t dim, int64_t block) {
    padded[dim] += (block - padded[dim] % block) % block;
  };
  if (is_nz(format)) {
    padded.resize(std::max<size_t>(padded.size(), 2), 1);
    pad(padded.size() - 2, kBlock);
    pad(padded.size() - 1, info.block_width != 0 ? info.block_width : kBlockBytes / item_bytes);
  } else if (is_internal(format) && format != kNdhwc) {
    // Fewer than four dimensions start at the channels.
    if (padded.size() < 4) {
      padded.insert(padded.begin(), padded.empty() ? 2 : 1, 1);
    }
    pad(0, format == kFractalZ || format == kFractalZ3d ? kBlock : 1);
    pad(1, kBlock);
  }
  int64_t elements = 1;
  for (const int64_t size : padded) {
    if (__builtin_mul_overflow(elements, size, &elements)) {
      throw std::invalid_argument("Storage size calculation overflowed");
    }
  }
  return elements;
}

}  // namespace npu_sim::chip
