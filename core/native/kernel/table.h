// Fills the table of loops. Compiled once for each instruction set.
#pragma once

#include "moves.h"
#include "converters.h"

namespace tw::kernel {
namespace {

template <typename From, typename To>
constexpr Converter kCast = apply<From, To, convert<To, From>>;

// Wrapping does not depend on the target's sign, nor narrowing on the source's: such casts share a loop.
template <typename From, typename To>
constexpr Converter shared_cast() {
  if constexpr (std::is_same_v<From, Bool> && std::is_integral_v<To>)
    return kCast<From, std::make_unsigned_t<To>>;
  else if constexpr (std::is_integral_v<From> && std::is_same_v<To, Bool>)
    return kCast<std::make_unsigned_t<From>, To>;
  else if constexpr (!std::is_integral_v<From> || !std::is_integral_v<To>)
    return kCast<From, To>;
  else if constexpr (sizeof(To) <= sizeof(From))
    return kCast<std::make_unsigned_t<From>, std::make_unsigned_t<To>>;
  else
    return kCast<From, std::make_unsigned_t<To>>;
}

template <typename From, typename... To>
void add_casts_from(Converter* row) {
  ((*row++ = shared_cast<From, To>()), ...);
}

template <typename... Types>
void add_casts(Loops& loops) {
  int from = 0;
  (add_casts_from<Types, Types...>(loops.cast[from++]), ...);
}

template <typename Format>
void add_narrow_float(Loops& loops, Kind kind) {
  loops.cast[kind][kFloat32] = kDecode<Format>;
  loops.cast[kFloat32][kind] = kEncode<Format>;
}

template <int kBits>
void add_sub_byte(Loops& loops, Kind signed_kind, Kind unsigned_kind) {
  constexpr int kCodes = 1 << kBits;
  constexpr Converter kLowBits = apply<uint8_t, uint8_t, low_bits<kBits>>;
  loops.cast[signed_kind][kInt8] = apply<uint8_t, uint8_t, extend_sign<kBits>>;
  loops.cast[unsigned_kind][kInt8] = kLowBits;
  loops.clamp[signed_kind] = apply<int8_t, uint8_t, clamp<-kCodes / 2, kCodes / 2 - 1>>;
  loops.clamp[unsigned_kind] = apply<int8_t, uint8_t, clamp<0, kCodes - 1>>;
  for (Kind kind : {signed_kind, unsigned_kind}) {
    loops.cast[kInt8][kind] = loops.clear_high_bits[kind] = kLowBits;
    loops.unpack[kind] = move_packed<kBits, false>;
    loops.pack[kind] = move_packed<kBits, true>;
  }
}

template <typename Part, typename Bits, typename Other>
void add_complex(Loops& loops, Kind kind, Kind part, Kind other) {
  loops.cast[part][kind] = to_complex<Part>;
  loops.cast[kind][kBool] = complex_to_bool<Part>;
  loops.cast[kind][other] = on_parts<kCast<Part, Other>>;
  loops.negate[part] = apply<Part, Part, minus<Part>>;
  loops.negate[kind] = on_parts<apply<Part, Part, minus<Part>>>;
  loops.conjugate[kind] = conjugate<Part>;
  loops.swap_bytes[kind] = on_parts<apply<Bits, Bits, swapped<Bits>>>;
}

template <typename T>
void add_width(Loops& loops, Kind signed_kind, Kind unsigned_kind) {
  loops.negate[signed_kind] = loops.negate[unsigned_kind] = apply<T, T, minus<T>>;
  if constexpr (sizeof(T) > 1)
    for (int kind = 0; kind < kComplex64; ++kind)
      if (kWidth[kind] == sizeof(T)) loops.swap_bytes[kind] = apply<T, T, swapped<T>>;
}

template <Operation kOperation, typename In, typename Out>
void add_affine(Loops& loops, Kind kind) {
  loops.affine[kOperation][kind][false] = through_floats<In, kOperation, Out, false>;
  loops.affine[kOperation][kind][true] = through_floats<In, kOperation, Out, true>;
}

template <typename T>
void add_small_integer(Loops& loops, Kind kind) {
  loops.cast[kFloat32][kind] = kEncode<SmallInteger<T>>;
  loops.cast[kBFloat16][kind] = through_floats<BFloat16, kCastOnly, SmallInteger<T>>;
#ifdef TW_X86
  loops.cast[kFloat64][kind] = truncate<double, T>;
#endif
  add_affine<kDequantize, SmallInteger<T>, Float32>(loops, kind);
  add_affine<kQuantize, Float32, Quantized<T>>(loops, kind);
}

Loops make_loops(const char* name) {
  Loops loops{};
  loops.name = name;
  loops.choose_move = choose_move;
  loops.stream = stream;
  add_casts<Bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, float, double>(
      loops);
  add_narrow_float<BFloat16>(loops, kBFloat16);
  add_narrow_float<SmallFloat<formats::Name::kE4M3FN>>(loops, kE4M3FN);
  add_narrow_float<SmallFloat<formats::Name::kE4M3FNUZ>>(loops, kE4M3FNUZ);
  add_narrow_float<SmallFloat<formats::Name::kE5M2>>(loops, kE5M2);
  add_narrow_float<SmallFloat<formats::Name::kE5M2FNUZ>>(loops, kE5M2FNUZ);
  add_narrow_float<E8M0>(loops, kE8M0);
  add_narrow_float<SmallFloat<formats::Name::kE2M1>>(loops, kE2M1);
  add_sub_byte<4>(loops, kInt4, kUInt4);
  add_sub_byte<2>(loops, kInt2, kUInt2);
  loops.unpack[kE2M1] = loops.unpack[kInt4];
  loops.pack[kE2M1] = loops.pack[kInt4];
  loops.clear_high_bits[kE2M1] = apply<uint8_t, uint8_t, formats::float4_code>;
  add_complex<float, uint32_t, double>(loops, kComplex64, kFloat32, kComplex128);
  add_complex<double, uint64_t, float>(loops, kComplex128, kFloat64, kComplex64);
  add_width<uint8_t>(loops, kInt8, kUInt8);
  add_width<uint16_t>(loops, kInt16, kUInt16);
  add_width<uint32_t>(loops, kInt32, kUInt32);
  add_width<uint64_t>(loops, kInt64, kUInt64);

  loops.to_odd[kInt32] = apply<int32_t, float, formats::integer_to_odd<float, int32_t>>;
  loops.to_odd[kUInt32] = apply<uint32_t, float, formats::integer_to_odd<float, uint32_t>>;
  loops.to_odd[kInt64] = apply<int64_t, double, formats::integer_to_odd<double, int64_t>>;
  loops.to_odd[kUInt64] = apply<uint64_t, double, formats::integer_to_odd<double, uint64_t>>;
  loops.to_odd[kFloat64] = apply<double, float, formats::double_to_odd>;

  // The common sources and destinations get one loop for both the cast and the arithmetic.
  loops.cast[kInt32][kBFloat16] = through_floats<OddInt32, kCastOnly, BFloat16>;
  add_small_integer<int8_t>(loops, kInt8);
  add_small_integer<uint8_t>(loops, kUInt8);
  add_small_integer<int16_t>(loops, kInt16);
  add_small_integer<uint16_t>(loops, kUInt16);
  add_affine<kNormalize, SmallInteger<uint8_t>, Float32>(loops, kUInt8);
  add_affine<kNormalize, Float32, Float32>(loops, kFloat32);
  add_affine<kDequantize, Float32, Float32>(loops, kFloat32);
  add_affine<kQuantize, Float32, Float32>(loops, kFloat32);
  add_affine<kQuantizeFloat, Float32, Float32>(loops, kFloat32);
  loops.affine[kNormalizeDouble][kFloat64][false] = normalize_doubles<false>;
  loops.affine[kNormalizeDouble][kFloat64][true] = normalize_doubles<true>;
#ifdef TW_X86
  loops.cast[kFloat32][kInt32] = truncate<float, int32_t>;
  loops.cast[kFloat64][kInt32] = truncate<double, int32_t>;
#endif
#if TW_VECTOR_BYTES > 16 || defined(__aarch64__)
  loops.cast[kFloat16][kFloat32] = decode_float16;
  loops.cast[kFloat32][kFloat16] = encode_float16;
#else
  add_narrow_float<SmallFloat<formats::Name::kFloat16>>(loops, kFloat16);
#endif
#if TW_VECTOR_BYTES > 16
  loops.normalize_channel[3] = through_floats<Channel<3>, kNormalize, Float32>;
  loops.normalize_channel[4] = through_floats<Channel<4>, kNormalize, Float32>;
  loops.normalize_pixels[3] = normalize_pixels<3>;
  loops.normalize_pixels[4] = normalize_pixels<4>;
#endif
  return loops;
}

}  // namespace
}  // namespace tw::kernel
