// The capability table: what each Ascend chip is and can do. docs/chips.md gives the sources.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace npu_sim::chip {

inline constexpr uint64_t kMiB = uint64_t{1} << 20;
inline constexpr uint64_t kGiB = uint64_t{1} << 30;

enum class Modes : uint8_t { kSaturationOnly, kEither, kInfNanOnly };

// Whether internal formats are on or off until a program says, or are only for a matmul's weights.
enum class Formats : uint8_t { kOn, kOff, kWeightsOnly };

struct Family {
  std::string_view name;
  Modes modes;
  bool saturates_fp32;
  bool bf16;
  bool fp8;
  uint32_t allocation_padding;  // Bytes that torch_npu adds to a request before rounding it.
  bool float_status_in_place;   // npu_get_float_status fills its argument.
  bool jit_compile_default;
  Formats formats;
  bool foreach_default;  // Optimizers use the foreach ops unless told otherwise.
  bool aclnn_only;       // It has no JIT kernels, and its own versions of a few ops.
  bool fused_attention;
  uint8_t hf32_bits;  // Of the mantissa. With 0, the matrix unit has no fp32 at all.
  bool unique_has_two_zeros;
};

// clang-format off
inline constexpr std::array kFamilies{
    //     name    modes                   fp32   bf16   fp8    pad status jit    formats                foreach aclnn fused  hf32 zeros
    Family{"910",  Modes::kSaturationOnly, true,  false, false, 32, true,  true,  Formats::kOn,          false, false, false, 0,   false},
    Family{"310P", Modes::kSaturationOnly, true,  false, false, 32, true,  true,  Formats::kOn,          false, false, false, 0,   false},
    Family{"310B", Modes::kSaturationOnly, true,  true,  false, 32, false, false, Formats::kOn,          false, false, true,  11,  false},
    Family{"A2",   Modes::kEither,         false, true,  false, 32, false, false, Formats::kOff,         true,  false, true,  11,  true},
    Family{"A3",   Modes::kEither,         false, true,  false, 32, false, false, Formats::kOff,         true,  false, true,  11,  true},
    Family{"A5",   Modes::kInfNanOnly,     false, true,  true,  0,  false, false, Formats::kWeightsOnly, true,  true,  true,  10,  false},
};
// clang-format on

inline size_t index_of(const Family& family) { return &family - kFamilies.data(); }

// Throws std::logic_error for an unknown name.
const Family* find_family(std::string_view name);

// An empty optional is a figure that no source gives.
struct Chip {
  std::string name;
  int soc_version;
  const Family* family;
  std::optional<int> cube_cores;
  std::optional<int> vector_cores;
  std::optional<uint64_t> memory;
  std::optional<int> l2_mib;
  std::optional<uint64_t> usable_mib;  // What the driver leaves of `memory`.

  [[nodiscard]] uint64_t memory_or_assumed() const { return memory.value_or(32 * kGiB); }
  [[nodiscard]] uint64_t capacity() const {
    return usable_mib ? *usable_mib * kMiB : memory_or_assumed();
  }
};

std::span<const Chip> all_chips();

// Takes a name as people type it. Throws std::invalid_argument, naming `setting` and the choices.
Chip find_chip(std::string_view typed, std::string_view setting);

}  // namespace npu_sim::chip
