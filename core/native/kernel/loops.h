// The inner loops, as a table of functions. Each instruction set fills one from the same source.
// Nothing in this folder knows Python.
#pragma once

#include <cstdint>
#include <vector>

namespace tw::kernel {

// clang-format off
enum Kind : uint8_t {
  kBool, kInt8, kInt16, kInt32, kInt64, kUInt8, kUInt16, kUInt32, kUInt64, kFloat32, kFloat64,
  kFloat16, kBFloat16, kE4M3FN, kE4M3FNUZ, kE5M2, kE5M2FNUZ, kE8M0, kE2M1,
  kInt4, kUInt4, kInt2, kUInt2, kComplex64, kComplex128, kKinds
};
// The bytes of an element between steps, where a sub-byte one has a byte to itself.
constexpr int kWidth[kKinds] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 4, 8,  2, 2, 1, 1, 1, 1, 1, 1,  1, 1, 1, 1, 8, 16};
// clang-format on

constexpr int64_t kStreamedGroup = 64;

// The constants of an arithmetic step: one pair for the whole run, or one for each element.
struct Terms {
  const void* shift;  // a mean or a zero point
  const void* scale;  // a standard deviation or a quantization scale
  double factor;
  bool streams;  // an arithmetic step that writes float32 is to write past the caches
};

// Converts a run of adjacent elements, at any alignment. `in` and `out` do not overlap.
using Step = void (*)(const uint8_t* in, uint8_t* out, int64_t count, const Terms& terms);

// Converts 16 pixels or more into three rows that are `pitch` bytes apart, each with its own terms.
using PixelStep = void (*)(const uint8_t* in, uint8_t* out, int64_t count, int64_t pitch, const Terms* terms);

// Planes of rows of columns. Steps count bytes, or elements on a side that is packed.
enum { kPlanes, kRows, kColumns };
struct Box {
  int64_t length[3], from[3], to[3];
  bool streams;            // the destination is too large to be worth caching
  const int64_t* offsets;  // null, or where each column lies in the source, in place of its step
};

// Copies a box of elements as they are.
using Move = void (*)(const uint8_t* from, uint8_t* to, const Box& box);
// The same between packed elements, of which the first is `first`, and one to each byte.
using PackedMove = void (*)(const uint8_t* from, uint8_t* to, const Box& box, int64_t first);

enum Operation : uint8_t {
  kNormalize,
  kNormalizeDouble,
  kDequantize,
  kQuantize,
  kQuantizeFloat,
  kOperations
};

struct Loops {
  const char* name;
  Step cast[kKinds][kKinds];  // null where the way leads through another kind
  Step to_odd[kKinds];        // to a float (from 64-bit integers, a double) that narrows as the value would
  Step negate[kKinds];
  Step conjugate[kKinds];
  Step swap_bytes[kKinds];
  Step clear_high_bits[kKinds];
  Step clamp[kKinds];  // from int8 into a sub-byte integer's range
  // By what quantizing writes or the others read, and by whether the terms change with each element.
  Step affine[kOperations][kKinds][2];
  // Normalizes bytes that lie 3 or 4 apart, as one channel of pixels does.
  Step normalize_channel[5];
  PixelStep normalize_pixels[5];  // the same for three adjacent channels at once
  PackedMove unpack[kKinds], pack[kKinds];
  void (*stream)(const uint8_t* from, uint8_t* to, int64_t bytes);  // memcpy, past the caches
  // The best move for boxes with these steps. A later box may be shorter on an axis longer than 16.
  Move (*choose_move)(int width, const Box& box);
};

const Loops& portable_loops();
const Loops& avx2_loops();
const Loops& avx512_loops();

// Those that this CPU can run, the fastest last.
std::vector<const Loops*> supported_loops();

}  // namespace tw::kernel
