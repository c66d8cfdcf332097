// The loops that convert a run of adjacent elements. Compiled once for each instruction set.
#pragma once

#include "codecs.h"

#define TW_CONVERTER(name)                                                        \
  void name(const uint8_t* __restrict in, uint8_t* __restrict out, int64_t count, \
            [[maybe_unused]] const Terms& terms)

namespace tw::kernel {
namespace {

// The last group overlaps the one before it: a scalar tail would cost as much as a short run.
template <typename From, typename To, To (*kFunction)(From)>
TW_CONVERTER(apply) {
  constexpr int64_t kGroup = TW_VECTOR_BYTES;
  // The second group overlaps the first, so that the stores from there on are aligned.
  const int64_t skew = count > 4 * kGroup ? uintptr_t(out) % TW_VECTOR_BYTES / sizeof(To) : 0;
  for (int64_t next = -skew; count >= kGroup && next < count; next += kGroup) {
    const int64_t first = std::clamp<int64_t>(next, 0, count - kGroup);
#pragma GCC unroll 4
    for (int64_t i = 0; i < kGroup; ++i) store(out, first + i, kFunction(load<From>(in, first + i)));
  }
  for (int64_t i = 0; count < kGroup && i < count; ++i) store(out, i, kFunction(load<From>(in, i)));
}

// Applies a converter of real numbers to both parts of complex elements.
template <Converter kConverter>
TW_CONVERTER(on_parts) {
  kConverter(in, out, 2 * count, terms);
}

#if TW_VECTOR_BYTES > 16
// Compilers do not emit F16C's instructions without intrinsics.
TW_CONVERTER(decode_float16) {
  int64_t i = 0;
#if TW_VECTOR_BYTES == 64
  for (; i + 16 <= count; i += 16)
    store(out + 4 * i, 0, _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(in + 2 * i)));
#endif
#pragma GCC unroll 4
  for (; i + 8 <= count; i += 8) store(out + 4 * i, 0, _mm256_cvtph_ps(load<__m128i>(in + 2 * i)));
  for (; i < count; ++i) store(out, i, _cvtsh_ss(load<uint16_t>(in, i)));
}

TW_CONVERTER(encode_float16) {
  int64_t i = 0;
#if TW_VECTOR_BYTES == 64
  for (; i + 16 <= count; i += 16) {
    prefetch(in, 4 * i + 2048);
    store(out + 2 * i, 0, _mm512_maskz_cvtps_ph(0xffff, load<__m512>(in + 4 * i), 0));
  }
#endif
#pragma GCC unroll 4
  for (; i + 8 <= count; i += 8) store(out + 2 * i, 0, _mm256_cvtps_ph(load<__m256>(in + 4 * i), 0));
  for (; i < count; ++i) store<uint16_t>(out, i, _cvtss_sh(load<float>(in, i), 0));
}
#elif defined(__aarch64__)
// Every 64-bit Arm CPU has these instructions. They round, and keep a NaN's payload, as F16C's do.
TW_CONVERTER(decode_float16) {
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + 8 <= count; i += 8) {
    const auto halves = load<float16x8_t>(in + 2 * i);
    store(out + 4 * i, 0, vcvt_f32_f16(vget_low_f16(halves)));
    store(out + 4 * i, 1, vcvt_high_f32_f16(halves));
  }
  for (; i < count; ++i)
    store(out, i, vgetq_lane_f32(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(load<uint16_t>(in, i)))), 0));
}

TW_CONVERTER(encode_float16) {
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + 8 <= count; i += 8) {
    const float16x4_t low = vcvt_f16_f32(load<float32x4_t>(in + 4 * i, 0));
    store(out + 2 * i, 0, vcvt_high_f16_f32(low, load<float32x4_t>(in + 4 * i, 1)));
  }
  for (; i < count; ++i)
    store(out, i, vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(load<float>(in, i)))), 0));
}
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
TW_CONVERTER(conjugate) {
  for (int64_t i = 0; i < count; ++i) {
    store(out, 2 * i, load<Part>(in, 2 * i));
    store(out, 2 * i + 1, -load<Part>(in, 2 * i + 1));
  }
}

template <typename Part>
TW_CONVERTER(to_complex) {
  for (int64_t i = 0; i < count; ++i) {
    store(out, 2 * i, load<Part>(in, i));
    store(out, 2 * i + 1, Part{0});
  }
}

template <typename Part>
TW_CONVERTER(complex_to_bool) {
  for (int64_t i = 0; i < count; ++i)
    out[i] = int{load<Part>(in, 2 * i) != 0} | (load<Part>(in, 2 * i + 1) != 0);
}

// To the nearest whole number, ties to even.
TW_INLINE Floats rounded(Floats value) {
  const Floats sign = Floats(Bits(value) & 0x80000000), magic = Floats(Bits(sign) | Bits(splat(0x1p23f)));
  return Floats(Bits(value) ^ Bits(sign)) < 0x1p23f ? value + magic - magic : value;
}

// The Operation of a converter that only casts.
constexpr Operation kCastOnly = kOperations;

// Quotients are correctly rounded, so the bits are those of ONNX and of NumPy.
template <Operation kOperation, typename Out>
TW_INLINE Floats compute(Floats value, Floats shift, Floats scale, float factor) {
  if constexpr (kOperation == kDequantize) return (value - shift) * scale;
  if constexpr (kOperation == kQuantizeFloat) return value / scale;
  if constexpr (kOperation == kNormalize) return (value * factor - shift) / scale;
  if constexpr (kOperation == kQuantize && std::is_same_v<Out, Float32>)
    return rounded(clamped(value / scale, splat(-0x1p32f), splat(0x1p32f))) + shift;
  else if constexpr (kOperation == kQuantize)  // adding 1.5 * 2**23 rounds to a whole number
    return clamped(value / scale, Out::kLow - shift, Out::kHigh - shift) + 0x1.8p23f + (shift - 0x1.8p23f);
  return value;
}

template <typename In, Operation kOperation, typename Out, bool kEach, bool kStreams>
TW_INLINE void convert_group(const uint8_t* in, uint8_t* out, const void* shifts, const void* scales,
                             Floats shift, Floats scale, float factor) {
  decltype(Out::encode(shift)) results[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    // With this much arithmetic between loads, the CPU starts too few of them early enough.
    if (std::is_same_v<In, Float32> && i * TW_VECTOR_BYTES % 64 == 0)
      prefetch(in, 2048 + i * TW_VECTOR_BYTES);
    if (kStreams && !std::is_same_v<In, Float32> && i == 0) prefetch(in, 8192);
    if (kEach) shift = load<Floats>(shifts, i), scale = load<Floats>(scales, i);
    const Floats value = In::decode(load_lanes<typename In::Raw>(in + i * kLanes * sizeof(typename In::Raw)));
    results[i] = Out::encode(compute<kOperation, Out>(value, shift, scale, factor));
  }
  uint8_t bytes[4 * kLanes * sizeof(typename Out::Raw)];
  store_lanes<typename Out::Raw>(kStreams ? bytes : out, results);
  if constexpr (kStreams) stream_vectors<sizeof bytes>(bytes, out);
}

// Decodes, computes and encodes in float32 lanes. The last group overlaps the one before it,
// and a short run is padded, so that every element takes the same instructions.
template <typename In, Operation kOperation, typename Out, bool kEach = false>
TW_CONVERTER(through_floats) {
  constexpr int64_t kGroup = 4 * kLanes, kIn = sizeof(typename In::Raw), kOut = sizeof(typename Out::Raw);
  constexpr bool kComputes = kOperation != kCastOnly;
  const auto *shifts = static_cast<const float*>(terms.shift),
             *scales = static_cast<const float*>(terms.scale);
  const Floats shift = splat(kComputes ? *shifts : 0), scale = splat(kComputes ? *scales : 0);
  const float factor = kComputes ? static_cast<float>(terms.factor) : 0;
  if (count < kGroup) {
    Floats padded[4][4];
    for (int i = 0; i < 4; ++i) padded[0][i] = padded[1][i] = Floats{}, padded[2][i] = splat(1);
    __builtin_memcpy(padded[0], in, std::is_class_v<typename In::Raw> ? (count - 1) * kIn + 1 : count * kIn);
    if (kEach) __builtin_memcpy(padded[1], shifts, count * 4), __builtin_memcpy(padded[2], scales, count * 4);
    through_floats<In, kOperation, Out, kEach>(
        reinterpret_cast<uint8_t*>(padded[0]), reinterpret_cast<uint8_t*>(padded[3]), kGroup,
        kEach ? Terms{padded[1], padded[2], terms.factor, false} : Terms{shifts, scales, factor, false});
    __builtin_memcpy(out, padded[3], count * kOut);
    return;
  }
  if constexpr (kComputes)
    if (terms.streams) {
      for (int64_t i = 0; i < count; i += kGroup)
        convert_group<In, kOperation, Out, kEach, true>(in + i * kIn, out + i * kOut, shifts + kEach * i,
                                                        scales + kEach * i, shift, scale, factor);
      return;
    }
  const int64_t skew = count > 8 * kGroup ? uintptr_t(out) % TW_VECTOR_BYTES / kOut : 0;
  for (int64_t next = -skew; next < count; next += kGroup) {
    const int64_t i = std::clamp<int64_t>(next, 0, count - kGroup);
    convert_group<In, kOperation, Out, kEach, false>(in + i * kIn, out + i * kOut, shifts + kEach * i,
                                                     scales + kEach * i, shift, scale, factor);
  }
}

#if TW_VECTOR_BYTES > 16
// The three channels of at least kLanes pixels into three rows, with one load for all three.
template <int kApart>
void normalize_pixels(const uint8_t* in, uint8_t* out, int64_t count, int64_t pitch, const Terms* terms) {
  const float factor = static_cast<float>(terms->factor);
  Floats shifts[3], scales[3];
  for (int c = 0; c < 3; ++c)
    shifts[c] = splat(load<float>(terms[c].shift)), scales[c] = splat(load<float>(terms[c].scale));
  const auto convert = [&](int64_t i) {
    const Pixels<kApart, 3> pixels(in + i * kApart);
#pragma GCC unroll 3
    for (int c = 0; c < 3; ++c)
      store(out + c * pitch + i * 4, 0,
            compute<kNormalize, Float32>(to_floats(pixels.channel(c)), shifts[c], scales[c], factor));
  };
  convert(0);
  for (int64_t i = kLanes - uintptr_t(out) % TW_VECTOR_BYTES / 4; i < count - kLanes; i += kLanes) convert(i);
  convert(count - kLanes);
}
#endif

#ifdef TW_X86
// x86 converts NaN and what is too large to the smallest integer. A compiler's code to correct that is slow.
TW_INLINE Ints load_truncated(const uint8_t* in, float) {
  const Floats values = load<Floats>(in);
  return (Ints(TW_X86(cvttps_epi32)(values)) ^ (values >= 0x1p31f)) & (values == values);
}

TW_INLINE Ints load_truncated(const uint8_t* in, double) {
  using Doubles = VectorOf<double, kLanes / 2>::type;
  const auto half = [in](int i) {
    const Doubles values = load<Doubles>(in, i);
    return TW_X86(cvttpd_epi32)(
        TW_X86(min_pd)(Doubles(Register(values) & Register(values == values)), Doubles{} + 0x7fffffff));
  };
#if TW_VECTOR_BYTES == 64
  return Ints(_mm512_inserti64x4(_mm512_castsi256_si512(half(0)), half(1), 1));
#elif TW_VECTOR_BYTES == 32
  return Ints(_mm256_set_m128i(half(1), half(0)));
#else
  return Ints(_mm_unpacklo_epi64(half(0), half(1)));
#endif
}

template <typename Float, typename To>
TW_CONVERTER(truncate) {
  constexpr int64_t kGroup = 4 * kLanes;
  constexpr int32_t kLow = std::numeric_limits<To>::min(), kHigh = std::numeric_limits<To>::max();
  for (int64_t next = 0; count >= kGroup && next < count; next += kGroup) {
    const int64_t first = std::min(next, count - kGroup);
    Ints lanes[4];
    for (int i = 0; i < 4; ++i) {
      lanes[i] = load_truncated(in + (first + i * kLanes) * sizeof(Float), Float{});
      // The other types saturate as they are packed.
      if (std::is_same_v<To, uint16_t>) lanes[i] = lanes[i] > kLow ? lanes[i] : Ints{} + kLow;
      if (std::is_same_v<To, uint16_t>) lanes[i] = lanes[i] < kHigh ? lanes[i] : Ints{} + kHigh;
    }
    store_lanes<To>(out + first * sizeof(To), lanes);
  }
  for (int64_t i = 0; count < kGroup && i < count; ++i) store(out, i, saturate<To>(load<Float>(in, i)));
}
#endif

template <typename Format>
constexpr Converter kDecode = through_floats<Format, kCastOnly, Float32>;
template <typename Format>
constexpr Converter kEncode = through_floats<Float32, kCastOnly, Format>;

template <bool kEach>
TW_CONVERTER(normalize_doubles) {
  const auto *shifts = static_cast<const double*>(terms.shift),
             *scales = static_cast<const double*>(terms.scale);
  const double factor = terms.factor;
  for (int64_t i = 0; i < count; ++i)
    store(out, i, (load<double>(in, i) * factor - shifts[kEach * i]) / scales[kEach * i]);
}

}  // namespace
}  // namespace tw::kernel
