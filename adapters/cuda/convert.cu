// Every copy, cast, quantization and normalization on a GPU, with the results of the host's kernel.
// kernel.py fills Job, and the macros that make a variant:
//   TW_SOURCE, TW_DESTINATION       dtypes, by ONNX's numbers; a source of 0 writes zeros
//   TW_FLAGS                        Flags
//   TW_FIRST, TW_SECOND, TW_THIRD   Operations
//   TW_LOOPS                        the number of loops
//   TW_GROUP                        the elements that a thread takes from the innermost loop: 1 or 4

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned;
using u8 = unsigned char;

#define TW_INLINE __device__ __forceinline__

#include "float_formats.h"  // from core/native/kernel

namespace formats = tw::formats;

// NVRTC 13 unrolls too little unless values derived from the macros are constexpr. The tests build this
// file once for the host, with variables in place of the macros, and define these two differently.
#ifndef TW_FIXED
#define TW_FIXED constexpr
#define TW_CAPACITY TW_LOOPS
#endif

enum Flag { kPacked = 1, kUnpacked = 2, kSwapped = 4, kNegated = 8, kConjugated = 16 };
enum { kToPacked = 32, kUnaligned = 64, kWideIndex = 128, kTermsVary = 256 };
enum Operation { kNone, kNormalize, kNormalizeDouble, kDequantize, kQuantize, kQuantizeFloat };

enum { kOperands = 5 };  // the source, the destination, and a channel for each operation

struct Job {
  const u8* source;
  u8* destination;
  struct {
    const void *shifts, *scales;
  } terms[3];
  double factor;
  i64 count;
  i64 start[kOperands];
  struct {
    i64 length, step[kOperands];
  } loops[TW_CAPACITY];  // innermost first
};

enum Family { kBool, kSigned, kUnsigned, kFloat, kDouble, kSmallFloat, kBFloat16, kE8M0 };

struct Format {
  Family family;
  int bits;  // of one part
  int parts = 1;

  TW_INLINE constexpr int part_bytes() const { return (bits + 7) / 8; }
  TW_INLINE constexpr int bytes() const { return part_bytes() * parts; }
  TW_INLINE constexpr u64 mask() const { return ~0ull >> (64 - bits); }
};

TW_INLINE constexpr Format format_of(int onnx) {
  switch (onnx) {
    case 1:
      return {kFloat, 32};
    case 2:
      return {kUnsigned, 8};
    case 3:
      return {kSigned, 8};
    case 4:
      return {kUnsigned, 16};
    case 5:
      return {kSigned, 16};
    case 6:
      return {kSigned, 32};
    case 7:
      return {kSigned, 64};
    case 11:
      return {kDouble, 64};
    case 12:
      return {kUnsigned, 32};
    case 13:
      return {kUnsigned, 64};
    case 14:
      return {kFloat, 32, 2};
    case 15:
      return {kDouble, 64, 2};
    case 16:
      return {kBFloat16, 16};
    case 21:
      return {kUnsigned, 4};
    case 22:
      return {kSigned, 4};
    case 24:
      return {kE8M0, 8};
    case 25:
      return {kUnsigned, 2};
    case 26:
      return {kSigned, 2};
    default:
      const int bits = formats::small_float(formats::Name(onnx)).bits;
      return bits ? Format{kSmallFloat, bits} : Format{kBool, 8};
  }
}

enum Side { kFrom, kTo };
#define TW_FORMAT(side) format_of(side == kFrom ? TW_SOURCE : TW_DESTINATION)
// Code for small floats is compiled for every dtype. Where it is unused, float16 keeps it valid.
#define TW_SMALL_FLOAT(side)                                 \
  formats::small_float(TW_FORMAT(side).family != kSmallFloat \
                           ? formats::Name::kFloat16         \
                           : formats::Name(side == kFrom ? TW_SOURCE : TW_DESTINATION))

// Numbers

// One of the three fields holds the value, exactly.
struct Number {
  Family family;  // kSigned, kUnsigned, kFloat or kDouble
  u64 integer;
  float single;
  double wide;
  bool small;  // whether it is an integer that a float holds exactly

  TW_INLINE static Number of(float value) { return {kFloat, 0, value, 0, false}; }
  TW_INLINE static Number of(double value) { return {kDouble, 0, 0, value, false}; }

  TW_INLINE bool is_integer() const { return family == kSigned || family == kUnsigned; }

  template <typename Float>
  TW_INLINE Float as() const {
    if (!is_integer()) return family == kFloat ? Float(single) : Float(wide);
    return small ? Float(int(integer)) : family == kSigned ? Float(i64(integer)) : Float(integer);
  }

  TW_INLINE bool is_zero() const {
    return is_integer() ? !integer : family == kFloat ? single == 0 : wide == 0;
  }

  // A float that rounds to a narrower format as the value itself would.
  TW_INLINE float to_odd() const {
    if (family == kFloat || small) return as<float>();
    return formats::double_to_odd(family == kDouble   ? wide
                                  : family == kSigned ? formats::integer_to_odd<double>(i64(integer))
                                                      : formats::integer_to_odd<double>(integer));
  }
};

TW_INLINE Number decode(u64 raw) {
  TW_FIXED Format f = TW_FORMAT(kFrom);
  TW_FIXED formats::SmallFloat small_float = TW_SMALL_FLOAT(kFrom);
  const int spare = 64 - f.bits;
  switch (f.family) {
    case kBool:
      return {kUnsigned, raw != 0, 0, 0, true};
    case kSigned:
      return {kSigned, u64(i64(raw << spare) >> spare), 0, 0, f.bits <= 16};
    case kUnsigned:
      return {kUnsigned, raw, 0, 0, f.bits <= 16};
    case kFloat:
      return Number::of(__uint_as_float(u32(raw)));
    case kDouble:
      return Number::of(__longlong_as_double(raw));
    case kBFloat16:
      return Number::of(formats::decode_bfloat16(int(raw)));
    case kE8M0:
      return Number::of(formats::decode_e8m0(int(raw)));
    default:
      return Number::of(formats::decode_small_float(small_float, int(raw)));
  }
}

TW_INLINE Number negated(Number n) {
  TW_FIXED Format f = TW_FORMAT(kFrom);
  if (n.is_integer()) return decode((0 - n.integer) & f.mask());
  return n.family == kFloat ? Number::of(-n.single) : Number::of(-n.wide);
}

// Toward zero, saturating; NaN gives 0.
template <typename Float>
TW_INLINE u64 saturate(Float value) {
  TW_FIXED Format f = TW_FORMAT(kTo);
  const bool is_signed = f.family == kSigned;
  const u64 high = f.mask() >> is_signed;
  const Float past = Float(high / 2 + 1) * 2;
  if (value != value) return 0;
  if (value >= past) return high;
  if (value <= (is_signed ? -past : 0)) return is_signed ? ~high : 0;
  return f.bits < 32 ? u64(i64(int(value))) : is_signed ? u64(i64(value)) : u64(value);
}

TW_INLINE u64 encode(Number n) {
  TW_FIXED Format f = TW_FORMAT(kTo);
  TW_FIXED formats::SmallFloat small_float = TW_SMALL_FLOAT(kTo);
  switch (f.family) {
    case kBool:
      return !n.is_zero();
    case kFloat:
      return __float_as_uint(n.as<float>());
    case kDouble:
      return __double_as_longlong(n.as<double>());
    case kBFloat16:
      return formats::encode_bfloat16(n.to_odd()) & 0xffff;
    case kE8M0:
      return formats::encode_e8m0(n.to_odd());
    case kSmallFloat:
      return formats::encode_small_float(small_float, n.to_odd());
    default:
      return f.mask() & (n.is_integer()       ? n.integer
                         : n.family == kFloat ? saturate(n.single)
                                              : saturate(n.wide));
  }
}

template <typename Index>
TW_INLINE Number compute(int operation, Number n, const Job& job, int which, Index channel) {
  const void *shifts = job.terms[which].shifts, *scales = job.terms[which].scales;
  if (operation == kNormalizeDouble)
    return Number::of((n.as<double>() * job.factor - static_cast<const double*>(shifts)[channel]) /
                      static_cast<const double*>(scales)[channel]);
  const float value = n.as<float>(), shift = static_cast<const float*>(shifts)[channel],
              scale = static_cast<const float*>(scales)[channel];
  if (operation == kNormalize) return Number::of((value * float(job.factor) - shift) / scale);
  if (operation == kDequantize) return Number::of((value - shift) * scale);
  const float quotient = value / scale;
  if (operation == kQuantizeFloat) return Number::of(quotient);
  return Number::of((quotient == quotient ? rintf(quotient) : 0.0f) + shift);
}

// Memory

struct Element {
  u64 part[2];
};

TW_INLINE u64 load_part(const u8* at) {
  TW_FIXED int bytes = TW_FORMAT(kFrom).part_bytes();
  if (TW_FLAGS & (kUnaligned | kSwapped)) {
    u64 raw = 0;
#pragma unroll
    for (int i = 0; i < bytes; ++i) raw |= u64(at[TW_FLAGS & kSwapped ? bytes - 1 - i : i]) << 8 * i;
    return raw;
  }
  if (bytes == 1) return *at;
  if (bytes == 2) return *reinterpret_cast<const unsigned short*>(at);
  return bytes == 4 ? *reinterpret_cast<const u32*>(at) : *reinterpret_cast<const u64*>(at);
}

TW_INLINE void store_aligned(u8* at, int bytes, u64 raw) {
  if (bytes == 1) *at = u8(raw);
  if (bytes == 2) *reinterpret_cast<unsigned short*>(at) = static_cast<unsigned short>(raw);
  if (bytes == 4) *reinterpret_cast<u32*>(at) = u32(raw);
  if (bytes == 8) *reinterpret_cast<u64*>(at) = raw;
}

TW_INLINE void store_part(u8* at, u64 raw) {
  TW_FIXED int bytes = TW_FORMAT(kTo).part_bytes();
  if (!(TW_FLAGS & kUnaligned)) return store_aligned(at, bytes, raw);
#pragma unroll
  for (int i = 0; i < bytes; ++i) at[i] = u8(raw >> 8 * i);
}

// The offset of a packed element counts elements.
TW_INLINE Element load(const u8* base, i64 offset) {
  TW_FIXED Format f = TW_FORMAT(kFrom);
  if (TW_FLAGS & kPacked) return {{u64(base[offset * f.bits >> 3] >> (offset * f.bits & 7)) & f.mask(), 0}};
  Element element{{load_part(base + offset), 0}};
  if (f.parts == 2) element.part[1] = load_part(base + offset + f.part_bytes());
  if (TW_FLAGS & kUnpacked && f.family == kSmallFloat)
    element.part[0] = formats::float4_code(u8(element.part[0]));
  if (TW_FLAGS & kUnpacked) element.part[0] &= f.mask();
  return element;
}

TW_INLINE void store(u8* base, i64 offset, Element element) {
  TW_FIXED Format f = TW_FORMAT(kTo);
  if (TW_FLAGS & kToPacked) {  // other threads write the rest of the byte
    const u64 address = reinterpret_cast<u64>(base + (offset * f.bits >> 3));
    const int shift = int(address % 4 * 8 + (offset * f.bits & 7));
    u32* word = reinterpret_cast<u32*>(address & ~3ull);
    atomicAnd(word, ~(u32(f.mask()) << shift));
    atomicOr(word, u32(element.part[0]) << shift);
    return;
  }
  store_part(base + offset, element.part[0]);
  if (f.parts == 2) store_part(base + offset + f.part_bytes(), element.part[1]);
}

struct alignas(16) Line {
  u64 half[2];
};

// Four adjacent elements, in stores of up to 16 bytes.
TW_INLINE void store_group(u8* at, const Element (&elements)[4]) {
  TW_FIXED Format f = TW_FORMAT(kTo);
  u64 words[8] = {};
#pragma unroll
  for (int i = 0; i < 4 * f.parts; ++i) {
    const int byte = i * f.part_bytes();
    words[byte / 8] |= elements[i / f.parts].part[i % f.parts] << byte % 8 * 8;
  }
  if (f.bytes() < 4) return store_aligned(at, 4 * f.bytes(), words[0]);
#pragma unroll
  for (int i = 0; i < f.bytes() / 4; ++i) reinterpret_cast<Line*>(at)[i] = {{words[2 * i], words[2 * i + 1]}};
}

// The kernel

template <typename Index>
TW_INLINE Element convert(const Job& job, const Index (&at)[kOperands]) {
  if (!TW_SOURCE) return {};
  TW_FIXED Format from = TW_FORMAT(kFrom), to = TW_FORMAT(kTo);
  const Element raw = load(job.source, at[0]);
  TW_FIXED bool changes = TW_FLAGS & (kNegated | kConjugated) || TW_FIRST || to.family == kBool;
  if (TW_SOURCE == TW_DESTINATION && !changes) return raw;
  Number real = decode(raw.part[0]), imaginary = decode(raw.part[1]);
  if (TW_FLAGS & kNegated) real = negated(real), imaginary = negated(imaginary);
  if (TW_FLAGS & kConjugated) imaginary = negated(imaginary);
  if (TW_FIRST) real = compute(TW_FIRST, real, job, 0, at[2]);
  if (TW_SECOND) real = compute(TW_SECOND, real, job, 1, at[3]);
  if (TW_THIRD) real = compute(TW_THIRD, real, job, 2, at[4]);
  if (from.parts == 1) return {{encode(real), 0}};
  if (to.parts == 1) return {{encode(real) | encode(imaginary), 0}};  // to bool
  return {{encode(real), encode(imaginary)}};
}

template <typename Index, typename Count>
TW_INLINE void run(const Job& job) {
  const Count stride = Count(gridDim.x) * blockDim.x;
  for (Count item = Count(blockIdx.x) * blockDim.x + threadIdx.x; item < Count(job.count); item += stride) {
    Index at[kOperands];
#pragma unroll
    for (int k = 0; k < kOperands; ++k) at[k] = Index(job.start[k]);
    Count rest = item;
#pragma unroll
    for (int i = 0; i < TW_LOOPS; ++i) {
      const Count length = Count(job.loops[i].length), outer = i + 1 < TW_LOOPS ? rest / length : 0;
      const Index index = Index(rest - outer * length) * (i ? 1 : TW_GROUP);
#pragma unroll
      for (int k = 0; k < kOperands; ++k) at[k] += index * Index(job.loops[i].step[k]);
      rest = outer;
    }
    const Index first = at[1];
    Element elements[4];
#pragma unroll
    for (int i = 0; i < TW_GROUP; ++i) {
      elements[i] = convert(job, at);
#pragma unroll
      for (int k = 0; k < (TW_FLAGS & kTermsVary ? kOperands : 2); ++k) at[k] += Index(job.loops[0].step[k]);
    }
    if (TW_GROUP == 1)
      store(job.destination, first, elements[0]);
    else
      store_group(job.destination + first, elements);
  }
}

extern "C" __global__ void TW_NAME(const Job job) {
  // A GPU divides 64-bit integers several times as slowly.
  if (TW_FLAGS & kWideIndex)
    run<i64, u64>(job);
  else
    run<int, u32>(job);
}
