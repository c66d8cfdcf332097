#include "dtype.h"

namespace tw {
namespace {
DType table[kMaxDTypes];
int count = 0;
const DType* by_code[32][129];
}  // namespace

const DType& define_dtype(nb::handle object, uint8_t code, uint8_t bits, nb::handle numpy) {
  if (count == kMaxDTypes) fail("UnsupportedError", "the native dtype table is full");
  // The references are never dropped: views that outlive the module still point here.
  table[count] = {code, bits, count, object.inc_ref().ptr(), numpy.inc_ref().ptr()};
  by_code[code][bits] = &table[count];
  return table[count++];
}

const DType& dtype_of(nb::handle object) {
  for (int i = 0; i < count; ++i)
    if (table[i].object == object.ptr()) return table[i];
  fail("UnsupportedError", std::string("expected a tensorway.DType, got ") + nb::repr(object).c_str());
}

const DType* find_dtype(uint8_t code, uint8_t bits) {
  return code < 32 && bits <= 128 ? by_code[code][bits] : nullptr;
}

}  // namespace tw
