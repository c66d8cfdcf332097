// Transposition of square blocks in registers. Compiled once for each instruction set.
#pragma once

#include "lanes.h"

namespace tw::kernel {
namespace {

// Interleaves runs of kRun elements from one half of each segment of a and b.
template <typename T, int kRun, int kSegment, bool kHigh, typename Vector, size_t... kAt>
TW_INLINE Vector zip(Vector a, Vector b, std::index_sequence<kAt...>) {
#define TW_PICK                                                                                    \
  kAt / kSegment* kSegment + kHigh* kSegment / 2 + kAt % kSegment / kRun / 2 * kRun + kAt % kRun + \
      kAt / kRun % 2 * sizeof...(kAt)
#ifdef __clang__
  return __builtin_shufflevector(a, b, (TW_PICK)...);
#else
  return __builtin_shuffle(a, b, Vector{static_cast<T>(TW_PICK)...});
#endif
#undef TW_PICK
}

// Transposes the runs within each segment of vectors that lie kApart from each other.
template <typename T, int kSide, int kRun, int kSegment, int kApart, typename Vector>
TW_INLINE void transpose_runs(Vector* vectors) {
  constexpr int kCount = kSegment / kRun, kRounds = __builtin_ctz(kCount);
  if constexpr (kCount > 1) {
#pragma GCC unroll 4
    for (int round = 0; round < kRounds; ++round) {
      Vector next[kCount];
#pragma GCC unroll 8
      for (int i = 0; i < kCount / 2; ++i) {
        const Vector a = vectors[i * kApart], b = vectors[(i + kCount / 2) * kApart];
        next[2 * i] = zip<T, kRun, kSegment, false>(a, b, std::make_index_sequence<kSide>());
        next[2 * i + 1] = zip<T, kRun, kSegment, true>(a, b, std::make_index_sequence<kSide>());
      }
#pragma GCC unroll 16
      for (int i = 0; i < kCount; ++i) vectors[i * kApart] = next[i];
    }
  }
}

// Transposes within 16-byte lanes and then across them: x86 has single instructions for only those two.
// `columns` is the step between the source's columns, or a list of their offsets.
template <typename T, int kSide, typename Columns>
TW_INLINE void transpose_block(const uint8_t* from, Columns columns, uint8_t* to, int64_t to_step,
                               int64_t rows = kSide) {
  using Vector = typename VectorOf<T, kSide>::type;
  constexpr int kLane = std::min<int>(16 / sizeof(T), kSide);
  Vector vectors[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    if constexpr (std::is_pointer_v<Columns>)
      vectors[i] = load<Vector>(from + columns[i]);
    else
      vectors[i] = load<Vector>(from + i * columns);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kSide; i += kLane) transpose_runs<T, kSide, 1, kLane, 1>(vectors + i);
#pragma GCC unroll 16
  for (int i = 0; i < kLane; ++i) transpose_runs<T, kSide, kLane, kSide, kLane>(vectors + i);
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i)
    if (i < rows) store(to + i * to_step, 0, vectors[i]);
}

}  // namespace
}  // namespace tw::kernel
