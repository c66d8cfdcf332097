// What each dtype's bits mean, and the one meaning of a cast. Free of branches, so that loops over
// these vectorize. Compiled once for each instruction set.
#pragma once

#include "lanes.h"

namespace tw::kernel {
namespace {

enum class Bool : uint8_t {};  // any byte but zero is true

// Toward zero, saturating; NaN gives 0.
template <typename To, typename Float>
TW_INLINE To saturate(Float value) {
  using Limits = std::numeric_limits<To>;
  constexpr Float kLow = Limits::min(), kPast = Float{2} * (Limits::max() / 2 + 1);
  constexpr bool kExact = Limits::digits <= std::numeric_limits<Float>::digits;
  constexpr Float kHigh = kExact ? kPast - 1 : kPast * (1 - std::numeric_limits<Float>::epsilon() / 2);
#if TW_VECTOR_BYTES < 64 && defined(TW_X86)
  // These have no vector instruction, and a branch is then the quickest check.
  if (sizeof(To) == 8 && __builtin_expect(value > kLow && value < Float{0x1p63}, true))
    return static_cast<To>(static_cast<int64_t>(value));
#endif
  Float inside = std::is_unsigned_v<To> || value == value ? value : 0;
  inside = inside > kLow ? inside : kLow;
  inside = inside < kHigh ? inside : kHigh;
  const To whole = static_cast<To>(static_cast<std::conditional_t<(sizeof(To) < 4), int32_t, To>>(inside));
  return !kExact && value >= kPast ? Limits::max() : whole;
}

template <typename To, typename From>
TW_INLINE To convert(From value) {
  if constexpr (std::is_same_v<From, Bool>)
    return static_cast<To>(static_cast<uint8_t>(value != Bool{}));
  else if constexpr (std::is_same_v<To, Bool>)
    return static_cast<Bool>(value != 0);
  else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>)
    return saturate<To>(value);
  else
    return static_cast<To>(value);
}

// Rounding to odd: the bits that do not fit leave a sticky one, so a second rounding is as if the first.
template <typename Float, typename Integer>
TW_INLINE Float integer_to_odd(Integer value) {
  constexpr int kDigits = std::numeric_limits<Float>::digits;
  constexpr Integer kLost = (Integer{1} << (8 * sizeof(Integer) - kDigits)) - 1;
  const Integer top = value >> kDigits;
  const bool fits = top == 0 || (std::is_signed_v<Integer> && top == Integer(-1));
  return static_cast<Float>(fits ? value : (value | ((value & kLost) + kLost)) & ~kLost);
}

// To 13 bits: enough for float16, and few enough for a subnormal float wherever bfloat16 has a value.
TW_INLINE float double_to_odd(double value) {
  constexpr uint64_t kLost = (uint64_t{1} << (52 - 13)) - 1;
  const uint64_t bits = bit_cast<uint64_t>(value);
  return static_cast<float>(bit_cast<double>((bits | ((bits & kLost) + kLost)) & ~kLost));
}

constexpr int32_t kFloatInfinity = 0x7f800000, kFloatNaN = 0x7fc00000;

// What a format does with its top codes and with negative zero.
enum class Special {
  kIeee,        // the top exponent is infinity and NaN
  kTopNaN,      // no infinity; all ones is NaN
  kZeroNaN,     // no infinity; negative zero's code is NaN
  kFiniteOnly,  // no NaN either: it becomes zero
};

template <typename Stored, int kExponent, int kMantissa, int kBias, Special kSpecial>
struct Minifloat {
  using Raw = Stored;
  static constexpr int kShift = 23 - kMantissa, kSignAt = kExponent + kMantissa;
  static constexpr int32_t kSign = 1 << kSignAt, kInfinity = kSign - (1 << kMantissa);
  static constexpr int32_t kLargest = kSpecial == Special::kIeee     ? kInfinity - 1
                                      : kSpecial == Special::kTopNaN ? kSign - 2
                                                                     : kSign - 1;
  // 8 bits and fewer saturate, as in ONNX's Cast.
  static constexpr int32_t kOverflow = sizeof(Raw) > 1 ? kInfinity : kLargest;
  static constexpr int32_t kRebias = (127 - kBias) << 23, kSmallestNormal = kRebias + (1 << 23);
  static constexpr int32_t kOverflowBits = (kOverflow << kShift) + kRebias;
  // A float whose last bit weighs as much as this format's smallest subnormal.
  static constexpr int32_t kSubnormalUnit = kSmallestNormal + (kShift << 23);

  TW_INLINE static Floats decode(Ints raw) {
    const Ints magnitude = raw & (kSign - 1), wide = magnitude << kShift;
    const Floats subnormal = Floats(magnitude + kSubnormalUnit) - bit_cast<float>(kSubnormalUnit);
    Ints bits = magnitude < 1 << kMantissa ? Ints(subnormal) : wide + kRebias;
    if (kSpecial == Special::kIeee) bits = magnitude == kInfinity ? Ints{} + kFloatInfinity : bits;
    if (kSpecial == Special::kIeee) bits = magnitude > kInfinity ? wide | kFloatNaN : bits;
    if (kSpecial == Special::kTopNaN) bits = magnitude > kLargest ? Ints{} + kFloatNaN : bits;
    if (kSpecial == Special::kZeroNaN) bits = raw == kSign ? Ints{} + kFloatNaN : bits;
    return Floats(Bits(bits) | Bits(raw & kSign) << (31 - kSignAt));
  }

  // Nearest, ties to even: the addition of a large float drops just the bits that do not fit.
  // NaNs come out as from F16C's instructions.
  TW_INLINE static Ints encode(Floats value) {
    const Ints sign = Ints(Bits(value) >> (31 - kSignAt)) & kSign, size = Ints(value) & 0x7fffffff;
    const Ints finite = size < kOverflowBits ? size : Ints{} + kOverflowBits;
    Ints exponent = finite & kFloatInfinity;
    exponent = exponent > kSmallestNormal ? exponent : Ints{} + kSmallestNormal;
    // Its low bits hold the code's exponent, so the sum's low bits are the whole code.
    const Ints unit = exponent + (exponent >> kShift) + ((kShift << 23) - (kSmallestNormal >> kShift));
    const Ints code = Ints(Floats(finite) + Floats(unit)) & (kSign - 1);
    const auto is_nan = size > kFloatInfinity;
    if (kSpecial == Special::kZeroNaN) return is_nan ? Ints{} + kSign : code == 0 ? code : code | sign;
    if (kSpecial == Special::kFiniteOnly) return is_nan ? Ints{} : code | sign;
    const Ints payload = sizeof(Raw) > 1 ? size >> kShift & ((1 << kMantissa) - 1) : Ints{};
    constexpr int32_t kNaN = kSpecial == Special::kIeee ? kInfinity | 1 << (kMantissa - 1) : kSign - 1;
    return (is_nan ? payload | kNaN : code) | sign;
  }
};

using Float16 = Minifloat<uint16_t, 5, 10, 15, Special::kIeee>;
using E5M2 = Minifloat<uint8_t, 5, 2, 15, Special::kIeee>;
using E4M3FN = Minifloat<uint8_t, 4, 3, 7, Special::kTopNaN>;
using E4M3FNUZ = Minifloat<uint8_t, 4, 3, 8, Special::kZeroNaN>;
using E5M2FNUZ = Minifloat<uint8_t, 5, 2, 16, Special::kZeroNaN>;
using E2M1 = Minifloat<uint8_t, 2, 1, 1, Special::kFiniteOnly>;

struct BFloat16 {
  using Raw = int16_t;
  TW_INLINE static Floats decode(Ints raw) { return Floats(Bits(raw) << 16); }
  TW_INLINE static Ints encode(Floats value) {
    const Bits bits = Bits(value);
    return Ints(value != value ? bits | kFloatNaN : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Powers of two only: no sign, no zero and no mantissa. The smallest is a subnormal float.
struct E8M0 {
  using Raw = uint8_t;
  TW_INLINE static Floats decode(Ints raw) {
    return Floats(((raw == 0) | (raw == 0xff)) ? raw << 23 | 0x400000 : raw << 23);
  }
  // A tie lies between significands 1 and 2, so the even one is the upper.
  TW_INLINE static Ints encode(Floats value) {
    const Bits size = Bits(value) & 0x7fffffff;
    const Ints exponent = Ints(size) < 0x600000 ? Ints{} : Ints((size + 0x400000) >> 23);
    return Bits(value) <= kFloatInfinity ? (exponent < 0xfe ? exponent : Ints{} + 0xfe) : Ints{} + 0xff;
  }
};

// An integer of up to 16 bits, from a float: toward zero, saturating.
template <typename T>
struct SmallInteger {
  using Raw = T;
  static constexpr float kLow = std::numeric_limits<T>::min(), kHigh = std::numeric_limits<T>::max();
  TW_INLINE static Floats decode(Ints raw) { return to_floats(raw); }
  TW_INLINE static Ints encode(Floats value) { return truncated(clamped(value, splat(kLow), splat(kHigh))); }
};

// The same, from a whole number that is known to be in range.
template <typename T>
struct Quantized : SmallInteger<T> {
  TW_INLINE static Ints encode(Floats value) { return truncated(value); }
};

template <int kApart>
struct Channel : SmallInteger<uint8_t> {
  using Raw = Spaced<kApart>;
};

// int32, as the bits of a lane, rounded to odd.
struct OddInt32 {
  using Raw = float;
  TW_INLINE static Floats decode(Floats raw) {
    const Ints value = Ints(raw), sticky = (value | ((value & 0xff) + 0xff)) & ~0xff;
    return to_floats((Bits(value) + (1 << 24)) >> 25 == 0 ? value : sticky);
  }
};

struct Float32 {
  using Raw = float;
  TW_INLINE static Floats decode(Floats raw) { return raw; }
  TW_INLINE static Floats encode(Floats value) { return value; }
};

}  // namespace
}  // namespace tw::kernel
