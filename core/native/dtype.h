// The native side of the dtype table, which core/dtypes.py fills at import.
#pragma once

#include <dlpack/dlpack.h>

#include "python.h"

namespace tw {

struct DType {
  uint8_t code;  // DLDataTypeCode
  uint8_t bits;
  int index;
  PyObject* object;  // the tensorway.DType
  PyObject* numpy;   // the numpy.dtype

  bool sub_byte() const { return bits < 8; }
  bool numpy_own() const { return bits >= 8 && code != kDLBfloat && code <= kDLBool; }  // without ml_dtypes
  int64_t itemsize() const { return (bits + 7) / 8; }
};

constexpr int kMaxDTypes = 64;

const DType& define_dtype(nb::handle object, uint8_t code, uint8_t bits, nb::handle numpy);
const DType& dtype_of(nb::handle object);
const DType* find_dtype(uint8_t code, uint8_t bits);

}  // namespace tw
