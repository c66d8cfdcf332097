// Shape, strides and encoding: all that is known of a tensor without its address.
#pragma once

#include <algorithm>

#include "tensor/dtype.h"

namespace tw {

// Facts about a view that some framework cannot live with. Each backend lists those that it refuses.
enum Trait : uint32_t {
  kReadOnly = 1 << 0,
  kNegativeStride = 1 << 1,
  kNotDense = 1 << 2,
  kFractionalStride = 1 << 3,  // a stride is not a whole number of elements
  kUnaligned = 1 << 4,
  kBitPacked = 1 << 5,  // several sub-byte elements in each byte
  // Encodings: the bytes are not yet the values.
  kByteSwapped = 1 << 6,
  kNegated = 1 << 7,
  kConjugated = 1 << 8,
  kUnpacked = 1 << 9,     // one sub-byte element in each byte
  kPaired = 1 << 10,      // strided bytes that each hold two neighbours along the last axis
  kLooseBools = 1 << 11,  // a bool's byte is neither 0 nor 1. Only the planner looks for this
  // No backend lists these two.
  kProducerCopy = 1 << 12,  // the DLPack producer has made a copy already
  kScattered = 1 << 13,     // the strides span gaps between YUV planes, which may not be memory at all
};

constexpr uint32_t kEncodings = kByteSwapped | kNegated | kConjugated | kUnpacked | kPaired | kLooseBools;

// Those that any other view of the same elements has too.
constexpr uint32_t kOfMemory = kReadOnly | kUnaligned | kLooseBools | kProducerCopy | kScattered;

constexpr size_t kMaxRank = 64;
// Far above any machine's memory, and low enough that counts of bits fit in int64.
constexpr int64_t kMaxBytes = int64_t{1} << 59;

struct Axis {
  int64_t length;
  int64_t stride;  // bytes
};

using Integers = SmallVector<int64_t, 6>;

struct StridedShape {
  const DType* dtype = nullptr;
  SmallVector<Axis, 6> axes;
  uint32_t traits = 0;

  // Set by measure().
  int64_t size = 0;
  int64_t low = 0, high = 0;  // the bytes that the elements touch, from the first element

  StridedShape() {}
  // Dense, and measured.
  StridedShape(const DType& dtype, const Integers& lengths, uint32_t encoding = 0);

  // Checks rank and sizes, makes the strides dense unless `strided`, and works out the traits.
  void measure(bool strided);

  Integers lengths() const;
  // Dense sub-byte elements. Python sees no strides for them, and here their strides count elements.
  bool bit_dense() const { return dtype->sub_byte() && !(traits & (kUnpacked | kPaired)); }
  int64_t nbytes() const { return (size * dtype->bits + 7) / 8; }
  // The bytes to allocate, trailing padding included.
  uint64_t mem_size() const;
  // False only if no two elements share a byte.
  bool may_overlap() const;
};

// Reads an integer or a sequence of integers. One beyond 64 bits is clamped, and so fails a later check.
Integers read_integers(nb::handle given, const char* what);
nb::object to_tuple(const Integers& values);
inline nb::object shape_of(const StridedShape& shape) { return to_tuple(shape.lengths()); }
// None for bit-packed elements.
nb::object stride_of(const StridedShape& shape);

inline bool operator==(const Integers& a, const Integers& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end());
}

}  // namespace tw
