#include "fast_path.h"

#include <cstring>
#include <optional>

#include "dlpack.h"
#include "ndarray.h"

using namespace nb::literals;

namespace tw {
namespace {

// Never freed, so that they stay valid for calls made during shutdown.
PyObject* importers;  // exact type -> Importer
PyObject* exporters;  // target name -> Exporter
PyObject* slow_convert;
PyObject* slow_as_tensor;
PyObject *dtype_name, *copy_name, *will_not_write_name, *device_name, *layout_name, *tensor_target;

bool holds(nb::handle predicate, nb::handle value) { return !call(predicate, value).is(Py_False); }

bool any_holds(const nb::tuple& predicates, nb::handle value) {
  for (nb::handle predicate : predicates)
    if (holds(predicate, value)) return true;
  return false;
}

nb::object keeper_of(const Exporter& exporter, nb::handle value) {
  return exporter.keeper.is_none() ? nb::borrow(value) : call(exporter.keeper, value);
}

View read_dlpack(const Importer& importer, nb::handle value, nb::handle keeper) {
  if (importer.route.kind == Route::kCapsule) return from_capsule(importer.route.pipe(nb::borrow(value)), keeper);
  DLTensor tensor;
  if (importer.route.api->dltensor_from_py_object_no_sync(value.ptr(), &tensor)) throw nb::python_error();
  View view = describe(tensor, 0);
  view.attach(keeper, Claim(keeper));
  return view;
}

std::optional<View> import_value(const Importer& importer, nb::handle value) {
  if (importer.route.kind == Route::kNdarray) return from_ndarray(value);
  if (importer.route.kind == Route::kView) {
    if (!nb::inst_ready(value)) return {};
    return *nb::inst_ptr<View>(value);
  }
  if (any_holds(importer.vetoes, value)) return {};
  if (!importer.backing.is_none() && is_readonly_ndarray(nb::getattr(value, importer.backing))) return {};
  nb::object keeper = keeper_of(*nb::inst_ptr<Exporter>(importer.home), value);
  View view = read_dlpack(importer, value, keeper);
  const nb::object& dtype = importer.dtypes[view.dtype->index];
  if (!dtype || (!dtype.is_none() && !nb::getattr(value, dtype_name).is(dtype))) return {};
  if (view.dtype->code == kDLComplex && any_holds(importer.complex_vetoes, value)) return {};
  if (!importer.bounds.is_none()) {
    PyObject* bounds = importer.bounds.ptr();
    const auto size = nb::cast<int64_t>(call(PyTuple_GET_ITEM(bounds, 0), keeper));
    // A view of the whole storage, the usual case, saves the second call.
    if (size != view.high - view.low &&
        !view.inside(nb::cast<uintptr_t>(call(PyTuple_GET_ITEM(bounds, 1), keeper)), size))
      return {};
  }
  return view;
}

nb::object wrap_value(nb::handle wrapper, nb::handle value) {
  auto* type = reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(wrapper.ptr(), 0));
  nb::object instance = own(PyBaseObject_Type.tp_new(type, nb::tuple().ptr(), nullptr));
  for (Py_ssize_t i = 1; i < PyTuple_GET_SIZE(wrapper.ptr()); ++i)
    nb::setattr(instance, PyTuple_GET_ITEM(wrapper.ptr(), i), i == 1 ? value : nb::none());
  return instance;
}

nb::object export_view(const Exporter& exporter, View&& view, bool mark) {
  const Route& route = exporter.route;
  if (route.kind == Route::kNdarray) return to_ndarray(view);
  if (route.kind == Route::kView) {
    view.traits &= ~kProducerCopy;  // it has been reported, and the memory is the Tensor's now
    return box<View>(route.given, std::move(view));
  }
  nb::object value;
  if (route.kind == Route::kCapsule) {
    value = route.pipe(to_capsule(view, false, false));
  } else {
    // DLPack does not say who owns the export if this fails; a leak is safer than a second free.
    void* result;
    if (route.api->managed_tensor_to_py_object_no_sync(to_managed(view, 0), &result)) throw nb::python_error();
    value = nb::steal(static_cast<PyObject*>(result));
  }
  if (!exporter.wrapper.is_none()) value = wrap_value(exporter.wrapper, value);
  if (mark) nb::setattr(keeper_of(exporter, value), Storage::mark, view.storage);
  return value;
}

// The value in the exporter's framework, or null to decline.
nb::object try_share(nb::handle value, nb::handle target, bool will_not_write, nb::object* shape) {
  PyObject* found = PyDict_GetItemWithError(importers, value.type().ptr());
  if (!found && PyErr_Occurred()) throw nb::python_error();  // an unhashable class
  if (!found) return {};
  const Importer& importer = *nb::inst_ptr<Importer>(found);
  const Exporter& exporter = *nb::inst_ptr<Exporter>(target);
  std::optional<View> view = import_value(importer, value);
  if (!view || view->device.device_type != kDLCPU || !(exporter.dtypes >> view->dtype->index & 1) ||
      (view->traits & exporter.refuses & ~(will_not_write ? kReadOnly : 0u)))
    return {};
  if (shape) *shape = shape_of(*view);
  if (target.is(importer.home) && (importer.is_tracked.is_none() || !holds(importer.is_tracked, value)))
    return nb::borrow(value);
  // Asking for a keeper costs as much as the rest, so a Storage made by this very call goes unmarked.
  // If it comes back it is wrapped once more, and that wrapper is marked when it leaves again.
  const bool mark = exporter.keeper.is_none() || view->readonly || Py_REFCNT(view->storage.ptr()) > 1;
  return export_view(exporter, std::move(*view), mark);
}

nb::object share(nb::handle value, nb::handle target, bool will_not_write, nb::object* shape = nullptr) {
  try {
    return try_share(value, target, will_not_write, shape);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {};  // the planner finds the cause and words it
  }
}

// Whether the keywords ask for nothing but sharing. Names are compared by identity: the compiler
// interns them, and any other spelling takes the slow path.
bool plain_keywords(PyObject* names, PyObject* const* values, bool& will_not_write) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); ++i) {
    PyObject *name = PyTuple_GET_ITEM(names, i), *value = values[i];
    if (name == will_not_write_name && PyBool_Check(value))
      will_not_write = value == Py_True;
    else if (name == copy_name ? value != Py_None && value != Py_False
                               : value != Py_None || (name != dtype_name && name != device_name && name != layout_name))
      return false;
  }
  return true;
}

// Shares `value` with the named target if it can; otherwise passes the whole call on to `slow`.
PyObject* dispatch(PyObject* target, bool will_not_write, PyObject* slow, PyObject* const* args, Py_ssize_t count,
                   PyObject* names) {
  PyObject* exporter = target && PyUnicode_CheckExact(target) ? PyDict_GetItemWithError(exporters, target) : nullptr;
  try {
    if (exporter)
      if (nb::object result = share(args[0], exporter, will_not_write)) return result.release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception&) {
    // Declined, like any other failure.
  }
  return PyObject_Vectorcall(slow, args, count, names);
}

PyObject* convert(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  bool will_not_write = false;
  const bool plain = count == 2 && (!names || plain_keywords(names, args + 2, will_not_write));
  return dispatch(plain ? args[1] : nullptr, will_not_write, slow_convert, args, count, names);
}

PyObject* as_tensor(PyObject*, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return dispatch(count == 1 && !names ? tensor_target : nullptr, false, slow_as_tensor, args, count, names);
}

// Puts a native entry point in front of a Python function, under that function's name and doc.
nb::object accelerate(nb::handle slow, const char* name, const char* doc) {
  const bool is_convert = !std::strcmp(name, "convert");
  (is_convert ? slow_convert : slow_as_tensor) = slow.inc_ref().ptr();
  auto* entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(is_convert ? convert : as_tensor));
  auto* method = new PyMethodDef{strdup(name), entry, METH_FASTCALL | METH_KEYWORDS, strdup(doc)};
  return own(PyCFunction_NewEx(method, nullptr, nb::str("tensorway").ptr()));
}

}  // namespace

Route::Route(nb::handle route) : given(nb::borrow(route)) {
  if (route.is(ndarray_type())) {
    kind = kNdarray;
  } else if (nb::isinstance<nb::tuple>(route)) {
    kind = kCapsule;
  } else if (route.is_type() && PyObject_IsSubclass(route.ptr(), View::type.ptr()) == 1) {
    kind = kView;
  } else {
    kind = kExchange;
    api = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(route.ptr(), "dlpack_exchange_api"));
    if (!api) throw nb::python_error();
  }
}

nb::object Route::pipe(nb::object value) const {
  for (nb::handle step : nb::borrow<nb::tuple>(given)) 
    value = PyUnicode_CheckExact(step.ptr()) ? nb::getattr(value, step) : call(step, value);
  return value;
}

Exporter::Exporter(nb::handle route, nb::iterable accepted, uint32_t refuses, nb::handle keeper,
                   nb::handle wrapper)
    : route(route), refuses(refuses), keeper(nb::borrow(keeper)), wrapper(nb::borrow(wrapper)) {
  for (nb::handle dtype : accepted) dtypes |= uint64_t{1} << dtype_of(dtype).index;
}

Importer::Importer(nb::handle route, nb::handle home, nb::dict accepted, nb::tuple vetoes, nb::tuple complex_vetoes,
                   nb::handle is_tracked, nb::handle backing, nb::handle bounds)
    : route(route),
      home(nb::borrow(home)),
      vetoes(vetoes),
      complex_vetoes(complex_vetoes),
      is_tracked(nb::borrow(is_tracked)),
      backing(nb::borrow(backing)),
      bounds(nb::borrow(bounds)) {
  for (auto [dtype, native] : accepted) dtypes[dtype_of(dtype).index] = nb::borrow(native);
}

void bind_fast_path(nb::module_& module) {
  importers = PyDict_New();
  exporters = PyDict_New();
  dtype_name = PyUnicode_InternFromString("dtype");
  device_name = PyUnicode_InternFromString("device");
  layout_name = PyUnicode_InternFromString("layout");
  copy_name = PyUnicode_InternFromString("copy");
  will_not_write_name = PyUnicode_InternFromString("will_not_write");
  tensor_target = PyUnicode_InternFromString("tensorway");
  module.attr("importers") = nb::handle(importers);
  module.attr("exporters") = nb::handle(exporters);

  nb::class_<Exporter>(module, "Exporter")
      .def(nb::init<nb::handle, nb::iterable, uint32_t, nb::handle, nb::handle>(), "route"_a, "dtypes"_a,
           "refuses"_a, "keeper"_a = nb::none(), "wrapper"_a = nb::none())
      .def("adopt", [](const Exporter& self, const View& view) { return export_view(self, View(view), true); })
      .def(
          "share",
          [](nb::pointer_and_handle<Exporter> self, nb::handle value, bool will_not_write) {
            nb::object result = share(value, self.h, will_not_write);
            return result ? result : nb::none();
          },
          nb::arg().none(), nb::arg())
      .def(
          "share_with_shape",
          [](nb::pointer_and_handle<Exporter> self, nb::handle value, bool will_not_write) -> nb::object {
            nb::object shape, result = share(value, self.h, will_not_write, &shape);
            if (!result) return nb::none();
            return nb::make_tuple(result, shape);
          },
          nb::arg().none(), nb::arg());

  nb::class_<Importer>(module, "Importer")
      .def(nb::init<nb::handle, nb::handle_t<Exporter>, nb::dict, nb::tuple, nb::tuple, nb::handle, nb::handle,
                    nb::handle>(),
           "route"_a, "home"_a, "dtypes"_a = nb::dict(), "vetoes"_a = nb::tuple(), "complex_vetoes"_a = nb::tuple(),
           "is_tracked"_a = nb::none(), "backing"_a = nb::none(), "bounds"_a = nb::none());

  module.def("accelerate", accelerate);
  module.def("is_exchange_api", [](nb::handle capsule) {
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return false;
    const DLPackExchangeAPI* api = Route(capsule).api;
    return api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync;
  }, nb::arg().none());
}

}  // namespace tw
