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
// The bytes of an element between stages, where a sub-byte element has a byte to itself.
constexpr int kWidth[kKinds] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 4, 8,  2, 2, 1, 1, 1, 1, 1, 1,  1, 1, 1, 1, 8, 16};
// clang-format on

// To stream is to write with non-temporal stores, which pass the caches by and never fetch the old contents.
// A converter that streams is given whole groups of this many elements, starting at a cache line.
constexpr int64_t kStreamedGroup = 64;

// The constants of an affine converter: one shift and scale for the whole run, or one for each element.
struct Terms {
  const void* shift;  // a mean or a zero point
  const void* scale;  // a standard deviation or a quantization scale
  double factor;
  bool streams;  // whether the converter must stream its results
};

// Converts a run of adjacent elements, at any alignment. `in` and `out` do not overlap.
using Converter = void (*)(const uint8_t* in, uint8_t* out, int64_t count, const Terms& terms);

// Converts 16 pixels or more into three rows that are `pitch` bytes apart, each with its own terms.
using PixelConverter = void (*)(const uint8_t* in, uint8_t* out, int64_t count, int64_t pitch,
                                const Terms* terms);

// A tile: planes of rows of columns. Steps count bytes, or elements on a side that is packed.
enum { kPlanes, kRows, kColumns };
struct Box {
  int64_t length[3], from[3], to[3];
  bool streams;            // the destination is too large to be worth caching
  const int64_t* offsets;  // null, or where each column lies in the source, in place of its step
};

// Copies a box of elements as they are.
using Move = void (*)(const uint8_t* from, uint8_t* to, const Box& box);
// Copies between bit-packed elements and elements of a byte each. `first` is the first packed one's index.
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
  Converter cast[kKinds][kKinds];  // null where the cast must go through another kind
  Converter to_odd[kKinds];        // rounds to odd: to a float, or from 64-bit integers to a double
  Converter negate[kKinds];
  Converter conjugate[kKinds];
  Converter swap_bytes[kKinds];
  Converter clear_high_bits[kKinds];
  Converter clamp[kKinds];  // from int8 into a sub-byte integer's range
  // By operation; by the kind read (when quantizing, written); and by whether each element has its own terms.
  Converter affine[kOperations][kKinds][2];
  // Normalizes bytes that lie 3 or 4 apart, as one channel of pixels does.
  Converter normalize_channel[5];
  PixelConverter normalize_pixels[5];  // the same for three adjacent channels at once
  PackedMove unpack[kKinds], pack[kKinds];
  void (*stream)(const uint8_t* from, uint8_t* to, int64_t bytes);  // a memcpy that streams
  // The best move for boxes with these steps. The move accepts any length on an axis that is longer than 16.
  Move (*choose_move)(int width, const Box& box);
};

const Loops& portable_loops();
const Loops& avx2_loops();
const Loops& avx512_loops();

// The tables that this CPU can run, the fastest last.
std::vector<const Loops*> supported_loops();

}  // namespace tw::kernel
