// Strided copies. The other loops pack strided data with these and then run on contiguous memory.
#include "simd/target/entry_points.h"
#include "simd/target/vector.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

// Loads whole vectors and picks every stride-th lane. Returns how many elements it packed.
template <class Lane>
int64_t pack_by_shuffling(Lane* out, const Lane* in, int64_t stride, int64_t count) {
  constexpr int64_t kLanes = kFullLanes<Lane>;
  using V = Vector<Lane, kLanes>;
  const V picks = lane_numbers<V>() * static_cast<Lane>(stride);
  const int64_t span = (stride + 1) / 2 * 2 * kLanes;
  const int64_t readable = (count - 1) * stride + 1;
  int64_t done = 0;
  for (; done * stride + span <= readable; done += kLanes) {
    const Lane* from = in + done * stride;
    V packed = pick_lanes(load<V>(from), load<V>(from + kLanes), picks);
    for (int64_t at = 2 * kLanes; at < span; at += 2 * kLanes) {
      const V more = pick_lanes(load<V>(from + at), load<V>(from + at + kLanes), picks);
      packed = picks >= static_cast<Lane>(at) ? more : packed;
    }
    store(out + done, packed);
  }
  return done;
}

template <class Lane>
void copy_lanes(void* to, int64_t out_stride, const void* from, int64_t in_stride, int64_t count) {
  auto* out = static_cast<Lane*>(to);
  const auto* in = static_cast<const Lane*>(from);
  int64_t done = 0;
  if (out_stride == 1 && in_stride == 1) {
    std::memmove(out, in, count * sizeof(Lane));
    return;
  }
  if (out_stride == 1 && in_stride == 0) {
    const Lane value = *in;
    for (; done < count; ++done) {
      out[done] = value;
    }
  }
  // Byte lanes cannot number the picks, and 16-byte vectors have too few lanes to gain.
  if constexpr (sizeof(Lane) > 1 && kVectorBytes > 16) {
    if (out_stride == 1 && in_stride > 1 && in_stride <= kFullLanes<Lane> * kVectorBytes / 128) {
      done = pack_by_shuffling(out, in, in_stride, count);
    }
  }
#pragma GCC unroll 4
  for (; done < count; ++done) {
    out[done * out_stride] = in[done * in_stride];
  }
}

}  // namespace

void copy(int64_t element_bytes, void* out, int64_t out_stride, const void* in, int64_t in_stride,
          int64_t count) {
  switch (element_bytes) {
    case 1:
      return copy_lanes<int8_t>(out, out_stride, in, in_stride, count);
    case 2:
      return copy_lanes<int16_t>(out, out_stride, in, in_stride, count);
    case 4:
      return copy_lanes<int32_t>(out, out_stride, in, in_stride, count);
    default:
      return copy_lanes<int64_t>(out, out_stride, in, in_stride, count);
  }
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
