#include "npu/quant/codec.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <numeric>

#include "rules/refusal.h"

namespace npu_sim::npu::quant {
namespace {

using Table = std::vector<float>;

constexpr int kHiFloat8Nan = 0x80;

// The top bit of a code is its sign.
Table with_negatives(Table table) {
  for (const float magnitude : Table(table)) {
    table.push_back(-magnitude);
  }
  return table;
}

const Table& e2m1_table() {
  static const Table table = with_negatives({0, 0.5, 1, 1.5, 2, 3, 4, 6});
  return table;
}

const Table& e1m2_table() {
  static const Table table = with_negatives({0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75});
  return table;
}

const Table& e8m0_table() {
  static const Table table = [] {
    Table powers(256, NAN);
    for (int code = 0; code < 255; ++code) {
      powers[code] = std::ldexp(1.0F, code - 127);
    }
    return powers;
  }();
  return table;
}

// A prefix says how many bits the exponent has. Its first is its sign, and stands for a leading 1.
float hifloat8_magnitude(int code) {
  if (code < 8) {
    return code == 0 ? 0 : std::ldexp(1.0F, code - 23);
  }
  const int exponent_bits = code < 16 ? 0 : code < 32 ? 1 : 1 + code / 32;
  const int fraction_bits = std::min(3, 5 - exponent_bits);
  const int field = code >> fraction_bits & ((1 << exponent_bits) - 1);
  const int top = 1 << exponent_bits >> 1;
  const int exponent = (field & top) != 0 ? -field : field + top;
  const int one = 1 << fraction_bits;
  return std::ldexp(static_cast<float>(one + code % one), exponent - fraction_bits);
}

const Table& hifloat8_table() {
  static const Table table = [] {
    Table values;
    for (int code = 0; code < 128; ++code) {
      values.push_back(code == 0x6F ? INFINITY : hifloat8_magnitude(code));
    }
    values = with_negatives(values);
    values[kHiFloat8Nan] = NAN;
    return values;
  }();
  return table;
}

bool rounds_outwards(Rounding rounding, float value, float below, float above, bool below_is_odd) {
  const float magnitude = std::abs(value);
  const float middle = (below + above) / 2;
  switch (rounding) {
    case Rounding::kRint:
      return magnitude > middle || (magnitude == middle && below_is_odd);
    case Rounding::kRound:
      return magnitude >= middle;
    case Rounding::kFloor:
      return value < -below;
    case Rounding::kCeil:
      return value > below;
    default:
      return false;
  }
}

// The code of each of `values`, which are within the table's range.
Tensor looked_up(const Table& table, const Tensor& values, Rounding rounding) {
  const size_t sign = table.size() / 2;
  std::vector<uint8_t> rising(sign);
  std::iota(rising.begin(), rising.end(), 0);
  const auto magnitude = [&](uint8_t code) { return table[code]; };
  std::ranges::sort(rising, {}, magnitude);
  const bool has_negative_zero = table[sign] == 0;

  const Tensor dense = values.to(at::kFloat).contiguous();
  const Tensor codes = dense.new_empty(dense.sizes(), at::kByte);
  const auto* first = dense.const_data_ptr<float>();
  std::transform(first, first + dense.numel(), codes.mutable_data_ptr<uint8_t>(), [&](float value) {
    const auto above = std::ranges::upper_bound(rising.begin() + 1, rising.end() - 1,
                                                std::abs(value), {}, magnitude);
    const uint8_t below = above[-1];
    const bool outwards =
        std::abs(value) >= table[*above] ||
        rounds_outwards(rounding, value, table[below], table[*above], below % 2 != 0);
    const uint8_t code = outwards ? *above : below;
    return std::signbit(value) && (code != 0 || has_negative_zero) ? code + sign : code;
  });
  return codes;
}

Tensor rounded_in_place(const Tensor& values, Rounding rounding) {
  switch (rounding) {
    case Rounding::kRint:
      return values.round_();
    case Rounding::kRound:
      return values.add_(values.frac()).trunc_();
    case Rounding::kFloor:
      return values.floor_();
    case Rounding::kCeil:
      return values.ceil_();
    default:
      return values.trunc_();
  }
}

Tensor bytes_of(const Tensor& stored) {
  return stored.itemsize() == 1 ? stored.view(at::kByte)
                                : stored.contiguous().view(-1).view(at::kByte);
}

const Codec* find_codec(int64_t number) {
  using Type = at::ScalarType;
  constexpr auto kTorchInt4 = static_cast<Type>(40);
  static const std::vector<std::pair<const Codec*, std::vector<Type>>> all{
      {&kInt4, {Type::QUInt4x2, kTorchInt4}},
      {&kInt8, {Type::Char, Type::QInt8}},
      {&kUInt8, {Type::Byte, Type::QUInt8}},
      {&kInt32, {Type::Int, Type::QInt32}},
      {&kE4M3, {Type::Float8_e4m3fn}},
      {&kE5M2, {Type::Float8_e5m2}},
      {&kE8M0, {Type::Float8_e8m0fnu}},
      {&kE2M1, {kFloat4}},
      {&kE1M2, {}},
      {&kHiFloat8, {}}};
  const auto is_it = [&](Type dtype) { return static_cast<int64_t>(dtype) == number; };
  for (const auto& [codec, dtypes] : all) {
    if (codec->number == number || std::ranges::any_of(dtypes, is_it)) {
      return codec;
    }
  }
  return nullptr;
}

}  // namespace

// clang-format off
constexpr Codec kInt4    {"int4",             285, at::kInt,  -8,        7,         true, true};
constexpr Codec kInt8    {"int8",             258, at::kChar, INT8_MIN,  INT8_MAX,  true};
constexpr Codec kUInt8   {"uint8",            260, at::kByte, 0,         UINT8_MAX, true};
constexpr Codec kInt32   {"int32",            259, at::kInt,  INT32_MIN, INT32_MAX, true};
constexpr Codec kE4M3    {"float8_e4m3fn",    292, at::kFloat8_e4m3fn, -448, 448};
constexpr Codec kE5M2    {"float8_e5m2",      291, at::kFloat8_e5m2, -57344, 57344};
constexpr Codec kHiFloat8{"hifloat8",         290, at::kByte, -32768,   32768,   false, false, hifloat8_table};
constexpr Codec kE2M1    {"float4_e2m1fn_x2", 296, at::kByte, -6,       6,       false, true,  e2m1_table};
constexpr Codec kE1M2    {"float4_e1m2fn_x2", 297, at::kByte, -1.75,    1.75,    false, true,  e1m2_table};
constexpr Codec kE8M0    {"float8_e8m0fnu",   293, at::kByte, 0x1p-127, 0x1p127, false, false, e8m0_table};
// clang-format on

Tensor Codec::encode(const Tensor& values, Rounding rounding) const {
  TORCH_INTERNAL_ASSERT(*this != kE8M0, "MX scales are made from exponents");
  Tensor result = empty_like(values);
  // fp32 cannot hold the largest int32.
  Tensor codes =
      values.to(*this == kInt32 ? at::kDouble : at::kFloat).clamp(least, most).nan_to_num_();
  if (is_integer) {
    rounded_in_place(codes, rounding);
  } else if (table != nullptr) {
    codes = looked_up(table(), codes, *this == kHiFloat8 ? Rounding::kRound : rounding);
  }
  if (!is_packed) {
    return result.copy_(codes);
  }
  const Tensor pairs = codes.to(at::kChar).reshape({codes.numel() / 2, 2}).view(at::kByte);
  bytes_of(result).view(-1).copy_(pairs.select(1, 0).bitwise_and(0xF).add_(pairs.select(1, 1), 16));
  return result;
}

Tensor Codec::cast(const Tensor& values) const {
  Tensor codes = encode(values);
  if (*this == kHiFloat8) {
    // The code after the largest is Inf, which stands where 1.5 times the largest would.
    codes.add_(values.to(at::kFloat).abs().ge(1.25 * most))
        .masked_fill_(values.isnan(), kHiFloat8Nan);
  }
  return codes;
}

Tensor Codec::decode(const Tensor& stored) const {
  if (!is_foreign()) {
    return is_integer ? stored.view(storage) : stored.view(storage).to(at::kFloat);
  }
  Tensor codes = bytes_of(stored);
  auto shape = stored.sizes().vec();
  if (is_packed) {
    TORCH_CHECK(!shape.empty(), "A tensor of packed ", name, " must have a dimension");
    shape.back() *= values_per_item(stored.scalar_type());
    codes = at::stack({codes.bitwise_and(0xF), codes.bitwise_right_shift(4)}, -1);
  }
  if (is_integer) {
    return codes.view(at::kChar).bitwise_xor_(8).sub_(8).reshape(shape);
  }
  const Tensor values = at::from_blob(const_cast<float*>(table().data()), std::ssize(table()));
  return values.index_select(0, codes.flatten().to(at::kInt)).view(shape);
}

Tensor Codec::empty(const Tensor& like, Shape shape) const {
  if (is_packed) {
    const int64_t count = values_per_item(storage);
    TORCH_CHECK(!shape.empty() && shape.back() % count == 0, "For ", name,
                ", the last dimension must be a multiple of ", count, ", but the shape is ",
                c10::SymIntArrayRef(shape));
    shape.back() /= count;
  }
  return like.new_empty_symint(shape, storage);
}

std::optional<Codec> named_codec(const op::Args& args, std::string_view name) {
  const Codec* codec = find_codec(option(args, name, -1));
  if (codec == nullptr) {
    return std::nullopt;
  }
  // Shapes are the same on every chip.
  if (!codec->is_integer && !runtime::rules().chip.family->fp8 &&
      !op::any_tensor(args.values, std::mem_fn(&Tensor::is_meta))) {
    rules::refuse(args.op.name, nullptr,
                  c10::str(args.short_name(), ": ", name, "=", codec->name, " is not supported."));
  }
  return *codec;
}

Codec target(const op::Args& args, std::string_view name, std::initializer_list<Codec> allowed) {
  if (args[name].isNone()) {
    return *allowed.begin();
  }
  const std::optional<Codec> named = named_codec(args, name);
  std::vector<std::string_view> names;
  for (const Codec& codec : allowed) {
    if (codec == named || (codec == kInt4 && named == kInt32)) {
      return codec;
    }
    names.push_back(codec.name);
  }
  C10_THROW_ERROR(
      Error, c10::str(args.short_name(), ": ", name, " must be one of ", c10::Join(", ", names),
                      ", but got ", named ? c10::str(named->name) : c10::str(args[name])));
}

Codec codec_of(const op::Args& args, const Tensor& stored, std::string_view dtype_name) {
  const at::ScalarType dtype = stored.scalar_type();
  std::optional<Codec> codec = named_codec(args, dtype_name);
  const Codec* own = dtype == at::kFloat ? &kE2M1 : find_codec(static_cast<int64_t>(dtype));
  if (!codec && own != nullptr) {
    codec = *own;
  }
  codec = codec == kInt32 ? kInt4 : codec;
  args.require(codec && codec != kUInt8 && codec != kE8M0,
               "expected a quantised tensor, but got one of ", dtype, " with no ", dtype_name,
               " that says what it holds");
  args.require(stored.itemsize() == 1 || (codec->is_packed && stored.itemsize() == 4),
               "a tensor of ", dtype, " cannot hold ", codec->name);
  return *codec;
}

Rounding rounding_of(const op::Args& args, const Codec& codec) {
  constexpr std::array<std::string_view, 5> kNames{"rint", "round", "floor", "ceil", "trunc"};
  const c10::IValue& mode = args["round_mode"];
  args.require_simulated(!mode.isString() || mode.toStringRef() != "hybrid", "round_mode=hybrid");
  const int64_t index = mode.isString()
                            ? std::ranges::find(kNames, mode.toStringRef()) - kNames.begin()
                            : option(args, "round_mode", 0);
  args.require(index >= 0 && index < std::ssize(kNames),
               "round_mode must be rint, round, floor, ceil or trunc, but got ", mode);
  args.require(
      index == 0 || codec.is_integer || codec.is_packed || (index == 1 && codec == kHiFloat8),
      codec.name, " cannot have round_mode=", kNames.at(index));
  return static_cast<Rounding>(index);
}

}  // namespace npu_sim::npu::quant
