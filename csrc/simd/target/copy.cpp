// Strided copies. The other loops pack strided data with these and then run on contiguous memory.
#include "simd/target/entry_points.h"
#include "simd/target/vector.h"

namespace npu_sim::simd::NPU_SIM_TARGET {
namespace {

// Byte lanes cannot number the picks, and 16-byte vectors have too few lanes to gain.
template <class Lane>
constexpr int64_t kLongestShuffledStride =
    sizeof(Lane) > 1 && kVectorBytes > 16 ? kFullLanes<Lane> * kVectorBytes / 128 : 0;

// Loads whole vectors and picks every stride-th lane. Returns false if the line is too short.
template <class Lane>
NPU_SIM_INLINE bool pack_by_shuffling(Lane* out, const Lane* in, int64_t stride, int64_t count) {
  const int64_t vectors = (stride + 1) / 2 * 2;
  const int64_t readable = (count - 1) * stride + 1;
  const auto pack = [&]<int kLanes>() NPU_SIM_INLINED {
    using V = Vector<Lane, kLanes>;
    const int64_t span = vectors * kLanes;
    if (span > readable) {
      return false;
    }
    const auto gather = [&](const Lane* from, V picks) NPU_SIM_INLINED {
      V packed = pick_lanes(load<V>(from), load<V>(from + kLanes), picks);
      for (int64_t at = 2 * kLanes; at < span; at += 2 * kLanes) {
        const V more = pick_lanes(load<V>(from + at), load<V>(from + at + kLanes), picks);
        packed = picks >= static_cast<Lane>(at) ? more : packed;
      }
      return packed;
    };
    const V picks = lane_numbers<V>() * static_cast<Lane>(stride);
    int64_t done = 0;
    for (; done * stride + span <= readable; done += kLanes) {
      store(out + done, gather(in + done * stride, picks));
    }
    // The last loads end where the line does.
    for (; done < count; done += kLanes) {
      const int64_t at = smaller(done, count - kLanes);
      const int64_t from = smaller(at * stride, readable - span);
      store(out + at, gather(in + from, picks + static_cast<Lane>(at * stride - from)));
    }
    return true;
  };
  return pack.template operator()<kFullLanes<Lane>>() ||
         pack.template operator()<kFullLanes<Lane> / 2>();
}

template <class Lane>
NPU_SIM_INLINE void copy_line(Lane* out, int64_t out_stride, const Lane* in, int64_t in_stride,
                              int64_t count) {
  if (out_stride == 1 && in_stride == 1) {
    std::memcpy(out, in, count * sizeof(Lane));
    return;
  }
  if constexpr (kLongestShuffledStride<Lane> > 1) {
    if (out_stride == 1 && in_stride > 1 && in_stride <= kLongestShuffledStride<Lane> &&
        pack_by_shuffling(out, in, in_stride, count)) {
      return;
    }
  } else if (out_stride == 1 && in_stride == 2) {
    for (int64_t i = 0; i < count; ++i) {
      out[i] = in[2 * i];  // With a constant stride, the compiler finds the shuffles.
    }
    return;
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    out[i * out_stride] = in[i * in_stride];
  }
}

// Square blocks of short vectors, by rounds of interleaving. The last blocks overlap.
template <int kSide, class Lane>
void transpose(Lane* out, int64_t out_row_stride, const Lane* in, int64_t in_column_stride,
               int64_t rows, int64_t columns) {
  using V = Vector<Lane, kSide>;
  const V low_picks = (lane_numbers<V>() >> 1) + (lane_numbers<V>() & 1) * kSide;
  // Wide lanes wait for memory, and not for shuffles. What comes next is the rest of each line or,
  // if those are short, later lines.
  const int64_t line_bytes = in_column_stride * sizeof(Lane);
  const bool prefetches = sizeof(Lane) >= 4 && line_bytes >= 64;
  const int64_t ahead = line_bytes > 512 ? rows : kPrefetchBytes / sizeof(Lane);
  for (int64_t next_column = 0; next_column < columns; next_column += kSide) {
    for (int i = 0; prefetches && i < kSide; ++i) {
      const Lane* line = in + (next_column + i) * in_column_stride + ahead;
      __builtin_prefetch(line);
      __builtin_prefetch(line + rows - 1);
    }
    for (int64_t next_row = 0; next_row < rows; next_row += kSide) {
      const int64_t row = smaller(next_row, rows - kSide);
      const int64_t column = smaller(next_column, columns - kSide);
      V block[2][kSide];
      for (int i = 0; i < kSide; ++i) {
        block[0][i] = load<V>(in + (column + i) * in_column_stride + row);
      }
      int side = 0;
#pragma GCC unroll 4
      for (int round = 1; round < kSide; round *= 2, side ^= 1) {
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) {
          block[side ^ 1][i] = pick_lanes(block[side][i / 2], block[side][i / 2 + kSide / 2],
                                          low_picks + splat<V>(i % 2 * kSide / 2));
        }
      }
      for (int i = 0; i < kSide; ++i) {
        store(out + (row + i) * out_row_stride + column, block[side][i]);
      }
    }
  }
}

// Packs short rows end to end with whole vectors: the next row overwrites the excess. Returns how
// many rows it could do without straying outside either matrix.
template <class Lane>
int64_t join_short_rows(Lane* out, const Lane* in, Strides from, int64_t rows, int64_t columns) {
  const auto covering = larger<int64_t>(2 * columns - 1, 16 / sizeof(Lane));
  return with_fitting_vector<Lane>(covering, [&]<class V>() {
    constexpr int64_t kLanes = kLanesOf<V>;
    const int64_t closest = from.column == 0 ? columns : smaller(columns, from.row);
    const auto safe_rows = larger<int64_t>(rows - 1 - kLanes / closest, 0);
    for (int64_t row = 0; row < safe_rows; ++row, in += from.row, out += columns) {
#pragma GCC unroll 1
      for (int64_t at = 0; at < columns; at += kLanes) {
        store(out + at, from.column == 0 ? splat<V>(*in) : load<V>(in + at));
      }
    }
    return safe_rows;
  });
}

template <class Lane>
void copy_matrix(void* to, Strides out, const void* from, Strides in, int64_t rows,
                 int64_t columns) {
  auto* target = static_cast<Lane*>(to);
  const auto* source = static_cast<const Lane*>(from);
  // Wide lanes need AVX-512's shuffles to gain from a block of more than 16 bytes.
  constexpr int kSmallSide = (sizeof(Lane) <= 2 ? 8 : 16) / sizeof(Lane);
  constexpr int kSide = sizeof(Lane) <= 2 || kVectorBytes == 64 ? 2 * kSmallSide : kSmallSide;
  const bool joins = out.column == 1 && out.row == columns;
  if (joins && in.row == 0 && rows > 1) {
    copy_line(target, 1, source, in.column, columns);
    for (int64_t done = 1; done < rows; done *= 2) {
      copy_line(target + done * columns, 1, target, 1, smaller(done, rows - done) * columns);
    }
    return;
  }
  if (joins && columns * sizeof(Lane) <= kShortRowBytes && in.column <= 1 && in.row > 0) {
    const int64_t joined = join_short_rows(target, source, in, rows, columns);
    target += joined * out.row;
    source += joined * in.row;
    rows -= joined;
  }
  const bool transposes =
      in.row == 1 && in.column > kLongestShuffledStride<Lane> / 2 + 1 && out.column == 1;
  if (transposes && smaller(rows, columns) >= kSide) {
    transpose<kSide>(target, out.row, source, in.column, rows, columns);
  } else if (transposes && smaller(rows, columns) >= kSmallSide) {
    transpose<kSmallSide>(target, out.row, source, in.column, rows, columns);
  } else if (columns < 8 && rows > columns) {
    for (int64_t column = 0; column < columns; ++column) {
      copy_line(target + column * out.column, out.row, source + column * in.column, in.row, rows);
    }
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      copy_line(target + row * out.row, out.column, source + row * in.row, in.column, columns);
    }
  }
}

}  // namespace

void copy(int64_t element_bytes, void* out, Strides out_strides, const void* in, Strides in_strides,
          int64_t rows, int64_t columns) {
  const auto copy_of_width = element_bytes == 1   ? copy_matrix<int8_t>
                             : element_bytes == 2 ? copy_matrix<int16_t>
                             : element_bytes == 4 ? copy_matrix<int32_t>
                                                  : copy_matrix<int64_t>;
  copy_of_width(out, out_strides, in, in_strides, rows, columns);
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
