#include "exchange/ndarray.h"

#include <vector>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

namespace tw {
namespace {

std::vector<const DType*> by_number;

PyArrayObject* as_array(nb::handle object) { return reinterpret_cast<PyArrayObject*>(object.ptr()); }

}  // namespace

void import_numpy() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

void index_numpy_dtype(const DType& dtype) {
  const int number = reinterpret_cast<PyArray_Descr*>(dtype.numpy.ptr())->type_num;
  by_number.resize(std::max<size_t>({by_number.size(), number + size_t{1}, NPY_ULONGLONG + 1}));
  by_number[number] = &dtype;
  // NumPy numbers C's int, long and long long apart, though two of them are the same.
  if (PyTypeNum_ISINTEGER(number))
    for (int other = NPY_BYTE; other <= NPY_ULONGLONG; ++other)
      if (PyArray_EquivTypenums(number, other)) by_number[other] = &dtype;
}

nb::handle ndarray_type() { return reinterpret_cast<PyObject*>(&PyArray_Type); }

bool is_numpy_scalar(nb::handle object) { return PyArray_IsScalar(object.ptr(), Generic); }

bool is_readonly_ndarray_at(nb::handle object, uintptr_t address) {
  return PyArray_Check(object.ptr()) && !PyArray_ISWRITEABLE(as_array(object)) &&
         reinterpret_cast<uintptr_t>(PyArray_DATA(as_array(object))) == address;
}

bool is_new_memory(PyObject* link) {
  for (; link && Py_REFCNT(link) == 1; link = PyArray_BASE(as_array(link))) {
    if (!PyArray_Check(link)) return PyBytes_CheckExact(link) || PyByteArray_CheckExact(link);
    if (PyArray_CHKFLAGS(as_array(link), NPY_ARRAY_OWNDATA)) return true;
  }
  return false;
}

View from_ndarray(nb::handle object) {
  if (!PyArray_Check(object.ptr())) fail("ArgumentError", "expected a numpy.ndarray");
  PyArrayObject* array = as_array(object);
  const size_t number = PyArray_TYPE(array);
  View view;
  view.dtype = number < by_number.size() ? by_number[number] : nullptr;
  if (!view.dtype) fail("UnsupportedError", "{}", callback("why_no_tensor", object));
  if (view.dtype->sub_byte()) view.traits |= kUnpacked;
  if (PyArray_ISBYTESWAPPED(array) && view.dtype->bits > 8) view.traits |= kByteSwapped;
  view.axes.resize(PyArray_NDIM(array));
  for (int i = 0; i < PyArray_NDIM(array); ++i)
    view.axes[i] = {PyArray_DIM(array, i), PyArray_STRIDE(array, i)};
  view.address = reinterpret_cast<uintptr_t>(PyArray_DATA(array));
  view.readonly = !PyArray_ISWRITEABLE(array);
  view.settle(true);
  PyObject* base = object.ptr();
  while (base && PyArray_Check(base)) base = PyArray_BASE(as_array(base));
  if (!view.reuse(base)) view.hold(Claim(object));
  return view;
}

nb::object to_ndarray(const View& view) {
  if (!on_host(view.device) || (view.traits & kBitPacked))
    fail("ExchangeError", "an array can show neither device memory nor packed elements");
  if (view.traits & kScattered) fail("ExchangeError", "the frames' planes lie apart. Take split_yuv().");
  npy_intp shape[kMaxRank], strides[kMaxRank];
  for (size_t i = 0; i < view.axes.size(); ++i) {
    shape[i] = view.axes[i].length;
    strides[i] = view.axes[i].stride;
  }
  auto* descr = reinterpret_cast<PyArray_Descr*>(view.dtype->numpy.inc_ref().ptr());  // stolen below
  nb::object array = own(PyArray_NewFromDescr(&PyArray_Type, descr, static_cast<int>(view.axes.size()), shape,
                                              strides, reinterpret_cast<void*>(view.address),
                                              view.readonly ? 0 : NPY_ARRAY_WRITEABLE, nullptr));
  if (PyArray_SetBaseObject(as_array(array), view.storage.inc_ref().ptr()) < 0) throw nb::python_error();
  return array;
}

}  // namespace tw
