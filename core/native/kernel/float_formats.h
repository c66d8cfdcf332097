// The bits of the small float formats, and rounding to odd: the part of a cast's meaning that the host's
// kernel and the GPU's (adapters/cuda/convert.cu) share. NVRTC compiles it too, so it includes nothing.
//
// Define TW_INLINE first. With TW_VECTOR_BYTES the functions take GCC vectors of that size, and without it
// scalars. They never branch on a value. A SmallFloat is a constant wherever speed matters, and folds away.
#pragma once

namespace tw::formats {
namespace {

#ifdef TW_VECTOR_BYTES
typedef float Floats __attribute__((vector_size(TW_VECTOR_BYTES)));
typedef int Ints __attribute__((vector_size(TW_VECTOR_BYTES)));
typedef unsigned Bits __attribute__((vector_size(TW_VECTOR_BYTES)));
#else
using Floats = float;
using Ints = int;
using Bits = unsigned;
#endif

template <typename To, typename From>
TW_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

constexpr int kFloatInfinity = 0x7f800000, kFloatNaN = 0x7fc00000, kFloatMagnitude = 0x7fffffff;

// What a format does with its top codes and with negative zero.
enum class Special {
  kIeee,        // the top exponent is infinity and NaN
  kTopNaN,      // no infinity; all ones is NaN
  kZeroNaN,     // no infinity; negative zero's code is NaN
  kFiniteOnly,  // no infinity and no NaN, which becomes zero
};

// A sign, an exponent and a mantissa, with subnormals.
struct SmallFloat {
  int bits, mantissa, bias;
  Special special;

  // Codes of this format.
  TW_INLINE constexpr int sign() const { return 1 << (bits - 1); }
  TW_INLINE constexpr int infinity() const { return sign() - (1 << mantissa); }
  TW_INLINE constexpr int largest() const {
    return special == Special::kIeee ? infinity() - 1 : special == Special::kTopNaN ? sign() - 2 : sign() - 1;
  }
  // The magnitude of a normal code, shifted left by shift() and plus rebias(), is the bits of a float32.
  TW_INLINE constexpr int shift() const { return 23 - mantissa; }
  TW_INLINE constexpr int rebias() const { return (127 - bias) << 23; }
  TW_INLINE constexpr int smallest_normal() const { return rebias() + (1 << 23); }  // as a float32's bits
};

// The values are ONNX's numbers for these dtypes.
enum class Name { kFloat16 = 10, kE4M3FN = 17, kE4M3FNUZ = 18, kE5M2 = 19, kE5M2FNUZ = 20, kE2M1 = 23 };

// For any other number, `bits` is 0.
TW_INLINE constexpr SmallFloat small_float(Name name) {
  // clang-format off
  switch (name) {
    case Name::kFloat16:  return {16, 10, 15, Special::kIeee};
    case Name::kE4M3FN:   return {8, 3, 7, Special::kTopNaN};
    case Name::kE4M3FNUZ: return {8, 3, 8, Special::kZeroNaN};
    case Name::kE5M2:     return {8, 2, 15, Special::kIeee};
    case Name::kE5M2FNUZ: return {8, 2, 16, Special::kZeroNaN};
    case Name::kE2M1:     return {4, 1, 1, Special::kFiniteOnly};
    default:              return {};
  }
  // clang-format on
}

TW_INLINE Floats decode_small_float(SmallFloat f, Ints code) {
  const Ints magnitude = code & (f.sign() - 1), shifted = magnitude << f.shift();
  // A float32 whose last bit weighs as much as this format's smallest subnormal.
  const int unit = f.smallest_normal() + (f.shift() << 23);
  const Floats subnormal = bit_cast<Floats>(magnitude + unit) - bit_cast<float>(unit);
  Ints bits = magnitude < 1 << f.mantissa ? bit_cast<Ints>(subnormal) : shifted + f.rebias();
  if (f.special == Special::kIeee) bits = magnitude == f.infinity() ? Ints{} + kFloatInfinity : bits;
  if (f.special == Special::kIeee) bits = magnitude > f.infinity() ? shifted | kFloatNaN : bits;
  if (f.special == Special::kTopNaN) bits = magnitude > f.largest() ? Ints{} + kFloatNaN : bits;
  if (f.special == Special::kZeroNaN) bits = code == f.sign() ? Ints{} + kFloatNaN : bits;
  return bit_cast<Floats>(Bits(bits) | Bits(code & f.sign()) << (32 - f.bits));
}

// To the nearest, ties to even. Formats of 8 bits and fewer saturate, as in ONNX's Cast.
// A float16 NaN keeps the top of its payload, as with F16C's instructions.
TW_INLINE Ints encode_small_float(SmallFloat f, Floats value) {
  const Ints sign = Ints(bit_cast<Bits>(value) >> (32 - f.bits)) & f.sign();
  const Ints magnitude = bit_cast<Ints>(value) & kFloatMagnitude;
  const int overflow = ((f.bits > 8 ? f.infinity() : f.largest()) << f.shift()) + f.rebias();
  const Ints finite = magnitude < overflow ? magnitude : Ints{} + overflow;
  Ints exponent = finite & kFloatInfinity;
  exponent = exponent > f.smallest_normal() ? exponent : Ints{} + f.smallest_normal();
  // Adding this large float rounds away just the bits that do not fit. Its low bits hold the code's
  // exponent, so the low bits of the sum are the whole code.
  const Ints large =
      exponent + (exponent >> f.shift()) + ((f.shift() << 23) - (f.smallest_normal() >> f.shift()));
  const Ints code = bit_cast<Ints>(bit_cast<Floats>(finite) + bit_cast<Floats>(large)) & (f.sign() - 1);
  const auto is_nan = magnitude > kFloatInfinity;
  if (f.special == Special::kZeroNaN) return is_nan ? Ints{} + f.sign() : code == 0 ? code : code | sign;
  if (f.special == Special::kFiniteOnly) return is_nan ? Ints{} : code | sign;
  const Ints payload = f.bits > 8 ? magnitude >> f.shift() & ((1 << f.mantissa) - 1) : Ints{};
  const int nan = f.special == Special::kIeee ? f.infinity() | 1 << (f.mantissa - 1) : f.sign() - 1;
  return (is_nan ? payload | nan : code) | sign;
}

// The code of a float4 that has a byte to itself. ml_dtypes 0.7 takes any high bit for the sign.
TW_INLINE unsigned char float4_code(unsigned char byte) { return byte > 15 ? (byte & 7) | 8 : byte; }

TW_INLINE Floats decode_bfloat16(Ints code) { return bit_cast<Floats>(Bits(code) << 16); }

// To the nearest, ties to even. The code is sign-extended.
TW_INLINE Ints encode_bfloat16(Floats value) {
  const Bits bits = bit_cast<Bits>(value);
  return Ints(value != value ? bits | kFloatNaN : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// e8m0 holds powers of two only: no sign, no zero and no mantissa. The smallest is a subnormal float32.
TW_INLINE Floats decode_e8m0(Ints code) {
  return bit_cast<Floats>(((code == 0) | (code == 0xff)) ? code << 23 | 0x400000 : code << 23);
}

// A tie lies between the significands 1 and 2, so the even one is the upper. A negative value gives NaN.
TW_INLINE Ints encode_e8m0(Floats value) {
  const Bits bits = bit_cast<Bits>(value), magnitude = bits & kFloatMagnitude;
  const Ints exponent = Ints(magnitude) < 0x600000 ? Ints{} : Ints((magnitude + 0x400000) >> 23);
  return bits <= unsigned{kFloatInfinity} ? (exponent < 0xfe ? exponent : Ints{} + 0xfe) : Ints{} + 0xff;
}

// Rounding to odd clears the bits in the mask `lost` and, if any was set, sets the next one up.
// A later rounding to fewer bits then gives what a single rounding of the original value would.
template <typename T, typename Mask>
TW_INLINE T round_to_odd(T bits, Mask lost) {
  return (bits | ((bits & lost) + lost)) & ~lost;
}

// A 32-bit integer to a float, or a 64-bit one to a double. Scalars only.
template <typename Float, typename Integer>
TW_INLINE Float integer_to_odd(Integer value) {
  static_assert(sizeof(Float) == sizeof(Integer));
  constexpr int kDigits = sizeof(Float) == 4 ? 24 : 53;
  constexpr bool kSigned = Integer(-1) < Integer(1);
  const Integer top = value >> kDigits, lost = (Integer{1} << (8 * sizeof(Integer) - kDigits)) - 1;
  const bool fits = top == 0 || (kSigned && top == Integer(-1));
  return static_cast<Float>(fits ? value : round_to_odd(value, lost));
}

// To 13 bits: enough for float16, and few enough for a subnormal float32 wherever bfloat16 has a value.
TW_INLINE float double_to_odd(double value) {
  const auto bits = bit_cast<unsigned long long>(value);
  return static_cast<float>(bit_cast<double>(round_to_odd(bits, (1ull << (52 - 13)) - 1)));
}

}  // namespace
}  // namespace tw::formats
