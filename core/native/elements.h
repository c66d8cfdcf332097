// What each dtype's bits mean, and the one meaning of a cast.
#pragma once

#include <cstdint>

#include "dtype.h"

namespace tw {

constexpr int kBlock = 256;

// A block of values in a form that holds every value of their dtype exactly, so that a cast
// rounds once.
struct Values {
  enum { kSigned, kUnsigned, kReal, kComplex } kind;
  union {
    int64_t signed_[kBlock];
    uint64_t unsigned_[kBlock];
    double real[kBlock];
  };
  double imaginary[kBlock];
};

// `raw` holds `count` aligned elements, sub-byte ones in the low bits of a byte each.
void resolve_encodings(const DType& dtype, uint32_t traits, void* raw, int count);
void decode(const DType& dtype, const void* raw, int count, Values& values);
void encode(const DType& dtype, Values& values, int count, void* raw);

}  // namespace tw
