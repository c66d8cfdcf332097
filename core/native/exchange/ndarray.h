// NumPy arrays in both directions, through NumPy's C API: DLPack cannot describe half of them.
#pragma once

#include "tensor/view.h"

namespace tw {

void import_numpy();
void index_numpy_dtype(const DType& dtype);

nb::handle ndarray_type();
bool is_numpy_scalar(nb::handle object);
bool is_readonly_ndarray_at(nb::handle object, uintptr_t address);
// Whether this array, bytes or bytearray has memory of its own that only one reference leads to.
bool is_new_memory(PyObject* object);

View from_ndarray(nb::handle array);
nb::object to_ndarray(const View& view);

}  // namespace tw
