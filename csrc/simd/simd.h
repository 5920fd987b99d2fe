// Loops over raw pointers. Each is written once and compiled per instruction set; callers get one
// set as a table of function pointers. Counts and strides are in elements.
#pragma once

#include <cstdint>
#include <string_view>

namespace npu_sim::simd {

// Bool is kUInt8.
enum class Type : uint8_t {
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

enum class Extreme : uint8_t { kMin, kMax };

// select, classify and reduce_rows also take every other element of wide types where they lie.
// Those are too slow to pack first.
constexpr int64_t longest_step(int64_t element_bytes) { return element_bytes >= 4 ? 2 : 1; }

// ---- Element-wise ----

enum class Selection : uint8_t { kMinimum, kMaximum, kFmin, kFmax, kClamp };
enum class FloatClass : uint8_t { kNan, kInf, kFinite, kPosInf, kNegInf };

struct Operand {
  const void* data;
  int64_t row_stride;
  int64_t step;  // Along a row, up to longest_step. With 0, one value stands for the whole row.
};

struct Block {
  int64_t rows;
  int64_t columns;
  void* out;
  int64_t out_row_stride;
  bool skips_cache;  // The thread must then call publish_stores.
  Operand inputs[3];
};

struct Strides {
  int64_t row;
  int64_t column;
};

// ---- Reductions along one axis ----

enum class Fold : uint8_t {
  kValue,    // outputs: the extreme
  kIndexed,  // outputs: the extreme, and the int64 index of its first occurrence
  kBoth,     // outputs: min, max
};

struct Axis {
  int64_t size;
  int64_t in_stride;
  int64_t out_stride;
};

struct Reduction {
  Type type;
  Fold fold;
  Extreme extreme;
  const void* input;
  void* first_output;
  void* second_output;
  Axis reduced;
  Axis inner;
  Axis outer;
  bool saturates;  // The values, as the loop of that name would.
};

// copy joins rows of up to this size end to end about as fast as it can read them.
inline constexpr int64_t kShortRowBytes = 64;

// reduce_rows packs rows with a longer step into a buffer of this size.
inline constexpr int64_t kMaxPackedRowBytes = 8192;

// reduce_columns counts rows in lanes as wide as the elements.
constexpr int64_t max_indexed_column(int64_t element_bytes) {
  return element_bytes == 1 ? INT8_MAX : INT16_MAX;
}

// ---- Products ----

// out[row][column] is the dot product of a row of activations and a row of weights.
struct DotProducts {
  Type type;  // Of the weights: fp16 or bf16.
  const float* activations;
  const void* weights;
  int64_t weight_stride;
  float* out;
  int64_t out_stride;
  int64_t rows;
  int64_t columns;  // A multiple of kDotColumnUnit.
  int64_t length;   // A multiple of kDotLengthUnit.
};

inline constexpr int64_t kDotColumnUnit = 4;
inline constexpr int64_t kDotLengthUnit = 16;

// For round(): all of fp16's limits, and not just a shorter mantissa.
inline constexpr int kFloat16Range = 0;

struct Kernels {
  // Takes two inputs, or three for kClamp. `saturate` does what the loop of that name would.
  void (*select)(Type, Selection, const Block&, bool saturate);
  void (*classify)(Type, FloatClass, const Block&);
  // Lets other threads see what this one has written past the cache.
  void (*publish_stores)(bool skipped_cache);

  // Vectorised along the reduced axis, and along the inner axis. Any strides are right in both.
  void (*reduce_rows)(const Reduction&);
  void (*reduce_columns)(const Reduction&);
  // For floats. Gives up, and returns false, at the first line with no NaN near its start.
  bool (*reduce_by_early_nans)(const Reduction&);

  // Null in the baseline, where it would be no quicker than PyTorch.
  void (*dot_products)(const DotProducts&);

  void (*copy)(int64_t element_bytes, void* out, Strides out_strides, const void* in,
               Strides in_strides, int64_t rows, int64_t columns);

  // The largest magnitude, or infinity if any element is Inf or NaN.
  double (*peak_magnitude)(Type, const void* data, int64_t count);
  // Inf becomes the largest finite value and NaN becomes 0. Finite blocks are not written.
  void (*saturate)(Type, void* data, int64_t count);
  // Multiplies in place. Returns whether every element was finite before.
  bool (*unscale)(Type, void* data, int64_t count, float factor);
  // Rounds to so many bits of mantissa. Returns whether every result is finite.
  bool (*round)(float* out, const float* in, int64_t count, int bits);

  // Fills `out` with `count` 64-bit words, each a hash of `key` and its position.
  void (*random_words)(uint64_t key, void* out, int64_t count);
};

// `capability` is a name from at::get_cpu_capability(). Others get the baseline.
const Kernels& kernels_for(std::string_view capability);

}  // namespace npu_sim::simd
