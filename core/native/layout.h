// Shape, strides and encoding: all that is known of a tensor without its address.
#pragma once

#include <vector>

#include "dtype.h"

namespace tw {

// Facts about a view that some framework cannot live with. A backend lists those it refuses, and
// both the fast path and the Python planner decide by that list alone.
enum Trait : uint32_t {
  kReadOnly = 1 << 0,
  kNegativeStride = 1 << 1,
  kNotDense = 1 << 2,
  kFractionalStride = 1 << 3,  // a stride is not a whole number of elements
  kUnaligned = 1 << 4,
  kPacked = 1 << 5,  // several sub-byte elements in each byte
  // Encodings: the bytes are not yet the values.
  kByteSwapped = 1 << 6,
  kNegated = 1 << 7,
  kConjugated = 1 << 8,
  kUnpacked = 1 << 9,  // one sub-byte element in each byte
  kPaired = 1 << 10,   // strided bytes that each hold two neighbours along the last axis
  // Not an obstacle: the DLPack producer has made a copy already.
  kProducerCopy = 1 << 11,
};

constexpr uint32_t kEncodings = kByteSwapped | kNegated | kConjugated | kUnpacked | kPaired;

constexpr size_t kMaxRank = 64;

struct Axis {
  int64_t length;
  int64_t stride;  // bytes
};

// The axes of a tensor. Common ranks lie inline: a malloc would be a tenth of a hand-off.
class Axes {
 public:
  Axes() {}  // not defaulted, which would clear the inline axes
  // Sets the rank, and leaves the axes to be filled.
  void reset(size_t rank) {
    rank_ = rank;
    if (rank > kInline) many_.resize(rank);
  }
  size_t size() const { return rank_; }
  Axis& operator[](size_t i) { return rank_ > kInline ? many_[i] : few_[i]; }
  const Axis& operator[](size_t i) const { return rank_ > kInline ? many_[i] : few_[i]; }

 private:
  static constexpr size_t kInline = 5;
  size_t rank_ = 0;
  Axis few_[kInline];
  std::vector<Axis> many_;
};

struct Layout {
  const DType* dtype = nullptr;
  Axes axes;
  uint32_t traits = 0;

  // Set by measure().
  int64_t size = 0;
  int64_t low = 0, high = 0;  // the bytes that the elements touch, from the first element

  // Checks rank and sizes, makes the strides dense unless `strided`, and works out the traits.
  void measure(bool strided);

  // Dense sub-byte elements, which have no strides.
  bool bit_dense() const { return dtype->sub_byte() && !(traits & (kUnpacked | kPaired)); }
  int64_t nbytes() const { return (size * dtype->bits + 7) / 8; }
};

// One field of every axis, as a tuple.
nb::object axes_tuple(const Layout& layout, int64_t Axis::* field);
inline nb::object shape_of(const Layout& layout) { return axes_tuple(layout, &Axis::length); }

}  // namespace tw
