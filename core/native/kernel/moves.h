// The loops that copy a box of elements, and the choice among them. Compiled once for each instruction set.
#pragma once

#include "transpose.h"

namespace tw::kernel {
namespace {

struct Wide {
  uint64_t halves[2];
};

using Plane = void (*)(const uint8_t* from, uint8_t* to, Box box);

template <Plane kPlane>
void planes(const uint8_t* from, uint8_t* to, const Box& given) {
  const Box box = given;  // a copy, which the stores below cannot alias
  for (int64_t p = 0; p < box.length[kPlanes]; ++p)
    kPlane(from + p * box.from[kPlanes], to + p * box.to[kPlanes], box);
}

// Any steps, an element at a time. A short innermost loop would be all overhead, so the longest goes there.
template <typename T>
void each(const uint8_t* from, uint8_t* to, const Box& box) {
  int outer = kPlanes, middle = kRows, inner = kColumns;
  if (box.length[inner] < 8 && box.length[middle] > box.length[inner]) std::swap(middle, inner);
  if (box.length[inner] < 8 && box.length[outer] > box.length[inner]) std::swap(outer, inner);
  const int64_t count = box.length[inner], from_step = box.from[inner], to_step = box.to[inner];
  for (int64_t a = 0; a < box.length[outer]; ++a)
    for (int64_t b = 0; b < box.length[middle]; ++b) {
      const uint8_t* in = from + a * box.from[outer] + b * box.from[middle];
      uint8_t* out = to + a * box.to[outer] + b * box.to[middle];
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) store(out + i * to_step, 0, load<T>(in + i * from_step));
    }
}

// Rows that are adjacent elements on both sides, and at least kChunk bytes. 0 leaves them to memcpy.
template <int kChunk>
TW_INLINE void whole_rows(const uint8_t* from, uint8_t* to, Box box) {
  const int64_t bytes = box.length[kColumns] * box.to[kColumns], last = bytes - kChunk;
  for (int64_t r = 0; r < box.length[kRows]; ++r) {
    const uint8_t* in = from + r * box.from[kRows];
    uint8_t* out = to + r * box.to[kRows];
    if constexpr (kChunk == 0) {
      __builtin_memcpy(out, in, bytes);
    } else {
      using Chunk = typename VectorOf<uint8_t, kChunk>::type;
      for (int64_t at = 0; at < last; at += kChunk) store(out + at, 0, load<Chunk>(in + at));
      store(out + last, 0, load<Chunk>(in + last));
    }
  }
}

// Rows whose elements lie kApart elements from each other in the source.
template <typename T, int kApart>
TW_INLINE void spaced(const uint8_t* from, uint8_t* to, Box box) {
  for (int64_t r = 0; r < box.length[kRows]; ++r) {
    const uint8_t* __restrict in = from + r * box.from[kRows];
    uint8_t* __restrict out = to + r * box.to[kRows];
    for (int64_t i = 0; i < box.length[kColumns]; ++i) store(out, i, load<T>(in, i * kApart));
  }
}

// Pixels of kPixel elements into kChannels rows.
template <typename T, int kChannels, int kPixel>
TW_INLINE void split(const uint8_t* from, uint8_t* to, Box box) {
#pragma GCC ivdep
  for (int64_t i = 0; i < box.length[kColumns]; ++i)
    for (int c = 0; c < kChannels; ++c) store(to + c * box.to[kRows], i, load<T>(from, i * kPixel + c));
}

// kChannels runs into pixels.
template <typename T, int kChannels>
TW_INLINE void merge(const uint8_t* from, uint8_t* to, Box box) {
#pragma GCC ivdep
  for (int64_t i = 0; i < box.length[kRows]; ++i)
    for (int c = 0; c < kChannels; ++c)
      store(to, i * kChannels + c, load<T>(from + c * box.from[kColumns], i));
}

// A last block steps back over the one before it rather than end in a scalar tail.
template <typename T, int kSide>
void transpose(const uint8_t* from, uint8_t* to, const Box& given) {
  const Box box = given;
  const int64_t last_row = box.length[kRows] - kSide, last_column = box.length[kColumns] - kSide;
  if (last_row < 0 || last_column < 0) {
    if constexpr (kSide > 4) return transpose<T, kSide / 2>(from, to, box);
    return each<T>(from, to, box);
  }
  for (int64_t p = 0; p < box.length[kPlanes]; ++p)
    for (int64_t row = 0; row < box.length[kRows]; row += kSide)
      for (int64_t column = 0; column < box.length[kColumns]; column += kSide) {
        const int64_t r = std::min(row, last_row), c = std::min(column, last_column);
        transpose_block<T, kSide>(
            from + p * box.from[kPlanes] + r * int64_t{sizeof(T)} + c * box.from[kColumns],
            box.from[kColumns], to + p * box.to[kPlanes] + r * box.to[kRows] + c * int64_t{sizeof(T)},
            box.to[kRows]);
      }
}

#if TW_VECTOR_BYTES > 16 || defined(__aarch64__)
#define TW_HAS_BYTE_SHUFFLE
using Bytes = VectorOf<uint8_t, 16>::type;

// Small pixels into a dense destination, several to a shuffle: BGR to RGB, a mirrored row, dropped alpha.
template <typename T>
void shuffle(const uint8_t* from, uint8_t* to, const Box& given) {
  const Box box = given;
  const int64_t pixel = box.to[kRows], step = box.from[kRows],
                spread = (box.length[kColumns] - 1) * box.from[kColumns];
  const int64_t group =
      std::min(16 / pixel, (16 - std::abs(spread) - int64_t{sizeof(T)}) / std::abs(step) + 1);
  const int64_t lowest = std::min<int64_t>(spread, 0) + std::min<int64_t>((group - 1) * step, 0);
  Bytes picks{};
  for (int64_t r = 0, at = 0; r < group; ++r)
    for (int64_t c = 0; c < box.length[kColumns]; ++c)
      for (int64_t b = 0; b < int64_t{sizeof(T)}; ++b)
        picks[at++] = r * step + c * box.from[kColumns] + b - lowest;
  // Sixteen bytes reach past a group, so the pixels at both ends are left to `each`.
  constexpr int64_t kMargin = 16;
  const int64_t first = step < 0 ? std::min(kMargin, box.length[kRows]) : 0;
  int64_t r = first;
  for (int64_t p = 0; p < box.length[kPlanes]; ++p)
    for (r = first; r + kMargin <= box.length[kRows]; r += group) {
      const Bytes bytes = load<Bytes>(from + p * box.from[kPlanes] + r * step + lowest);
#ifdef __clang__
      store(to + p * box.to[kPlanes] + r * pixel, 0, __builtin_shufflevector(bytes, picks));
#else
      store(to + p * box.to[kPlanes] + r * pixel, 0, __builtin_shuffle(bytes, picks));
#endif
    }
  Box end = box;
  end.length[kRows] = first;
  each<T>(from, to, end);
  end.length[kRows] = box.length[kRows] - r;
  if (end.length[kRows]) each<T>(from + r * step, to + r * pixel, end);
}
#endif

Move choose_rows(int64_t bytes) {
  constexpr int kLargest = TW_VECTOR_BYTES;
  if (bytes > 256) return planes<whole_rows<0>>;
  if (bytes >= kLargest) return planes<whole_rows<kLargest>>;
  if (kLargest > 32 && bytes >= 32) return planes<whole_rows<kLargest / 2>>;
  if (bytes >= 16) return planes<whole_rows<16>>;
  if (bytes >= 8) return planes<whole_rows<8>>;
  if (bytes >= 4) return planes<whole_rows<4>>;
  return bytes >= 2 ? planes<whole_rows<2>> : planes<whole_rows<1>>;
}

template <typename T>
Move choose(const Box& box) {
  constexpr int64_t kSize = sizeof(T);
  const int64_t rows = box.length[kRows], columns = box.length[kColumns], step = box.from[kColumns];
  if (box.to[kColumns] != kSize) return each<T>;
  if constexpr (kSize <= 8) {
    const bool dense = box.to[kRows] == columns * kSize,
               transposed = box.from[kRows] == kSize && step != kSize;
    if (transposed && dense && columns == 2) return planes<merge<T, 2>>;
    if (transposed && dense && columns == 3) return planes<merge<T, 3>>;
    if (transposed && dense && columns == 4) return planes<merge<T, 4>>;
    if (transposed && rows == 2 && step == 2 * kSize) return planes<split<T, 2, 2>>;
    if (transposed && rows == 3 && step == 3 * kSize) return planes<split<T, 3, 3>>;
    if (transposed && rows == 3 && step == 4 * kSize) return planes<split<T, 3, 4>>;
    if (transposed && rows == 4 && step == 4 * kSize) return planes<split<T, 4, 4>>;
    if (transposed && rows >= 4 && columns >= 4 && step)
      return transpose<T, std::min<int>(16, TW_VECTOR_BYTES / kSize)>;
#ifdef TW_HAS_BYTE_SHUFFLE
    const int64_t reach = std::abs((columns - 1) * step) + kSize, pitch = std::abs(box.from[kRows]);
    if (dense && rows >= 64 && columns * kSize <= 16 && reach <= pitch && pitch <= 16) return shuffle<T>;
#endif
    if (columns >= 16 && step == 0) return planes<spaced<T, 0>>;
    if (columns >= 16 && step == -kSize) return planes<spaced<T, -1>>;
    if (columns >= 16 && step == 2 * kSize) return planes<spaced<T, 2>>;
    if (columns >= 16 && step == 3 * kSize) return planes<spaced<T, 3>>;
    if (columns >= 16 && step == 4 * kSize) return planes<spaced<T, 4>>;
  }
  return step == kSize ? choose_rows(columns * kSize) : each<T>;
}

Move choose_move(int width, const Box& box) {
  switch (width) {
    case 1:
      return choose<uint8_t>(box);
    case 2:
      return choose<uint16_t>(box);
    case 4:
      return choose<uint32_t>(box);
    case 8:
      return choose<uint64_t>(box);
    default:
      return choose<Wide>(box);
  }
}

// Packed elements lie low bits first. `kPacks` says which side is packed; the other is dense bytes.
template <int kBits, bool kPacks>
void move_packed(const uint8_t* __restrict from, uint8_t* __restrict to, const Box& box, int64_t first) {
  constexpr int kEach = 8 / kBits, kMask = (1 << kBits) - 1;
  const int64_t* steps = kPacks ? box.to : box.from;
  const int64_t count = box.length[kColumns], step = steps[kColumns];
  for (int64_t p = 0; p < box.length[kPlanes]; ++p)
    for (int64_t r = 0; r < box.length[kRows]; ++r) {
      const int64_t start = first + p * steps[kPlanes] + r * steps[kRows],
                    row = (p * box.length[kRows] + r) * count;
      for (int64_t i = 0; i < count;) {
        const int64_t bit = (start + i * step) * kBits, byte = bit >> 3, shift = bit & 7;
        const int64_t whole = step == 1 && !shift ? (count - i) / kEach : 0;
        for (int64_t b = 0; b < whole; ++b) {
          uint8_t packed = kPacks ? 0 : from[byte + b];
          for (int k = 0; k < kEach; ++k) {
            if constexpr (kPacks)
              packed |= from[row + i + b * kEach + k] << k * kBits;
            else
              to[row + i + b * kEach + k] = packed >> k * kBits & kMask;
          }
          if constexpr (kPacks) to[byte + b] = packed;
        }
        if (!whole && kPacks) to[byte] = (to[byte] & ~(kMask << shift)) | from[row + i] << shift;
        if (!whole && !kPacks) to[row + i] = from[byte] >> shift & kMask;
        i += whole ? whole * kEach : 1;
      }
    }
}

}  // namespace
}  // namespace tw::kernel
