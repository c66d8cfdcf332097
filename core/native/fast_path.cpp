#include "fast_path.h"

#include "dlpack.h"
#include "ndarray.h"

using namespace nb::literals;

namespace tw {
namespace {

// Never freed, so that they stay valid for calls made during shutdown.
PyObject* importers;  // exact type -> Importer
PyObject* exporters;  // target name -> Exporter
PyObject *dtype_name, *bounds_name;

bool holds(nb::handle predicate, nb::handle value) { return !call(predicate, value).is(Py_False); }

bool any_holds(const nb::tuple& predicates, nb::handle value) {
  for (nb::handle predicate : predicates)
    if (holds(predicate, value)) return true;
  return false;
}

bool is_tracked(const Importer& importer, nb::handle value) {
  return !importer.is_tracked.is_none() && holds(importer.is_tracked, value);
}

nb::object keeper_of(const Exporter& exporter, nb::handle value) {
  return exporter.keeper.is_none() ? nb::borrow(value) : call(exporter.keeper, value);
}

View read_dlpack(const Importer& importer, nb::handle value, nb::handle keeper) {
  if (importer.route.kind == Route::kCapsule)
    return from_capsule(importer.route.pipe(nb::borrow(value)), keeper);
  DLTensor tensor;
  if (importer.route.api->dltensor_from_py_object_no_sync(value.ptr(), &tensor)) throw nb::python_error();
  View view = describe(tensor, 0);
  view.attach(keeper, Claim(keeper));
  return view;
}

// Whether the view lies within the keeper's memory. With `pins`, that memory can no longer move.
bool check_bounds(const Importer& importer, nb::handle value, nb::handle keeper, const View& view,
                  bool pins) {
  // Pinned memory keeps its bounds, so they are noted on the keeper, as a Storage that holds nothing.
  const nb::object noted = nb::getattr(keeper, bounds_name, nb::none());
  if (noted.type().is(Storage::type) && view.inside(storage_of(noted).address, storage_of(noted).size))
    return true;
  PyObject* const* steps = &PyTuple_GET_ITEM(importer.bounds.ptr(), 0);
  const auto size = nb::cast<int64_t>(call(steps[0], keeper));
  const auto address = nb::cast<uintptr_t>(call(steps[1], keeper));
  if (!view.inside(address, size)) return false;
  // Memory that came from tensorway is already fixed.
  if (!pins || importer.pin.is_none() || storage_of(view.storage).claim.owner != keeper.ptr()) return true;
  steps = &PyTuple_GET_ITEM(importer.pin.ptr(), 0);
  // Most tensors are handed off once, so the note waits for a second time.
  if (holds(steps[0], keeper))
    call(steps[view.dtype->numpy_own() && !is_tracked(importer, value) ? 1 : 2], value);
  else
    nb::setattr(keeper, bounds_name, make_storage(address, size, view.device, true, {}));
  return true;
}

// `lent_to` is the framework that will keep a view of the memory, if any.
std::optional<View> import_value(const Importer& importer, nb::handle value,
                                 const Exporter* lent_to = nullptr) {
  if (importer.route.kind == Route::kNdarray) return from_ndarray(value);
  if (importer.route.kind == Route::kView) {
    if (!nb::inst_ready(value)) return {};
    return nb::inst_ptr<View>(value)->live();
  }
  if (importer.route.kind == Route::kFunction) {
    const nb::object view = call(importer.route.given, value);
    if (!view.type().is(View::type)) return {};
    return nb::inst_ptr<View>(view)->live();
  }
  if (any_holds(importer.vetoes, value)) return {};
  if (!importer.backing.is_none() && is_readonly_ndarray(nb::getattr(value, importer.backing))) return {};
  nb::object keeper = keeper_of(*nb::inst_ptr<Exporter>(importer.home), value);
  View view = read_dlpack(importer, value, keeper);
  const nb::object& dtype = importer.dtypes[view.dtype->index];
  if (!dtype || (!dtype.is_none() && !nb::getattr(value, dtype_name).is(dtype))) return {};
  if (view.dtype->code == kDLComplex && any_holds(importer.complex_vetoes, value)) return {};
  const bool pins = lent_to && lent_to->takes(view, false);
  if (!importer.bounds.is_none() && !check_bounds(importer, value, keeper, view, pins)) return {};
  return view;
}

nb::object wrap_value(nb::handle wrapper, nb::handle value) {
  auto* type = reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(wrapper.ptr(), 0));
  nb::object instance = own(PyBaseObject_Type.tp_new(type, nb::tuple().ptr(), nullptr));
  for (Py_ssize_t i = 1; i < PyTuple_GET_SIZE(wrapper.ptr()); ++i)
    nb::setattr(instance, PyTuple_GET_ITEM(wrapper.ptr(), i), i == 1 ? value : nb::none());
  return instance;
}

const Importer* importer_of(nb::handle value) {
  PyObject* found = PyDict_GetItemWithError(importers, value.type().ptr());
  if (!found && PyErr_Occurred()) throw nb::python_error();  // an unhashable class
  return found ? nb::inst_ptr<Importer>(found) : nullptr;
}

uintptr_t current_stream(const Exporter& framework, DLDevice device) {
  uintptr_t handle = 0;
  if (framework.stream.is(framework.route.given)) {
    void* stream = nullptr;
    if (framework.route.api->current_work_stream(device.device_type, device.device_id, &stream))
      throw nb::python_error();
    handle = reinterpret_cast<uintptr_t>(stream);
  } else {
    handle = nb::cast<uintptr_t>(call(framework.stream, nb::int_(device.device_id)));
  }
  return handle ? handle : 1;  // both name the legacy default stream
}

// Whether CUDA memory can cross with no event. A Storage that others hold may be in use on further
// streams, which only the planner knows.
bool on_one_stream(nb::handle value, const View& view, const Importer& importer, const Exporter& to) {
  const Exporter& from = *nb::inst_ptr<Exporter>(importer.home);
  if (view.device.device_type != kDLCUDA || from.stream.is_none() || to.stream.is_none() ||
      importer.keeps.is_none() || Py_REFCNT(view.storage.ptr()) > 1)
    return false;
  if (&from == &to) return true;
  const uintptr_t stream = current_stream(from, view.device);
  return stream == current_stream(to, view.device) && importer.keeps(value, stream).is(Py_True);
}

// The value in the exporter's framework, or null to decline.
nb::object try_share(nb::handle value, nb::handle target, bool will_not_write, nb::object* shape) {
  const Importer* found = importer_of(value);
  if (!found) return {};
  const Importer& importer = *found;
  const Exporter& exporter = *nb::inst_ptr<Exporter>(target);
  // A model's input, whose shape is asked for, is borrowed for the call alone.
  const bool lends = !shape && !target.is(importer.home);
  std::optional<View> view = import_value(importer, value, lends ? &exporter : nullptr);
  if (!view || !exporter.fits(*view, will_not_write)) return {};
  if (view->device.device_type != kDLCPU && !on_one_stream(value, *view, importer, exporter)) return {};
  if (shape) *shape = shape_of(*view);
  if (target.is(importer.home) && !is_tracked(importer, value)) return nb::borrow(value);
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

}  // namespace

std::optional<View> try_import(nb::handle value) {
  try {
    const Importer* importer = importer_of(value);
    return importer ? import_value(*importer, value) : std::nullopt;
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {};
  }
}

nb::object share_with(nb::handle value, nb::handle target, bool will_not_write) {
  PyObject* exporter =
      PyUnicode_CheckExact(target.ptr()) ? PyDict_GetItemWithError(exporters, target.ptr()) : nullptr;
  return exporter ? try_share(value, exporter, will_not_write, nullptr) : nb::object();
}

nb::object export_view(const Exporter& exporter, View&& view, bool mark) {
  const Route& route = exporter.route;
  if (route.kind == Route::kNdarray) return to_ndarray(view);
  if (route.kind == Route::kView) {
    view.traits &= ~kProducerCopy;  // it has been reported, and the memory is the Tensor's now
    return box<View>(route.given, std::move(view));
  }
  nb::object value;
  if (route.kind == Route::kFunction) {
    value = call(route.given, box<View>(View::type, std::move(view)));
    return value.is_none() ? nb::object() : value;
  }
  if (route.kind == Route::kCapsule) {
    value = route.pipe(to_capsule(view, false, false));
  } else {
    // DLPack does not say who owns the export if this fails; a leak is safer than a second free.
    void* result;
    if (route.api->managed_tensor_to_py_object_no_sync(to_managed(view, 0), &result))
      throw nb::python_error();
    value = nb::steal(static_cast<PyObject*>(result));
  }
  if (!exporter.wrapper.is_none()) value = wrap_value(exporter.wrapper, value);
  if (mark) nb::setattr(keeper_of(exporter, value), Storage::mark, view.storage);
  return value;
}

Route::Route(nb::handle route) : given(nb::borrow(route)) {
  if (route.is(ndarray_type())) {
    kind = kNdarray;
  } else if (nb::isinstance<nb::tuple>(route)) {
    kind = kCapsule;
  } else if (route.is_type() && PyObject_IsSubclass(route.ptr(), View::type.ptr()) == 1) {
    kind = kView;
  } else if (PyCallable_Check(route.ptr())) {
    kind = kFunction;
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
                   nb::handle wrapper, nb::handle stream)
    : route(route),
      refuses(refuses),
      keeper(nb::borrow(keeper)),
      wrapper(nb::borrow(wrapper)),
      stream(nb::borrow(stream)) {
  if (stream.is(route) && !(this->route.api && this->route.api->current_work_stream))
    this->stream = nb::none();
  for (nb::handle dtype : accepted) dtypes |= uint64_t{1} << dtype_of(dtype).index;
}

Importer::Importer(nb::handle route, nb::handle home, nb::dict accepted, nb::tuple vetoes,
                   nb::tuple complex_vetoes, nb::handle is_tracked, nb::handle backing, nb::handle bounds,
                   nb::handle pin, nb::handle keeps)
    : route(route),
      home(nb::borrow(home)),
      vetoes(vetoes),
      complex_vetoes(complex_vetoes),
      is_tracked(nb::borrow(is_tracked)),
      backing(nb::borrow(backing)),
      bounds(nb::borrow(bounds)),
      pin(nb::borrow(pin)),
      keeps(nb::borrow(keeps)) {
  for (auto [dtype, native] : accepted) dtypes[dtype_of(dtype).index] = nb::borrow(native);
}

void bind_fast_path(nb::module_& module) {
  importers = PyDict_New();
  exporters = PyDict_New();
  dtype_name = PyUnicode_InternFromString("dtype");
  bounds_name = PyUnicode_InternFromString("_tensorway_bounds");
  module.attr("importers") = nb::handle(importers);
  module.attr("exporters") = nb::handle(exporters);

  nb::class_<Exporter>(module, "Exporter")
      .def(nb::init<nb::handle, nb::iterable, uint32_t, nb::handle, nb::handle, nb::handle>(), "route"_a,
           "dtypes"_a, "refuses"_a, "keeper"_a = nb::none(), "wrapper"_a = nb::none(),
           "stream"_a = nb::none())
      .def("adopt",
           [](const Exporter& self, const View& view) {
             nb::object value = export_view(self, View(view.live()), true);
             return value ? value : nb::none();
           })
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
      .def(nb::init<nb::handle, nb::handle_t<Exporter>, nb::dict, nb::tuple, nb::tuple, nb::handle,
                    nb::handle, nb::handle, nb::handle, nb::handle>(),
           "route"_a, "home"_a, "dtypes"_a = nb::dict(), "vetoes"_a = nb::tuple(),
           "complex_vetoes"_a = nb::tuple(), "is_tracked"_a = nb::none(), "backing"_a = nb::none(),
           "bounds"_a = nb::none(), "pin"_a = nb::none(), "keeps"_a = nb::none());

  module.def(
      "is_exchange_api",
      [](nb::handle capsule) {
        if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return false;
        const DLPackExchangeAPI* api = Route(capsule).api;
        return api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync;
      },
      nb::arg().none());
}

}  // namespace tw
