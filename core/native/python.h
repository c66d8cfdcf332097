// What every file needs from the interpreter: errors, calls and the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <string>
#include <thread>

namespace nb = nanobind;

namespace tw {

// Raises the class of that name in tensorway.core.errors.
[[noreturn]] inline void fail(const char* error, const std::string& message) {
  nb::object type = nb::module_::import_("tensorway.core.errors").attr(error);
  PyErr_SetString(type.ptr(), message.c_str());
  throw nb::python_error();
}

// Takes a new reference from the C API, or throws its error.
inline nb::object own(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object call(nb::handle function, nb::handle argument) {
  return own(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

// The body of a C function that tries a shortcut. The shortcut declines by giving null or by failing:
// `otherwise` then finds the cause and words it.
template <typename Attempt, typename Otherwise>
PyObject* or_else(Attempt attempt, Otherwise otherwise) {
  try {
    if (nb::object result = attempt()) return result.release().ptr();
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) return error.restore(), nullptr;
  } catch (const std::exception&) {
  }
  return otherwise();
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
