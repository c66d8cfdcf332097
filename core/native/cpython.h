// What every file needs from the interpreter: errors, calls and the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <string>
#include <thread>

#include "kernel/small_vector.h"

namespace nb = nanobind;

namespace tw {

using kernel::SmallVector;

// The module core/callbacks.py, which lists every Python function that native code calls.
// Like all our global references it is never freed, so that calls during shutdown still work.
inline nb::handle callbacks;

template <typename... Arguments>
nb::object callback(const char* name, Arguments&&... arguments) {
  return callbacks.attr(name)(std::forward<Arguments>(arguments)...);
}

inline nb::object error_class(const char* name) {
  return nb::module_::import_("tensorway.core.errors").attr(name);
}

// The arguments fill the pattern as in str.format.
template <typename... Arguments>
nb::object format(const char* pattern, Arguments&&... arguments) {
  return nb::str(pattern).attr("format")(std::forward<Arguments>(arguments)...);
}

// Raises the class of that name in core/errors.py, with a message made by `format`.
template <typename... Arguments>
[[noreturn, gnu::noinline, gnu::cold]] void fail(const char* error, const char* pattern,
                                                 Arguments... arguments) {
  PyErr_SetObject(error_class(error).ptr(), format(pattern, arguments...).ptr());
  throw nb::python_error();
}

// In a handler: raises the error again. One of ours gets the place where it arose before its message.
[[noreturn]] inline void rethrow_at(const nb::python_error& error, nb::handle place) {
  if (error.matches(error_class("TensorwayError"))) callback("located", error.value(), place);
  throw;
}

// Takes a new reference from the C API, or throws its error.
inline nb::object own(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object call(nb::handle function, nb::handle argument) {
  return own(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

// Null if the key is absent.
inline nb::handle lookup(nb::handle dict, nb::handle key) {
  PyObject* found = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!found && PyErr_Occurred()) throw nb::python_error();
  return found;
}

inline bool is_true(nb::handle object) {
  return object.is(Py_True) || (!object.is(Py_False) && nb::bool_(object));
}
inline nb::object or_none(nb::handle object) { return object ? nb::borrow(object) : nb::none(); }
inline nb::object or_null(nb::handle object) { return object.is_none() ? nb::object() : nb::borrow(object); }
inline nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

// Runs the body of a function that C calls directly. If it throws, this sets Python's error and gives false.
template <typename Body>
bool succeeds(Body body) {
  try {
    body();
    return true;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return false;
}

// Moves a C++ value into a new instance of its Python class, or of a subclass.
template <typename T>
nb::object box(nb::handle type, T&& value) {
  nb::object instance = nb::inst_alloc(type);
  new (nb::inst_ptr<T>(instance)) T(std::move(value));
  nb::inst_mark_ready(instance);
  return instance;
}

// Before 3.14, CPython ends a thread that asks for the GIL during shutdown by unwinding its stack,
// which aborts the process at the first destructor. Such a thread sleeps here until exit instead.
template <typename Step>
[[gnu::noinline]] void survive_shutdown(Step step) {
  struct Guard {
    bool unwinding = true;
    ~Guard() {
      while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } guard;
  step();
  guard.unwinding = false;
}

}  // namespace tw
