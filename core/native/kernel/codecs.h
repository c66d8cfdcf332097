// Casts between C++ types, and the codecs of the types that convert through float32 lanes. Free of
// branches, so that loops over these vectorize. Compiled once for each instruction set.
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
  // Before AVX-512 no vector instruction gives 64-bit integers, and in scalar code a branch is quickest.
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

// Each codec below names the type that is stored, and converts between lanes of it and float32 lanes.

template <formats::Name kName>
struct SmallFloat {
  static constexpr formats::SmallFloat kFormat = formats::small_float(kName);
  using Raw = std::conditional_t<(kFormat.bits > 8), uint16_t, uint8_t>;
  TW_INLINE static Floats decode(Ints raw) { return formats::decode_small_float(kFormat, raw); }
  TW_INLINE static Ints encode(Floats value) { return formats::encode_small_float(kFormat, value); }
};

struct BFloat16 {
  using Raw = int16_t;
  TW_INLINE static Floats decode(Ints raw) { return formats::decode_bfloat16(raw); }
  TW_INLINE static Ints encode(Floats value) { return formats::encode_bfloat16(value); }
};

struct E8M0 {
  using Raw = uint8_t;
  TW_INLINE static Floats decode(Ints raw) { return formats::decode_e8m0(raw); }
  TW_INLINE static Ints encode(Floats value) { return formats::encode_e8m0(value); }
};

// An integer of up to 16 bits, from a float: toward zero, saturating.
template <typename T>
struct SmallInteger {
  using Raw = T;
  static constexpr float kLow = std::numeric_limits<T>::min(), kHigh = std::numeric_limits<T>::max();
  TW_INLINE static Floats decode(Ints raw) { return to_floats(raw); }
  TW_INLINE static Ints encode(Floats value) { return truncated(clamped(value, splat(kLow), splat(kHigh))); }
};

// A small integer, from a whole number that is known to be in range.
template <typename T>
struct Quantized : SmallInteger<T> {
  TW_INLINE static Ints encode(Floats value) { return truncated(value); }
};

// One channel of pixels that lie kApart bytes apart.
template <int kApart>
struct Channel : SmallInteger<uint8_t> {
  using Raw = Spaced<kApart>;
};

// int32, as the bits of a lane, rounded to odd.
struct OddInt32 {
  using Raw = float;
  TW_INLINE static Floats decode(Floats raw) {
    const Ints value = Ints(raw);
    return to_floats((Bits(value) + (1 << 24)) >> 25 == 0 ? value : formats::round_to_odd(value, 0xff));
  }
};

struct Float32 {
  using Raw = float;
  TW_INLINE static Floats decode(Floats raw) { return raw; }
  TW_INLINE static Floats encode(Floats value) { return value; }
};

}  // namespace
}  // namespace tw::kernel
