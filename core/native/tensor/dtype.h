// The native side of the dtype table, which core/types/dtypes.py fills at import.
#pragma once

#include <dlpack/dlpack.h>

#include "cpython.h"
#include "kernel/loops.h"

namespace tw {

struct DType {
  uint8_t code;  // DLDataTypeCode
  uint8_t bits;
  kernel::Kind kind;
  int index;
  nb::handle object;  // the tensorway.DType
  nb::handle numpy;   // the numpy.dtype

  bool sub_byte() const { return bits < 8; }
  bool numpy_own() const { return bits >= 8 && code != kDLBfloat && code <= kDLBool; }  // without ml_dtypes
  bool is_integer() const { return code == kDLInt || code == kDLUInt; }
  bool is_complex() const { return code == kDLComplex; }
  bool is_float() const { return !is_integer() && !is_complex() && code != kDLBool; }
  int64_t itemsize() const { return (bits + 7) / 8; }
};

class DTypeSet {
 public:
  DTypeSet() = default;
  explicit DTypeSet(nb::handle dtypes);
  bool has(const DType& dtype) const { return bits_ >> dtype.index & 1; }

 private:
  uint64_t bits_ = 0;
};

// The dict from a dtype's usual spellings to the tensorway.DType.
inline nb::handle dtype_spellings;

const DType& define_dtype(nb::handle object, uint8_t code, uint8_t bits, nb::handle numpy);
// From anything that tensorway.dtype takes.
const DType& read_dtype(nb::handle spelling);
const DType* find_dtype(uint8_t code, uint8_t bits);

}  // namespace tw
