// Vectors of 32-bit lanes, and the few operations on them that compilers need intrinsics for.
// Compiled once for each instruction set.
#pragma once

#include "float_formats.h"

#if defined(__x86_64__) && TW_VECTOR_BYTES == 64
#define TW_X86(name) _mm512_##name
#elif defined(__x86_64__) && TW_VECTOR_BYTES == 32
#define TW_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define TW_X86(name) _mm_##name
#endif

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

template <typename T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};

constexpr int kLanes = TW_VECTOR_BYTES / 4;
using formats::Floats, formats::Ints, formats::Bits;
using Register = VectorOf<long long, kLanes / 2>::type;

TW_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
TW_INLINE Ints truncated(Floats values) { return __builtin_convertvector(values, Ints); }
TW_INLINE Floats splat(float value) { return value - Floats{}; }

// NaN counts as 0.
TW_INLINE Floats clamped(Floats values, Floats low, Floats high) {
  values = values == values ? values : Floats{};
#ifdef TW_X86
  return TW_X86(min_ps)(TW_X86(max_ps)(values, low), high);
#else
  values = values > low ? values : low;
  return values < high ? values : high;
#endif
}

// A pixel, of which only the first byte is read.
template <int kApart>
struct Spaced {
  uint8_t bytes[kApart];
};

#if TW_VECTOR_BYTES > 16
// kLanes pixels that lie kApart bytes apart. Nothing is read past the first kChannels bytes of the last.
template <int kApart, int kChannels>
class Pixels {
  // The first half of the pixels come from a load at the start, and the others from one that ends at the end.
  static constexpr int k = kApart, kSecondLoad = (kLanes - 1) * k + kChannels - TW_VECTOR_BYTES / 2;
  static constexpr int kLate = kLanes / 2 * k - kSecondLoad;  // where the second half starts in its load
  Register bytes_;                                            // four pixels in each 16 bytes
  Ints starts_;                                               // of each pixel, in its 16 bytes

 public:
  TW_INLINE explicit Pixels(const uint8_t* in) {
#if TW_VECTOR_BYTES == 64
    constexpr int b = 8 + kLate / 4;
    constexpr Ints kQuarters = {0, 1,     2,     3,     k,     k + 1,     k + 2,     k + 3,
                                b, b + 1, b + 2, b + 3, b + k, b + k + 1, b + k + 2, (b + k + 3) % 16};
    bytes_ =
        _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(in)), load<__m256i>(in + kSecondLoad), 1);
    if (k != 4) bytes_ = _mm512_permutexvar_epi32(Register(kQuarters), bytes_);
    starts_ = Ints{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3} * k +
              Ints{0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1} * (kLate % 4);
#else
    bytes_ = _mm256_set_m128i(load<__m128i>(in + kSecondLoad), load<__m128i>(in));
    starts_ = Ints{0, 1, 2, 3, 0, 1, 2, 3} * k + Ints{0, 0, 0, 0, 1, 1, 1, 1} * kLate;
#endif
  }

  TW_INLINE Ints channel(int index) const {
    return Ints(TW_X86(shuffle_epi8)(bytes_, Register(Bits(starts_ + index) | 0x80808000)));
  }
};

template <int kApart>
TW_INLINE Ints load_spaced(const uint8_t* in, Spaced<kApart>) {
  return Pixels<kApart, 1>(in).channel(0);
}
#endif

// Loads floats, or integers of up to 16 bits, one into each lane.
template <typename T>
TW_INLINE auto load_lanes(const uint8_t* in) {
  if constexpr (std::is_same_v<T, float>) {
    return load<Floats>(in);
  } else if constexpr (std::is_class_v<T>) {
    return load_spaced(in, T{});
  } else {
#if TW_VECTOR_BYTES > 16
    using Half = VectorOf<long long, kLanes / 4>::type;
    const auto bytes = [in] { return kLanes == 8 ? __m128i{load<long long>(in), 0} : load<__m128i>(in); };
    if constexpr (std::is_same_v<T, uint8_t>) return Ints(TW_X86(cvtepu8_epi32)(bytes()));
    if constexpr (std::is_same_v<T, int8_t>) return Ints(TW_X86(cvtepi8_epi32)(bytes()));
    if constexpr (std::is_same_v<T, uint16_t>) return Ints(TW_X86(cvtepu16_epi32)(load<Half>(in)));
    if constexpr (std::is_same_v<T, int16_t>) return Ints(TW_X86(cvtepi16_epi32)(load<Half>(in)));
#elif defined(TW_X86)
    __m128i packed = sizeof(T) == 1 ? _mm_cvtsi32_si128(load<int>(in)) : __m128i{load<long long>(in), 0};
    if (sizeof(T) == 1) packed = _mm_unpacklo_epi8(packed, packed);
    packed = _mm_unpacklo_epi16(packed, packed);
    constexpr int kSpare = 32 - 8 * sizeof(T);
    return std::is_signed_v<T> ? Ints(packed) >> kSpare : Ints(Bits(packed) >> kSpare);
#else
    return __builtin_convertvector(load<typename VectorOf<T, kLanes>::type>(in), Ints);
#endif
  }
}

// Stores four vectors as elements of type T, which must be able to hold their values.
template <typename T, typename Lanes>
TW_INLINE void store_lanes(uint8_t* out, const Lanes* lanes) {
  if constexpr (sizeof(T) == 4) {
    for (int i = 0; i < 4; ++i) store(out, i, lanes[i]);
  } else {
#ifdef TW_X86
    Register words[2];
    for (int i = 0; i < 2; ++i) {
      Ints a = lanes[2 * i], b = lanes[2 * i + 1];
      if (std::is_same_v<T, uint16_t>) a = a << 16 >> 16, b = b << 16 >> 16;  // the packing saturates
      words[i] = TW_X86(packs_epi32)(Register(a), Register(b));
    }
    if (std::is_same_v<T, int8_t>) words[0] = TW_X86(packs_epi16)(words[0], words[1]);
    if (std::is_same_v<T, uint8_t>) words[0] = TW_X86(packus_epi16)(words[0], words[1]);
    // x86 packs within 16-byte lanes, which leaves the parts out of order.
    for (int i = 0; i < int{sizeof(T)}; ++i) {
#if TW_VECTOR_BYTES == 64
      const Ints order = sizeof(T) == 1 ? Ints{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}
                                        : Ints{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
      words[i] = _mm512_permutexvar_epi32(Register(order), words[i]);
#elif TW_VECTOR_BYTES == 32
      const Ints order = sizeof(T) == 1 ? Ints{0, 4, 1, 5, 2, 6, 3, 7} : Ints{0, 1, 4, 5, 2, 3, 6, 7};
      words[i] = _mm256_permutevar8x32_epi32(words[i], Register(order));
#endif
      store(out, i, words[i]);
    }
#else
    for (int i = 0; i < 4; ++i)
      store(out, i, __builtin_convertvector(lanes[i], typename VectorOf<T, kLanes>::type));
#endif
  }
}

// The address may lie outside any memory.
TW_INLINE void prefetch(const uint8_t* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset));
}

// Writes whole, aligned vectors past the caches, where the CPU can: the old contents are then never fetched.
template <int kBytes>
TW_INLINE void stream_vectors(const uint8_t* from, uint8_t* to) {
  for (int i = 0; i < kBytes / TW_VECTOR_BYTES; ++i) {
#ifdef TW_X86
    TW_X86(stream_ps)(reinterpret_cast<float*>(to) + i * kLanes, load<Floats>(from, i));
#else
    store(to, i, load<Floats>(from, i));
#endif
  }
}

}  // namespace
}  // namespace tw::kernel
