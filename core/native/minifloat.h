// Floats narrower than float32, to and from double.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace tw {

template <typename To, typename From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline double power_of_two(int exponent) { return bit_cast<double>(uint64_t(exponent + 1023) << 52); }

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// What a format does with its top codes and with negative zero.
enum class Special {
  kIeee,        // the top exponent is infinity and NaN
  kTopNaN,      // no infinity; all ones is NaN
  kZeroNaN,     // no infinity; negative zero's code is NaN
  kFiniteOnly,  // no NaN either: it becomes zero
};

template <int kExponent, int kMantissa, int kBias, Special kSpecial>
struct Minifloat {
  static constexpr uint32_t kSign = 1u << (kExponent + kMantissa);
  static constexpr uint32_t kInfinity = kSign - (1u << kMantissa);
  static constexpr uint32_t kLargest = kSpecial == Special::kIeee     ? kInfinity - 1
                                       : kSpecial == Special::kTopNaN ? kSign - 2
                                                                      : kSign - 1;
  // 8 bits and fewer saturate, as in ONNX's Cast.
  static constexpr uint32_t kOverflow = kSign > 0x80 ? kInfinity : kLargest;

  static double decode(uint32_t bits) {
    const uint32_t magnitude = bits & (kSign - 1);
    double value;
    if (kSpecial == Special::kZeroNaN && bits == kSign) return kNaN;
    if (magnitude > kLargest)
      value = kSpecial == Special::kIeee && magnitude == kInfinity ? HUGE_VAL : kNaN;
    else if (magnitude >> kMantissa)
      value = bit_cast<double>((uint64_t{magnitude} << (52 - kMantissa)) + (uint64_t{1023 - kBias} << 52));
    else
      value = magnitude * power_of_two(1 - kBias - kMantissa);
    return bit_cast<double>(bit_cast<uint64_t>(value) | uint64_t{(bits & kSign) != 0} << 63);
  }

  // Nearest, ties to even, in integers so that the rounding mode of the CPU does not matter.
  static uint32_t encode(double value) {
    const uint64_t bits = bit_cast<uint64_t>(value);
    const uint32_t sign = bits >> 63 ? kSign : 0;
    if (std::isnan(value)) {
      if (kSpecial == Special::kIeee) return sign | kInfinity | 1u << (kMantissa - 1);
      if (kSpecial == Special::kTopNaN) return sign | (kSign - 1);
      return kSpecial == Special::kZeroNaN ? kSign : 0;
    }
    const int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1023 + kBias;
    const uint64_t significand = (bits & ((uint64_t{1} << 52) - 1)) | uint64_t{1} << 52;
    const int shift = std::min(52 - kMantissa + std::max(1 - exponent, 0), 63);
    const uint64_t rounded = (significand + (uint64_t{1} << (shift - 1)) - 1 + (significand >> shift & 1)) >> shift;
    // The significand's leading one, and any carry out of it, add to the exponent.
    const uint64_t code = rounded + (uint64_t(std::max(exponent - 1, 0)) << kMantissa);
    const uint32_t magnitude = code > kLargest ? kOverflow : static_cast<uint32_t>(code);
    return kSpecial == Special::kZeroNaN && !magnitude ? 0 : sign | magnitude;
  }
};

using Float16 = Minifloat<5, 10, 15, Special::kIeee>;
using BFloat16 = Minifloat<8, 7, 127, Special::kIeee>;
using E5M2 = Minifloat<5, 2, 15, Special::kIeee>;
using E4M3FN = Minifloat<4, 3, 7, Special::kTopNaN>;
using E4M3FNUZ = Minifloat<4, 3, 8, Special::kZeroNaN>;
using E5M2FNUZ = Minifloat<5, 2, 16, Special::kZeroNaN>;
using E2M1 = Minifloat<2, 1, 1, Special::kFiniteOnly>;

// Powers of two only: no sign, no zero and no mantissa.
struct E8M0 {
  static double decode(uint32_t bits) { return bits == 0xff ? kNaN : power_of_two(static_cast<int>(bits) - 127); }

  static uint32_t encode(double value) {
    if (!(value >= 0)) return 0xff;
    // A tie lies between significands 1 and 2, so the even one is the upper.
    const auto exponent = static_cast<int>((bit_cast<uint64_t>(std::fabs(value)) + (uint64_t{1} << 51)) >> 52);
    return std::clamp(exponent - 1023 + 127, 0, 0xfe);
  }
};

}  // namespace tw
