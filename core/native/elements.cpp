#include "elements.h"

#include <type_traits>

#include "layout.h"
#include "minifloat.h"

namespace tw {
namespace {

// A codec reads and writes one dtype. `Raw` is an element as stored.
struct Bool {
  using Raw = uint8_t;
  static constexpr auto kKind = Values::kUnsigned;
  static uint64_t read(Raw raw) { return raw != 0; }
  template <typename T>
  static Raw write(T value) { return value != 0; }
};

template <typename T, int kBits = 8 * sizeof(T)>
struct Integer {
  using Raw = T;
  static constexpr bool kSigned = std::is_signed_v<T>;
  static constexpr auto kKind = kSigned ? Values::kSigned : Values::kUnsigned;
  static constexpr uint64_t kMask = ~uint64_t{0} >> (64 - kBits);
  static constexpr uint64_t kMax = kMask >> kSigned;
  static constexpr int64_t kMin = kSigned ? ~kMax : 0;

  static auto read(Raw raw) {
    if constexpr (kSigned)
      return static_cast<int64_t>(static_cast<uint64_t>(raw) << (64 - kBits)) >> (64 - kBits);
    else
      return raw & kMask;
  }
  static Raw write(uint64_t value) { return static_cast<Raw>(value & kMask); }
  static Raw write(int64_t value) { return write(static_cast<uint64_t>(value)); }
  static Raw write(double value) {
    if (std::isnan(value)) return 0;
    if (value >= static_cast<double>(kMax)) return write(kMax);
    if (value <= static_cast<double>(kMin)) return write(kMin);
    return write(static_cast<std::conditional_t<kSigned, int64_t, uint64_t>>(value));
  }
};

template <typename T>
struct Float {
  using Raw = T;
  static constexpr auto kKind = Values::kReal;
  static double read(Raw raw) { return raw; }
  template <typename U>
  static Raw write(U value) { return static_cast<T>(value); }
};

// A double that narrows as the integer itself would: the bits that do not fit leave a sticky one.
double round_to_odd(uint64_t value) {
  if (value >> 53) value = (value & ~uint64_t{0x7ff}) | (value & 0x7ff ? 0x800 : 0);
  return static_cast<double>(value);
}

template <typename Format, typename T>
struct Narrow {
  using Raw = T;
  static constexpr auto kKind = Values::kReal;
  static double read(Raw raw) { return Format::decode(raw); }
  static Raw write(double value) { return static_cast<Raw>(Format::encode(value)); }
  static Raw write(uint64_t value) { return write(round_to_odd(value)); }
  static Raw write(int64_t value) {
    const auto bits = static_cast<uint64_t>(value);
    return write(value < 0 ? -round_to_odd(0 - bits) : round_to_odd(bits));
  }
};

// Calls `visit` with the codec of a real dtype, or of a complex dtype's parts.
template <typename Visit>
void with_codec(const DType& dtype, Visit visit) {
  const int bits = dtype.code == kDLComplex ? dtype.bits / 2 : dtype.bits;
  switch (dtype.code) {
    case kDLBool: return visit(Bool{});
    case kDLInt:
      switch (bits) {
        case 2: return visit(Integer<int8_t, 2>{});
        case 4: return visit(Integer<int8_t, 4>{});
        case 8: return visit(Integer<int8_t>{});
        case 16: return visit(Integer<int16_t>{});
        case 32: return visit(Integer<int32_t>{});
        default: return visit(Integer<int64_t>{});
      }
    case kDLUInt:
      switch (bits) {
        case 2: return visit(Integer<uint8_t, 2>{});
        case 4: return visit(Integer<uint8_t, 4>{});
        case 8: return visit(Integer<uint8_t>{});
        case 16: return visit(Integer<uint16_t>{});
        case 32: return visit(Integer<uint32_t>{});
        default: return visit(Integer<uint64_t>{});
      }
    case kDLFloat:
    case kDLComplex:
      switch (bits) {
        case 16: return visit(Narrow<Float16, uint16_t>{});
        case 32: return visit(Float<float>{});
        default: return visit(Float<double>{});
      }
    case kDLBfloat: return visit(Narrow<BFloat16, uint16_t>{});
    case kDLFloat8_e4m3fn: return visit(Narrow<E4M3FN, uint8_t>{});
    case kDLFloat8_e4m3fnuz: return visit(Narrow<E4M3FNUZ, uint8_t>{});
    case kDLFloat8_e5m2: return visit(Narrow<E5M2, uint8_t>{});
    case kDLFloat8_e5m2fnuz: return visit(Narrow<E5M2FNUZ, uint8_t>{});
    case kDLFloat8_e8m0fnu: return visit(Narrow<E8M0, uint8_t>{});
    case kDLFloat4_e2m1fn: return visit(Narrow<E2M1, uint8_t>{});
  }
}

template <typename Visit>
void with_values(Values& values, Visit visit) {
  if (values.kind == Values::kSigned) return visit(values.signed_);
  if (values.kind == Values::kUnsigned) return visit(values.unsigned_);
  visit(values.real);
}

}  // namespace

void resolve_encodings(const DType& dtype, uint32_t traits, void* raw, int count) {
  const int parts = dtype.code == kDLComplex ? 2 : 1;
  auto* bytes = static_cast<uint8_t*>(raw);
  if (traits & kByteSwapped) {
    const int64_t width = dtype.itemsize() / parts;
    for (int i = 0; i < count * parts; ++i) std::reverse(bytes + i * width, bytes + (i + 1) * width);
  }
  if (traits & kUnpacked) {
    // ml_dtypes 0.7 takes any high bit of a float4 byte for its sign, and ignores an integer's.
    const uint8_t mask = (1 << dtype.bits) - 1;
    const uint8_t sign = dtype.code == kDLFloat4_e2m1fn ? 0x8 : 0;
    for (int i = 0; i < count; ++i) bytes[i] = (bytes[i] & mask) | (bytes[i] & ~mask ? sign : 0);
  }
  if (!(traits & (kNegated | kConjugated))) return;
  const bool negated = traits & kNegated, conjugated = traits & kConjugated;
  with_codec(dtype, [&](auto codec) {
    using Codec = decltype(codec);
    auto* elements = static_cast<typename Codec::Raw*>(raw);
    for (int i = 0; i < count * parts; ++i) {
      if (negated == (conjugated && parts == 2 && i % 2)) continue;
      if constexpr (Codec::kKind == Values::kReal)
        elements[i] = Codec::write(-Codec::read(elements[i]));
      else
        elements[i] = Codec::write(0 - static_cast<uint64_t>(Codec::read(elements[i])));
    }
  });
}

void decode(const DType& dtype, const void* raw, int count, Values& values) {
  with_codec(dtype, [&](auto codec) {
    using Codec = decltype(codec);
    const auto* elements = static_cast<const typename Codec::Raw*>(raw);
    values.kind = Codec::kKind;
    if constexpr (Codec::kKind == Values::kSigned) {
      for (int i = 0; i < count; ++i) values.signed_[i] = Codec::read(elements[i]);
    } else if constexpr (Codec::kKind == Values::kUnsigned) {
      for (int i = 0; i < count; ++i) values.unsigned_[i] = Codec::read(elements[i]);
    } else if (dtype.code != kDLComplex) {
      for (int i = 0; i < count; ++i) values.real[i] = Codec::read(elements[i]);
    } else {
      values.kind = Values::kComplex;
      for (int i = 0; i < count; ++i) {
        values.real[i] = Codec::read(elements[2 * i]);
        values.imaginary[i] = Codec::read(elements[2 * i + 1]);
      }
    }
  });
}

void encode(const DType& dtype, Values& values, int count, void* raw) {
  const bool complex = values.kind == Values::kComplex;
  if (complex && dtype.code == kDLBool)
    for (int i = 0; i < count; ++i) values.real[i] = values.real[i] != 0 || values.imaginary[i] != 0;
  with_codec(dtype, [&](auto codec) {
    using Codec = decltype(codec);
    auto* elements = static_cast<typename Codec::Raw*>(raw);
    with_values(values, [&](const auto* from) {
      if constexpr (std::is_floating_point_v<typename Codec::Raw>) {
        if (dtype.code == kDLComplex) {
          for (int i = 0; i < count; ++i) {
            elements[2 * i] = Codec::write(from[i]);
            elements[2 * i + 1] = Codec::write(complex ? values.imaginary[i] : 0.0);
          }
          return;
        }
      }
      for (int i = 0; i < count; ++i) elements[i] = Codec::write(from[i]);
    });
  });
}

}  // namespace tw
