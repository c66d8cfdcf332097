#include "exchange/target.h"

#include <nanobind/stl/optional.h>

#include "exchange/dlpack.h"
#include "exchange/ndarray.h"

using namespace nb::literals;

namespace tw {
namespace {

nb::handle targets;  // the dict from a name to the Target of each of our own backends, which are never freed
nb::handle target_name, tensor_backend_name;

nb::object wrap_value(nb::handle wrapper, nb::handle value) {
  auto* type = reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(wrapper.ptr(), 0));
  nb::object instance = own(PyBaseObject_Type.tp_new(type, nb::tuple().ptr(), nullptr));
  for (Py_ssize_t i = 1; i < PyTuple_GET_SIZE(wrapper.ptr()); ++i)
    nb::setattr(instance, PyTuple_GET_ITEM(wrapper.ptr(), i), i == 1 ? value : nb::none());
  return instance;
}

nb::object run_exporter(const Exporter& exporter, View&& view) {
  const Route& route = exporter.route;
  if (route.kind == Route::kNdarray) return to_ndarray(view);
  if (route.kind == Route::kView)
    return route.given.is(View::type) ? box<View>(View::type, std::move(view)) : to_tensor(std::move(view));
  // Asking for the owner to mark it is slow, so a Storage that only this view holds goes unmarked.
  // If the value comes back, it is wrapped once more, and that wrapper is marked when it leaves again.
  const bool marks =
      !exporter.owner || view.readonly || !on_host(view.device) || Py_REFCNT(view.storage.ptr()) > 1;
  nb::object value;
  if (route.kind == Route::kSteps) {
    value = route.pipe(to_capsule(view, false, false));
  } else {
    // DLPack does not say who owns the export if this fails; a leak is safer than a second free.
    void* result;
    if (route.api->managed_tensor_to_py_object_no_sync(to_managed(view, 0), &result))
      throw nb::python_error();
    value = nb::steal(static_cast<PyObject*>(result));
  }
  if (exporter.wrapper) value = wrap_value(exporter.wrapper, value);
  if (marks) nb::setattr(exporter.owner ? call(exporter.owner, value) : value, Storage::mark, view.storage);
  return value;
}

}  // namespace

Route::Route(nb::handle route, bool dlpack) : given(nb::borrow(route)), api(exchange_api(route)) {
  gives_dlpack = dlpack || api;
  if (api)
    kind = kExchangeApi;
  else if (route.is(ndarray_type()))
    kind = kNdarray;
  else if (route.is(View::type) || route.is(View::tensor_type))
    kind = kView;
  else if (nb::isinstance<nb::tuple>(route))
    kind = kSteps;
  else
    fail("ArgumentError", "{!r} is not a route", route);
}

nb::object Route::pipe(nb::object value) const {
  for (nb::handle step : nb::borrow<nb::tuple>(given))
    value = PyUnicode_CheckExact(step.ptr()) ? nb::getattr(value, step) : call(step, value);
  return value;
}

Backend::Backend(nb::handle given) {
  const bool is_name = PyUnicode_Check(given.ptr());
  if (const nb::handle registered = is_name ? lookup(targets, given) : nullptr) {
    target = nb::inst_ptr<Target>(registered);
    return;
  }
  object = is_name ? callback("backend", given) : nb::borrow(given);
  target = nb::inst_ptr<Target>(nb::getattr(object, target_name));
}

const Target& tensor_target() { return *Backend(tensor_backend_name).target; }

nb::object export_view(const Target& target, View&& view, bool writes) {
  const bool built_in = target.exporter && target.exporter->dtypes.has(*view.dtype);
  if (!on_host(view.device))
    target.backend.attr("admit")(view, writes);
  else if (!built_in || target.exporter->route.kind != Route::kView)
    view.device = kCpu;  // to a framework, pinned memory is host memory like any other
  if (built_in) return run_exporter(*target.exporter, std::move(view));
  if (view.field(kFormat)) view.metadata.reset(), view.info.reset();  // a framework gets the storage
  return target.backend.attr("adopt")(to_tensor(std::move(view)));
}

void bind_target(nb::module_& module) {
  target_name = interned("target"), tensor_backend_name = interned("tensorway");
  module.attr("targets") = targets = PyDict_New();
  nb::class_<Exporter>(module, "Exporter")
      .def(
          "__init__",
          [](Exporter* self, nb::handle route, nb::handle dtypes, nb::handle owner, nb::handle wrapper) {
            new (self) Exporter{Route(route, true), DTypeSet(dtypes), or_null(owner), or_null(wrapper)};
          },
          "route"_a, "dtypes"_a, "owner"_a = nb::none(), "wrapper"_a = nb::none());
  nb::class_<Target>(module, "Target")
      .def(
          "__init__",
          [](Target* self, nb::handle backend, nb::handle certain, bool has_obstacles, bool has_is_tensor,
             bool hears_writes) {
            const auto flag = [backend](const char* name) { return is_true(backend.attr(name)); };
            new (self) Target{backend,
                              DTypeSet(certain),
                              nb::cast<uint32_t>(backend.attr("refuses")),
                              nb::dict(backend.attr("rebuilt")),
                              nb::cast<std::optional<Exporter>>(backend.attr("exporter")),
                              flag("immutable"),
                              flag("holds_host"),
                              flag("allocates_on_host"),
                              has_obstacles,
                              has_is_tensor,
                              hears_writes};
          },
          "backend"_a, "certain"_a, "has_obstacles"_a, "has_is_tensor"_a, "hears_writes"_a);
  module.def("export", [](nb::handle backend, const View& view, bool writes) {
    return export_view(*Backend(backend).target, View(view.live()), writes);
  });
  module.def(
      "is_exchange_api", [](nb::handle capsule) { return exchange_api(capsule) != nullptr; },
      nb::arg().none());
}

}  // namespace tw
