// What each dtype's bits mean, and the one meaning of a cast. Free of branches, so that loops over
// these vectorize. Compiled once for each instruction set.
#pragma once

namespace tw::kernel {
namespace {

template <typename T>
TW_INLINE T load(const void* base, int64_t index = 0) {
  T value;
  __builtin_memcpy(&value, static_cast<const uint8_t*>(base) + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <typename T>
TW_INLINE void store(void* base, int64_t index, T value) {
  __builtin_memcpy(static_cast<uint8_t*>(base) + index * int64_t{sizeof(T)}, &value, sizeof(T));
}

template <typename To, typename From>
TW_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&from);
}

enum class Bool : uint8_t {};  // any byte but zero is true

// Toward zero, saturating; NaN gives 0.
template <typename To, typename Float>
TW_INLINE To saturate(Float value) {
  using Limits = std::numeric_limits<To>;
  constexpr Float kLow = Limits::min(), kPast = Float{2} * (Limits::max() / 2 + 1);
  constexpr bool kExact = Limits::digits <= std::numeric_limits<Float>::digits;
  constexpr Float kHigh = kExact ? kPast - 1 : kPast * (1 - std::numeric_limits<Float>::epsilon() / 2);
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

TW_INLINE float double_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const double error = __builtin_fabs(static_cast<double>(nearest)) - __builtin_fabs(value);
  const auto sign = static_cast<float>(error > 0 ? 1.0 : error < 0 ? -1.0 : 0.0);
  const uint32_t bits = bit_cast<uint32_t>(nearest);
  return bit_cast<float>((bits - (sign > 0 ? 1 : 0)) | (sign != 0 ? 1 : 0));
}

constexpr uint32_t kFloatInfinity = 0x7f800000, kFloatNaN = 0x7fc00000;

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
  // A float whose last bit weighs as much as this format's smallest subnormal.
  static constexpr int32_t kSubnormalUnit = kSmallestNormal + (kShift << 23);

  TW_INLINE static float decode(Raw raw) {
    const int32_t magnitude = raw & (kSign - 1), wide = magnitude << kShift;
    const float subnormal = bit_cast<float>(kSubnormalUnit + magnitude) - bit_cast<float>(kSubnormalUnit);
    uint32_t bits = magnitude < 1 << kMantissa ? bit_cast<int32_t>(subnormal) : wide + kRebias;
    if (kSpecial == Special::kIeee) bits = magnitude == kInfinity ? kFloatInfinity : bits;
    bits = magnitude > (kSpecial == Special::kIeee ? kInfinity : kLargest) ? wide | kFloatNaN : bits;
    if (kSpecial == Special::kZeroNaN) bits = int32_t{raw} == kSign ? kFloatNaN : bits;
    return bit_cast<float>(bits | (static_cast<uint32_t>(raw) << (31 - kSignAt) & 0x80000000));
  }

  // Nearest, ties to even. NaNs come out as from F16C's instructions.
  TW_INLINE static Raw encode(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    const int32_t sign = bits >> (31 - kSignAt) & kSign, size = bits & 0x7fffffff;
    const int32_t subnormal = bit_cast<int32_t>(bit_cast<float>(size) + bit_cast<float>(kSubnormalUnit));
    const int32_t normal = (size - kRebias + (1 << (kShift - 1)) - 1 + (size >> kShift & 1)) >> kShift;
    int32_t code = size < kSmallestNormal ? subnormal - kSubnormalUnit : normal;
    code = code < kOverflow ? code : kOverflow;
    code = kSpecial == Special::kZeroNaN && code == 0 ? 0 : code | sign;
    const int32_t payload = sizeof(Raw) > 1 ? size >> kShift & ((1 << kMantissa) - 1) : 0;
    const int32_t nan = kSpecial == Special::kIeee      ? sign | kInfinity | 1 << (kMantissa - 1) | payload
                        : kSpecial == Special::kTopNaN  ? sign | (kSign - 1)
                        : kSpecial == Special::kZeroNaN ? kSign
                                                        : 0;
    return static_cast<Raw>(size > int32_t{kFloatInfinity} ? nan : code);
  }
};

using Float16 = Minifloat<uint16_t, 5, 10, 15, Special::kIeee>;
using E5M2 = Minifloat<uint8_t, 5, 2, 15, Special::kIeee>;
using E4M3FN = Minifloat<uint8_t, 4, 3, 7, Special::kTopNaN>;
using E4M3FNUZ = Minifloat<uint8_t, 4, 3, 8, Special::kZeroNaN>;
using E5M2FNUZ = Minifloat<uint8_t, 5, 2, 16, Special::kZeroNaN>;
using E2M1 = Minifloat<uint8_t, 2, 1, 1, Special::kFiniteOnly>;

struct BFloat16 {
  using Raw = uint16_t;
  TW_INLINE static float decode(Raw raw) { return bit_cast<float>(uint32_t{raw} << 16); }
  TW_INLINE static Raw encode(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return static_cast<Raw>((value != value ? bits | kFloatNaN : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

// Powers of two only: no sign, no zero and no mantissa. The smallest is a subnormal float.
struct E8M0 {
  using Raw = uint8_t;
  TW_INLINE static float decode(Raw raw) {
    const uint32_t bits = uint32_t{raw} << 23;
    return bit_cast<float>(bits == 0 || bits == kFloatInfinity ? bits | 0x400000 : bits);
  }
  // A tie lies between significands 1 and 2, so the even one is the upper.
  TW_INLINE static Raw encode(float value) {
    const uint32_t size = bit_cast<uint32_t>(value) & 0x7fffffff;
    const uint32_t exponent = size < 0x600000 ? 0 : (size + 0x400000) >> 23;
    return static_cast<Raw>(value >= 0 ? (exponent < 0xfe ? exponent : 0xfe) : 0xff);
  }
};

}  // namespace
}  // namespace tw::kernel
