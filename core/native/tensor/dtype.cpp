#include "tensor/dtype.h"

namespace tw {
namespace {

using namespace kernel;

DType table[kKinds];
int count = 0;
const DType* by_code[32][129];

Kind kind_of(uint8_t code, uint8_t bits) {
  const int order = __builtin_ctz(bits) - 3;  // 0 for one byte
  switch (code) {
    case kDLInt:
      return order >= 0 ? Kind(kInt8 + order) : bits == 4 ? kInt4 : kInt2;
    case kDLUInt:
      return order >= 0 ? Kind(kUInt8 + order) : bits == 4 ? kUInt4 : kUInt2;
    case kDLFloat:
      return bits == 16 ? kFloat16 : bits == 32 ? kFloat32 : kFloat64;
    case kDLComplex:
      return bits == 64 ? kComplex64 : kComplex128;
    case kDLBool:
      return kBool;
    case kDLBfloat:
      return kBFloat16;
    case kDLFloat8_e4m3fn:
      return kE4M3FN;
    case kDLFloat8_e4m3fnuz:
      return kE4M3FNUZ;
    case kDLFloat8_e5m2:
      return kE5M2;
    case kDLFloat8_e5m2fnuz:
      return kE5M2FNUZ;
    case kDLFloat8_e8m0fnu:
      return kE8M0;
    case kDLFloat4_e2m1fn:
      return kE2M1;
  }
  throw std::invalid_argument("the kernel does not know this dtype");
}

}  // namespace

DTypeSet::DTypeSet(nb::handle dtypes) {
  for (nb::handle dtype : dtypes) bits_ |= uint64_t{1} << read_dtype(dtype).index;
}

const DType& define_dtype(nb::handle object, uint8_t code, uint8_t bits, nb::handle numpy) {
  if (count == kKinds) fail("UnsupportedError", "the native dtype table is full");
  // The references are never dropped: views that outlive the module still point here.
  table[count] = {code, bits, kind_of(code, bits), count, object.inc_ref(), numpy.inc_ref()};
  by_code[code][bits] = &table[count];
  return table[count++];
}

const DType& read_dtype(nb::handle spelling) {
  // PyDict_GetItem takes an unhashable spelling for an absent one, which the callback then refuses.
  nb::object found = nb::borrow(PyDict_GetItem(dtype_spellings.ptr(), spelling.ptr()));
  if (!found) found = callback("dtype", spelling);
  for (int i = 0; i < count; ++i)
    if (table[i].object.is(found)) return table[i];
  fail("UnsupportedError", "{!r} is not one of tensorway's dtypes", spelling);
}

const DType* find_dtype(uint8_t code, uint8_t bits) {
  return code < 32 && bits <= 128 ? by_code[code][bits] : nullptr;
}

}  // namespace tw
