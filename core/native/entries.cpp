#include "entries.h"

#include <algorithm>
#include <cstring>

#include "fast_path.h"
#include "replay.h"

namespace tw {
namespace {

enum { kValue, kTarget, kDType, kDevice, kLayout, kCopy, kWillNotWrite, kParameters };

// Never freed, so that they stay valid for calls made during shutdown.
PyObject *slow_convert, *slow_as_tensor, *slow_cast;
PyObject *parameter_names[kParameters], *tensor_target, *cast_verb;

// Names are compared by identity: the compiler interns them, and any other spelling takes the slow path.
bool read_arguments(PyObject* const* args, Py_ssize_t count, PyObject* names, PyObject** given) {
  if (count <= kTarget || count > kParameters) return false;
  given[kValue] = args[kValue], given[kTarget] = args[kTarget];
  if (count == 2 && !names) return true;
  std::copy_n(args, count, given);
  for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
    PyObject** name =
        std::find(parameter_names + count, std::end(parameter_names), PyTuple_GET_ITEM(names, i));
    if (name == std::end(parameter_names)) return false;
    given[name - parameter_names] = args[count + i];
  }
  return given[kDevice] == Py_None && PyBool_Check(given[kWillNotWrite]);
}

nb::object try_convert(PyObject* const* args, Py_ssize_t count, PyObject* names) {
  PyObject* given[kParameters] = {nullptr, nullptr, Py_None, Py_None, Py_None, Py_None, Py_False};
  if (!read_arguments(args, count, names, given)) return {};
  const bool will_not_write = given[kWillNotWrite] == Py_True;
  if (given[kDType] == Py_None && given[kLayout] == Py_None &&
      (given[kCopy] == Py_None || given[kCopy] == Py_False))
    if (nb::object shared = share_with(given[kValue], given[kTarget], will_not_write)) return shared;
  PyObject* request[] = {given[kTarget], given[kDType], given[kLayout], given[kCopy]};
  return will_not_write ? nb::object() : replay(given[kValue], Py_None, request);
}

nb::object try_as_tensor(PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return count == 1 && !names ? share_with(args[0], tensor_target, false) : nb::object();
}

nb::object try_cast(PyObject* const* args, Py_ssize_t count, PyObject* names) {
  if (count != 2 || names) return {};
  PyObject* request[] = {Py_None, args[1], cast_verb, Py_None};
  return replay(args[0], Py_None, request);
}

template <auto kAttempt, PyObject** kSlow>
PyObject* front(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return or_else([&] { return kAttempt(args, count, names); },
                 [&] { return PyObject_Vectorcall(*kSlow, args, count, names); });
}

// Puts a native entry point in front of a Python function, under that function's name and doc.
nb::object accelerate(nb::handle slow, const char* name, const char* doc) {
  const bool is_convert = !std::strcmp(name, "convert"), is_cast = !std::strcmp(name, "cast");
  (is_convert ? slow_convert : is_cast ? slow_cast : slow_as_tensor) = slow.inc_ref().ptr();
  const auto entry = is_convert ? front<try_convert, &slow_convert>
                     : is_cast  ? front<try_cast, &slow_cast>
                                : front<try_as_tensor, &slow_as_tensor>;
  auto* method =
      new PyMethodDef{strdup(name), reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)),
                      METH_FASTCALL | METH_KEYWORDS, strdup(doc)};
  return own(PyCFunction_NewEx(method, nullptr, nb::str("tensorway").ptr()));
}

}  // namespace

void bind_entries(nb::module_& module) {
  PyObject** name = parameter_names;
  for (const char* text : {"x", "target", "dtype", "device", "layout", "copy", "will_not_write"})
    *name++ = PyUnicode_InternFromString(text);
  tensor_target = PyUnicode_InternFromString("tensorway");
  cast_verb = PyUnicode_InternFromString("cast");
  module.def("accelerate", accelerate);
}

}  // namespace tw
