// The loops that copy a box of elements, and the choice among them. Compiled once for each instruction set.
#pragma once

#include "transpose.h"

namespace tw::kernel {
namespace {

struct Bytes16 {
  uint64_t halves[2];
};

using Plane = void (*)(const uint8_t* from, uint8_t* to, Box box);

template <Plane kPlane>
void planes(const uint8_t* from, uint8_t* to, const Box& given) {
  const Box box = given;  // a copy, which the stores below cannot alias
  for (int64_t p = 0; p < box.length[kPlanes]; ++p)
    kPlane(from + p * box.from[kPlanes], to + p * box.to[kPlanes], box);
}

// Any steps, an element at a time. A short innermost loop would be all overhead, so a longer one replaces it.
template <typename T>
void elementwise(const uint8_t* from, uint8_t* to, const Box& box) {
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

void stream(const uint8_t* from, uint8_t* to, int64_t bytes) {
  int64_t at = std::min<int64_t>(-uintptr_t(to) % 64, bytes);
  if (at) __builtin_memcpy(to, from, at);
  for (; at + 64 <= bytes; at += 64) stream_vectors<64>(from + at, to + at);
  if (at < bytes) __builtin_memcpy(to + at, from + at, bytes - at);
}

// Rows that are adjacent elements on both sides, and at least kChunk bytes.
template <int kChunk>
TW_INLINE void whole_rows(const uint8_t* from, uint8_t* to, Box box) {
  using Chunk = typename VectorOf<uint8_t, kChunk>::type;
  const int64_t bytes = box.length[kColumns] * box.to[kColumns], last = bytes - kChunk;
  for (int64_t r = 0; r < box.length[kRows]; ++r) {
    const uint8_t* in = from + r * box.from[kRows];
    uint8_t* out = to + r * box.to[kRows];
    if (bytes < kChunk) {  // the end of a long row
      __builtin_memcpy(out, in, bytes);
      continue;
    }
    if (kChunk == TW_VECTOR_BYTES && box.streams && bytes >= 2048) {
      stream(in, out, bytes);
      continue;
    }
    store(out, 0, load<Chunk>(in));
    if constexpr (kChunk == TW_VECTOR_BYTES)
#pragma GCC unroll 4
      for (int64_t at = kChunk - uintptr_t(out) % kChunk; at < last; at += kChunk)
        store(out + at, 0, load<Chunk>(in + at));
    store(out + last, 0, load<Chunk>(in + last));
  }
}

// Rows whose elements lie kApart elements from each other in the source.
template <typename T, int kApart>
TW_INLINE void strided_rows(const uint8_t* from, uint8_t* to, Box box) {
  for (int64_t r = 0; r < box.length[kRows]; ++r) {
    const uint8_t* __restrict in = from + r * box.from[kRows];
    uint8_t* __restrict out = to + r * box.to[kRows];
    for (int64_t i = 0; i < box.length[kColumns]; ++i) store(out, i, load<T>(in, i * kApart));
  }
}

template <typename T>
TW_INLINE void listed_columns(const uint8_t* from, uint8_t* to, Box box) {
  for (int64_t r = 0; r < box.length[kRows]; ++r)
    for (int64_t i = 0; i < box.length[kColumns]; ++i)
      store(to + r * box.to[kRows], i, load<T>(from + r * box.from[kRows] + box.offsets[i]));
}

// Splits pixels of kPixel elements into kChannels rows.
template <typename T, int kChannels, int kPixel>
TW_INLINE void split(const uint8_t* from, uint8_t* to, Box box) {
  TW_INDEPENDENT
  for (int64_t i = 0; i < box.length[kColumns]; ++i)
    for (int c = 0; c < kChannels; ++c) store(to + c * box.to[kRows], i, load<T>(from, i * kPixel + c));
}

// Interleaves kChannels runs into pixels.
template <typename T, int kChannels>
TW_INLINE void merge(const uint8_t* from, uint8_t* to, Box box) {
  TW_INDEPENDENT
  for (int64_t i = 0; i < box.length[kRows]; ++i)
    for (int c = 0; c < kChannels; ++c)
      store(to, i * kChannels + c, load<T>(from + c * box.from[kColumns], i));
}

// The columns from `first` to `last`, in strips that fill one cache line of each destination row.
// The last block overlaps the one before it rather than end in a scalar tail.
template <typename T, int kSide>
void transpose_strips(const uint8_t* from, uint8_t* to, Box box, int64_t first, int64_t last) {
  constexpr int64_t kSize = sizeof(T), kStrip = 64 / kSize, kAhead = 256 / kSize;
  const int64_t rows = box.length[kRows], step = box.from[kColumns];
  const int64_t last_row = rows - kSide, last_column = box.length[kColumns] - kSide;
  for (int64_t strip = first; strip < last; strip += kStrip)
    for (int64_t row = 0; row < rows; row += kSide) {
      const int64_t r = std::min(row, last_row);
      // The CPU's prefetcher cannot follow this many columns at once.
      const int64_t ahead =
          row + kAhead < rows ? kAhead * kSize : kStrip * step + (std::min(kAhead, rows) - rows) * kSize;
      for (int64_t column = strip; column < strip + kStrip && column < last; column += kSide) {
        const int64_t c = std::min(column, last_column);
        const uint8_t* in = from + r * kSize + c * step;
        if (row % kStrip == 0 && (row + kAhead < rows || strip + 2 * kStrip <= last))
          for (int i = 0; i < kSide; ++i)
            __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(in) + i * step + ahead), 0, 2);
        transpose_block<T, kSide>(in, step, to + r * box.to[kRows] + c * kSize, box.to[kRows]);
      }
    }
}

// The source columns that fill one or two cache lines of each destination row.
struct Strip {
  int64_t start;           // in the plane; a strip that is only prefetched may lie outside it
  const int64_t* offsets;  // of each column from the start, for two lines
};

// Transposes a strip and streams it. The prefetches run ahead along the columns, and on into `next`.
template <typename T, int kSide, int kLines>
void stream_strip(const uint8_t* from, Strip strip, Strip next, uint8_t* to, const Box& box, int64_t rows) {
  constexpr int64_t kSize = sizeof(T), kLine = 64 / kSize;
  const int64_t step = box.from[kColumns], pitch = box.to[kRows];
  // Short columns that follow each other, such as pixels, are one run, which is best prefetched in order.
  const bool in_order = step == box.length[kRows] * kSize && step <= 2048;
  const int64_t beyond = strip.start + kLines * kLine * step + 4096;
  const int64_t span = (rows + kLine - 1) / kLine * 64, lead = std::min<int64_t>(384, span);
  alignas(64) uint8_t lines[kSide][kLines][64];
  for (int64_t row = 0; row < rows; row += kSide) {
    const int64_t r = std::min(row, rows - kSide), ahead = row / kLine * 64 + lead;
    const int64_t fetch = ahead < span ? strip.start + ahead : next.start + ahead - span;
    const int64_t* fetched = (ahead < span ? strip.offsets : next.offsets) + row % kLine;
#pragma GCC unroll 1
    for (int line = 0; line < kLines; ++line) {
      if (in_order) {
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) prefetch(from, beyond + (row * kLines + line * kSide + i) * 64);
      } else {
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) prefetch(from, fetch + fetched[line * kLine + i]);
      }
      for (int64_t c = 0; c < kLine; c += kSide)
        transpose_block<T, kSide>(from + strip.start + r * kSize, strip.offsets + line * kLine + c,
                                  lines[0][line] + c * kSize, 64 * kLines);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i)
      for (int line = 0; line < kLines; ++line)
        stream_vectors<64>(lines[i][line], to + (r + i) * pitch + line * 64);
  }
}

// A plane whose destination rows all start at the same place in a cache line. Whole lines are streamed.
template <typename T, int kSide>
void transpose_streamed(const uint8_t* from, uint8_t* to, Box box) {
  constexpr int64_t kSize = sizeof(T), kLine = 64 / kSize;
  const int64_t rows = box.length[kRows], columns = box.length[kColumns];
  const int64_t step = box.from[kColumns], pitch = box.to[kRows];
  const int64_t first = std::min<int64_t>(-uintptr_t(to) % 64 / kSize, columns);
  const int64_t last = first + (columns - first) / kLine * kLine;
  // If the rows are adjacent, the end of each and the start of the next make one more whole line.
  const bool adjacent = pitch == columns * kSize, wraps = adjacent && first && rows > kSide;
  int64_t straight[2 * kLine], wrapped[2 * kLine];
  for (int64_t i = 0; i < 2 * kLine; ++i) {
    const int64_t c = last + i % kLine;
    straight[i] = i * step;
    wrapped[i] = c < columns ? c * step : (c - columns) * step + kSize;
  }
  const auto strip_at = [&](int64_t c) { return c < last ? Strip{c * step, straight} : Strip{0, wrapped}; };
  // The next tile most likely goes on where this one ends in the destination.
  Strip following = strip_at(first);
  following.start += adjacent ? rows * kSize : columns * step;
  // Memory takes distant lines faster in pairs. For narrow elements a pair has too many source columns.
  constexpr int kPair = kSize >= 4 ? 2 : 1;
  for (int64_t c = first, end; c < last; c = end) {
    const bool pair = pitch >= 1024 && c + kPair * kLine <= last;
    end = c + (pair ? kPair : 1) * kLine;
    const auto move = pair ? stream_strip<T, kSide, kPair> : stream_strip<T, kSide, 1>;
    move(from, strip_at(c), end < last || wraps ? strip_at(end) : following, to + c * kSize, box, rows);
  }
  if (wraps) {
    stream_strip<T, kSide, 1>(from, strip_at(last), following, to + last * kSize, box, rows - 1);
    for (int64_t c = 0; c < first; ++c) store(to, c, load<T>(from + c * step));
    for (int64_t c = last; c < columns; ++c)
      store(to + (rows - 1) * pitch, c, load<T>(from + c * step, rows - 1));
  } else {
    transpose_strips<T, kSide>(from, to, box, 0, first);
    transpose_strips<T, kSide>(from, to, box, last, columns);
  }
}

// Elements too wide to shuffle, in the same strips.
TW_INLINE void transpose_bytes16(const uint8_t* from, uint8_t* to, Box box) {
  for (int64_t strip = 0; strip < box.length[kColumns]; strip += 8)
    for (int64_t r = 0; r < box.length[kRows]; ++r)
      for (int64_t c = strip; c < std::min(strip + 8, box.length[kColumns]); ++c)
        store(to + r * box.to[kRows], c, load<Bytes16>(from + c * box.from[kColumns], r));
}

template <typename T, int kSide>
void transpose_short(const uint8_t* from, uint8_t* to, Box box) {
  constexpr int64_t kSize = sizeof(T);
  for (int64_t column = 0; column < box.length[kColumns]; column += kSide)
    for (int64_t row = 0; row < box.length[kRows]; row += kSide) {
      const int64_t r = std::min(row, box.length[kRows] - kSide),
                    c = std::min(column, box.length[kColumns] - kSide);
      transpose_block<T, kSide>(from + r * kSize + c * box.from[kColumns], box.from[kColumns],
                                to + r * box.to[kRows] + c * kSize, box.to[kRows]);
    }
}

template <typename T, int kSide, bool kMayStream = true>
void transpose(const uint8_t* from, uint8_t* to, const Box& box) {
  const int64_t columns = box.length[kColumns], size = sizeof(T);
  const int64_t rows = box.length[kRows];
  if (rows < kSide && 2 * rows > kSide && box.from[kColumns] >= rows * size && columns > kSide) {
    // Pixels of a few channels: a block reads into the next pixel, so the last pixels are copied singly.
    const Box whole = box;
    const int64_t done = (columns - 1) / kSide * kSide, step = box.from[kColumns];
    for (int64_t p = 0; p < whole.length[kPlanes]; ++p)
      for (int64_t c = 0; c < done; c += kSide)
        transpose_block<T, kSide>(from + p * whole.from[kPlanes] + c * step, step,
                                  to + p * whole.to[kPlanes] + c * size, whole.to[kRows], rows);
    Box rest = box;
    rest.length[kColumns] -= done;
    return elementwise<T>(from + done * step, to + done * size, rest);
  }
  if (rows < kSide || columns < kSide) {
    if constexpr (kSide > 4) return transpose<T, kSide / 2, false>(from, to, box);
    return elementwise<T>(from, to, box);
  }
  for (int64_t p = 0; p < box.length[kPlanes]; ++p) {
    const uint8_t* in = from + p * box.from[kPlanes];
    uint8_t* out = to + p * box.to[kPlanes];
    if (rows * size < 256 && !box.streams) {  // too short to be worth fetching ahead
      transpose_short<T, kSide>(in, out, box);
      continue;
    }
    if constexpr (kMayStream)
      if (box.streams && box.to[kRows] % 64 == 0 && uintptr_t(out) % size == 0) {
        transpose_streamed<T, kSide>(in, out, box);
        continue;
      }
    transpose_strips<T, kSide>(in, out, box, 0, columns);
  }
}

#if TW_VECTOR_BYTES > 16 || defined(__aarch64__)
#define TW_HAS_BYTE_SHUFFLE

// Small pixels into a dense destination, several to a shuffle of kCount units: BGR to RGB, a mirrored
// row, dropped alpha.
template <typename T, typename Unit, int kCount>
void shuffle(const uint8_t* from, uint8_t* to, const Box& given) {
  using Vector = typename VectorOf<Unit, kCount>::type;
  constexpr int64_t kBytes = sizeof(Vector), kSize = sizeof(T), kUnit = sizeof(Unit);
  const Box box = given;
  const int64_t pixel = box.to[kRows], step = box.from[kRows];
  const int64_t spread = (box.length[kColumns] - 1) * box.from[kColumns];
  const int64_t group = std::min(kBytes / pixel, (kBytes - std::abs(spread) - kSize) / std::abs(step) + 1);
  const int64_t lowest = std::min<int64_t>(spread, 0) + std::min<int64_t>((group - 1) * step, 0);
  Vector picks{};
  for (int64_t r = 0, at = 0; r < group; ++r)
    for (int64_t c = 0; c < box.length[kColumns]; ++c)
      for (int64_t b = 0; b < kSize; b += kUnit)
        picks[at++] = (r * step + c * box.from[kColumns] + b - lowest) / kUnit;
  // A vector reaches past its group, so the pixels at both ends are left to `elementwise`.
  const int64_t margin = kBytes / std::min(pixel, std::abs(step)) + 2;
  const int64_t first = step < 0 ? std::min(margin, box.length[kRows]) : 0;
  int64_t r = first;
  for (int64_t p = 0; p < box.length[kPlanes]; ++p)
#pragma GCC unroll 4
    for (r = first; r + margin <= box.length[kRows]; r += group) {
      const Vector units = load<Vector>(from + p * box.from[kPlanes] + r * step + lowest);
#ifdef __clang__
      store(to + p * box.to[kPlanes] + r * pixel, 0, __builtin_shufflevector(units, picks));
#else
      store(to + p * box.to[kPlanes] + r * pixel, 0, __builtin_shuffle(units, picks));
#endif
    }
  Box end = box;
  end.length[kRows] = first;
  elementwise<T>(from, to, end);
  end.length[kRows] = box.length[kRows] - r;
  if (end.length[kRows]) elementwise<T>(from + r * step, to + r * pixel, end);
}

// The widest shuffle that the CPU has for such elements, or null if the pixels do not fit in one.
template <typename T>
Move choose_shuffle(const Box& box) {
  constexpr int64_t kUnit = sizeof(T) >= 4 && TW_VECTOR_BYTES > 16    ? 4
                            : sizeof(T) == 2 && TW_VECTOR_BYTES == 64 ? 2
                                                                      : 1;
  constexpr int64_t kBytes = kUnit > 1 ? TW_VECTOR_BYTES : 16, kSize = sizeof(T);
  using Unit = std::conditional_t<kUnit == 4, uint32_t, std::conditional_t<kUnit == 2, uint16_t, uint8_t>>;
  const int64_t columns = box.length[kColumns], step = box.from[kColumns], pitch = std::abs(box.from[kRows]);
  const bool fits =
      columns * kSize <= kBytes && std::abs((columns - 1) * step) + kSize <= pitch && pitch <= kBytes;
  return fits && (step | pitch) % kUnit == 0 && box.length[kRows] >= 64 ? shuffle<T, Unit, kBytes / kUnit>
                                                                        : nullptr;
}
#endif

Move choose_rows(int64_t bytes) {
  constexpr int kLargest = TW_VECTOR_BYTES;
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
  if (box.offsets) return planes<listed_columns<T>>;
  if (box.to[kColumns] != kSize) return elementwise<T>;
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
    if (Move move = dense ? choose_shuffle<T>(box) : nullptr) return move;
#endif
    if (columns >= 16 && step == 0) return planes<strided_rows<T, 0>>;
    if (columns >= 16 && step == -kSize) return planes<strided_rows<T, -1>>;
    if (columns >= 16 && step == 2 * kSize) return planes<strided_rows<T, 2>>;
    if (columns >= 16 && step == 3 * kSize) return planes<strided_rows<T, 3>>;
    if (columns >= 16 && step == 4 * kSize) return planes<strided_rows<T, 4>>;
  }
  if (kSize == 16 && box.from[kRows] == kSize && step != kSize && columns >= 8)
    return planes<transpose_bytes16>;
  return step == kSize ? choose_rows(columns * kSize) : elementwise<T>;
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
      return choose<Bytes16>(box);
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
