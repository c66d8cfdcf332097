// The loops that convert a run of adjacent elements. Compiled once for each instruction set.
#pragma once

#include "codecs.h"

#define TW_STEP(name)                                                             \
  void name(const uint8_t* __restrict in, uint8_t* __restrict out, int64_t count, \
            [[maybe_unused]] const Terms& terms)

namespace tw::kernel {
namespace {

template <typename From, typename To, To (*kFunction)(From)>
TW_STEP(apply) {
  for (int64_t i = 0; i < count; ++i) store(out, i, kFunction(load<From>(in, i)));
}

// A real step on each part of complex elements.
template <Step kStep>
TW_STEP(on_parts) {
  kStep(in, out, 2 * count, terms);
}

#if TW_VECTOR_BYTES > 16
// No compiler finds F16C's instructions by itself.
TW_STEP(decode_float16) {
  int64_t i = 0;
#if TW_VECTOR_BYTES == 64
  for (; i + 16 <= count; i += 16)
    store(out + 4 * i, 0, _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(in + 2 * i)));
#endif
  for (; i + 8 <= count; i += 8) store(out + 4 * i, 0, _mm256_cvtph_ps(load<__m128i>(in + 2 * i)));
  for (; i < count; ++i) store(out, i, _cvtsh_ss(load<uint16_t>(in, i)));
}

TW_STEP(encode_float16) {
  int64_t i = 0;
#if TW_VECTOR_BYTES == 64
  for (; i + 16 <= count; i += 16)
    store(out + 2 * i, 0, _mm512_maskz_cvtps_ph(0xffff, load<__m512>(in + 4 * i), 0));
#endif
  for (; i + 8 <= count; i += 8) store(out + 2 * i, 0, _mm256_cvtps_ph(load<__m256>(in + 4 * i), 0));
  for (; i < count; ++i) store<uint16_t>(out, i, _cvtss_sh(load<float>(in, i), 0));
}
#else
constexpr Step decode_float16 = apply<uint16_t, float, Float16::decode>;
constexpr Step encode_float16 = apply<float, uint16_t, Float16::encode>;
#endif

template <int kBits>
TW_INLINE uint8_t extend_sign(uint8_t raw) {
  constexpr uint8_t kSign = 1 << (kBits - 1);
  return (raw ^ kSign) - kSign;
}

template <int kBits>
TW_INLINE uint8_t low_bits(uint8_t raw) {
  return raw & ((1 << kBits) - 1);
}

// ml_dtypes 0.7 takes any high bit of a float4 byte for its sign.
TW_INLINE uint8_t float4_bits(uint8_t raw) { return raw > 15 ? (raw & 7) | 8 : raw; }

template <int kLow, int kHigh>
TW_INLINE uint8_t clamp(int8_t value) {
  return (value < kLow ? kLow : value > kHigh ? kHigh : value) & (kHigh - kLow);
}

template <typename T>
TW_INLINE T minus(T value) {
  return static_cast<T>(-value);
}

template <typename T>
TW_INLINE T swapped(T value) {
  if constexpr (sizeof(T) == 2) return __builtin_bswap16(value);
  if constexpr (sizeof(T) == 4) return __builtin_bswap32(value);
  if constexpr (sizeof(T) == 8) return __builtin_bswap64(value);
}

template <typename Part>
TW_STEP(conjugate) {
  for (int64_t i = 0; i < count; ++i) {
    store(out, 2 * i, load<Part>(in, 2 * i));
    store(out, 2 * i + 1, -load<Part>(in, 2 * i + 1));
  }
}

template <typename Part>
TW_STEP(to_complex) {
  for (int64_t i = 0; i < count; ++i) {
    store(out, 2 * i, load<Part>(in, i));
    store(out, 2 * i + 1, Part{0});
  }
}

template <typename Part>
TW_STEP(complex_to_bool) {
  for (int64_t i = 0; i < count; ++i)
    out[i] = (load<Part>(in, 2 * i) != 0) | (load<Part>(in, 2 * i + 1) != 0);
}

// Division, not multiplication by an inverse: the bits are then those of ONNX and of NumPy.
template <Operation kOperation, typename In, typename Out, bool kEach>
TW_STEP(math) {
  using Float = std::conditional_t<kOperation == kNormalizeDouble, double, float>;
  const auto* __restrict shifts = static_cast<const Float*>(terms.shift);
  const auto* __restrict scales = static_cast<const Float*>(terms.scale);
  const Float factor = static_cast<Float>(terms.factor), first_shift = shifts[0], first_scale = scales[0];
  for (int64_t i = 0; i < count; ++i) {
    const Float shift = kEach ? shifts[i] : first_shift, scale = kEach ? scales[i] : first_scale;
    Float value = static_cast<Float>(load<In>(in, i));
    if constexpr (kOperation == kDequantize) {
      value = (value - shift) * scale;
    } else if constexpr (kOperation == kQuantize) {
      value /= scale;
      value = __builtin_rintf(value == value ? value : 0) + shift;
    } else if constexpr (kOperation == kQuantizeFloat) {
      value /= scale;
    } else {
      value = (value * factor - shift) / scale;
    }
    store(out, i, convert<Out>(value));
  }
}

}  // namespace
}  // namespace tw::kernel
