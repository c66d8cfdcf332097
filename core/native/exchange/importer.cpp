#include "exchange/importer.h"

#include "exchange/dlpack.h"
#include "exchange/ndarray.h"

using namespace nb::literals;

namespace tw {
namespace {

nb::handle
    importers;  // the dict from a type to its Importer, which a callback fills when a type is first seen
nb::handle dtype_name, enter_name, exit_name;

bool holds(nb::handle predicate, nb::handle value) { return predicate && is_true(call(predicate, value)); }
nb::handle item(nb::handle tuple, int index) { return PyTuple_GET_ITEM(tuple.ptr(), index); }

// Enters the importer's context manager, if it has one, around our questions to a value.
class Guard {
 public:
  explicit Guard(const Importer& importer) {
    if (!importer.guard) return;
    manager_ = own(PyObject_CallNoArgs(importer.guard.ptr()));
    own(PyObject_CallMethodNoArgs(manager_.ptr(), enter_name.ptr()));
  }
  ~Guard() {
    if (manager_ && !nb::steal(PyObject_CallMethodObjArgs(manager_.ptr(), exit_name.ptr(), Py_None, Py_None,
                                                          Py_None, nullptr)))
      PyErr_WriteUnraisable(manager_.ptr());
  }

 private:
  nb::object manager_;
};

// Runs a step of an import. If it fails, the backend gets to name the cause in its framework's terms.
template <typename Step>
void explaining_failure(const Source& source, Step step) {
  try {
    const Guard guard(*source.importer);
    step();
  } catch (nb::python_error& error) {
    const nb::handle backend = source.importer->backend;
    if (!backend || !error.matches(PyExc_Exception)) throw;
    backend.attr("refuse")(source.value);
    if (!source.importer->route.gives_dlpack || error.matches(error_class("TensorwayError"))) throw;
    fail("ExchangeError", "a {} refused to export itself: {}", callback("type_name", source.value),
         error.value());
  }
}

nb::handle owner_of(Source& source) {
  const Importer& importer = *source.importer;
  if (!source.owner && importer.owner) source.owner = call(importer.owner, source.value);
  return source.owner ? nb::handle(source.owner) : source.value;
}

View read_exchange_api(Source& source) {
  const DLPackExchangeAPI& api = *source.importer->route.api;
  // With an owner to hold, a bare description is enough, and far cheaper than an export.
  if (source.importer->owner && api.dltensor_from_py_object_no_sync) {
    DLTensor tensor;
    if (api.dltensor_from_py_object_no_sync(source.value.ptr(), &tensor)) throw nb::python_error();
    return describe(tensor, 0);
  }
  DLManagedTensorVersioned* managed;
  if (api.managed_tensor_from_py_object_no_sync(source.value.ptr(), &managed)) throw nb::python_error();
  return from_managed(managed, owner_of(source));
}

View read_steps(Source& source, const DType* wanted) {
  const Importer& importer = *source.importer;
  nb::object found = importer.tabular
                         ? importer.route.given[0](source.value, or_none(wanted ? wanted->object : nullptr))
                         : importer.route.pipe(nb::borrow(source.value));
  if (PyCapsule_CheckExact(found.ptr())) return from_capsule(found, owner_of(source));
  if (found.type().is(ndarray_type())) return from_ndarray(found);
  if (PyTuple_Check(found.ptr())) source.copied = found, found = found.attr("tensor");
  return nb::cast<const View&>(found).live();
}

View read_route(Source& source, const DType* wanted) {
  switch (source.importer->route.kind) {
    case Route::kNdarray:
      return from_ndarray(source.value);
    case Route::kView:
      if (!nb::inst_ready(source.value)) fail("ArgumentError", "the tensor was never initialized");
      return nb::inst_ptr<View>(source.value)->live();
    case Route::kExchangeApi:
      return read_exchange_api(source);
    default:
      return read_steps(source, wanted);
  }
}

// Asks the value for what its framework's DLPack export leaves out.
void complete(const Importer& importer, nb::handle value, View& view) {
  if (importer.byte_dtypes && view.dtype->is_integer() && view.dtype->bits == 8) {
    view.dtype = &read_dtype(importer.byte_dtypes[nb::getattr(value, dtype_name)]);
    if (view.dtype->sub_byte()) count_in_pairs(view), view.settle(true);
  }
  if (!view.size) return;
  if (holds(importer.is_negated, value)) view.traits |= kNegated;
  if (view.dtype->is_complex() && holds(importer.is_conjugated, value)) view.traits |= kConjugated;
  if (importer.backing && is_readonly_ndarray_at(nb::getattr(value, importer.backing), view.address)) {
    view.readonly = true;
    view.reuse(nb::object(view.storage));
  }
}

// Checks a view against its owner's memory, and gives it a Storage if it has none yet.
void take_share(Source& source) {
  const Importer& importer = *source.importer;
  View& view = source.view;
  source.refuse_if_traced();
  if (importer.bounds && view.size) {
    const auto size = nb::cast<int64_t>(call(item(importer.bounds, 0), owner_of(source)));
    const auto address = nb::cast<uintptr_t>(call(item(importer.bounds, 1), source.owner));
    if (!address || !view.inside(address, size))
      fail("UnsupportedError", "the tensor reaches past the end of its storage, which was shrunk");
  }
  if (!view.storage) view.attach(owner_of(source), Claim(owner_of(source)));
}

}  // namespace

Source::Source(nb::handle value, HeldImporter its_importer, const DType* wanted, bool casts)
    : value(value), importer(std::move(its_importer)) {
  if (importer->builds) {
    view = from_ndarray(importer->route.given[0](value, or_none(wanted ? wanted->object : nullptr), casts));
    return;
  }
  explaining_failure(*this, [&] {
    view = read_route(*this, casts ? wanted : nullptr);
    complete(*importer, value, view);
    if (view.storage || !on_host(view.device)) take_share(*this);
  });
  // A hook that gives a View has noted its stream itself.
  if (!on_host(view.device) && importer->route.gives_dlpack)
    view = nb::cast<const View&>(callback("on_producers_stream", or_none(importer->backend), view, value));
}

bool Source::is_plain() const {
  if (!importer->is_tracked) return importer->plain;
  const Guard guard(*importer);
  return !holds(importer->is_tracked, value);
}

void Source::hold() {
  if (!view.storage) explaining_failure(*this, [this] { take_share(*this); });
}

void Source::fill() const {
  if (needs_filling()) copied.attr("fill")(to_ndarray(view));
}

void Source::remember_origin() {
  if (!importer->target || !importer->target->hears_writes) return;
  // The value itself could keep a graph alive, or hold the view in turn.
  const Guard guard(*importer);
  view.origin = importer->alias ? call(item(importer->alias, 0), value) : nb::borrow(value);
}

void Source::refuse_if_traced() const {
  const nb::handle hooks = importer->tracers;  // what raises, and then the quick tests
  for (Py_ssize_t i = 1; hooks && i < PyTuple_GET_SIZE(hooks.ptr()); ++i)
    if (is_true(own(PyObject_CallNoArgs(item(hooks, i).ptr())))) call(item(hooks, 0), value);
}

void mark_written(const View& view) {
  if (view.origin) HeldImporter(view.origin)->backend.attr("mark_written")(view.origin);
}

void Source::freeze_storage() const {
  const nb::handle steps = importer->freeze;
  if (!steps || !owner || view.device.device_type != kDLCPU || !holds(item(steps, 0), owner)) return;
  const Guard guard(*importer);
  call(item(steps, view.dtype->numpy_own() && !holds(importer->is_tracked, value) ? 1 : 2), value);
}

nb::object Source::alias(const std::optional<StridedShape>& reshaped) const {
  const Guard guard(*importer);
  const nb::object plain =
      holds(importer->is_tracked, value) ? call(item(importer->alias, 0), value) : nb::borrow(value);
  return reshaped ? item(importer->alias, 1)(plain, shape_of(*reshaped)) : plain;
}

HeldImporter::HeldImporter(nb::handle value) : object_(nb::borrow(lookup(importers, value.type()))) {
  if (!object_) object_ = callback("importer_of", value);
  importer_ = nb::inst_ptr<Importer>(object_);
}

bool is_tensor(nb::handle value, const Importer& importer) {
  if (importer.target)
    return !importer.target->has_is_tensor || is_true(importer.backend.attr("is_tensor")(value));
  return importer.route.kind != Route::kSteps || is_true(callback("is_foreign_tensor", value));
}

void bind_importer(nb::module_& module) {
  dtype_name = interned("dtype"), enter_name = interned("__enter__"), exit_name = interned("__exit__");
  module.attr("importers") = importers = PyDict_New();
  using Given = nb::handle;
  const auto optional = [](const char* name) { return nb::arg(name) = nb::none(); };
  nb::class_<Importer>(module, "Importer")
      .def(
          "__init__",
          [](Importer* self, Given route, Given backend, bool plain, bool builds, bool tabular, bool dlpack,
             Given is_tracked, Given is_negated, Given is_conjugated, Given byte_dtypes, Given backing,
             Given owner, Given bounds, Given freeze, Given alias, Given guard, Given tracers) {
            new (self) Importer{Route(route, dlpack),
                                or_null(backend),
                                backend.is_none() ? nullptr : Backend(backend).target,
                                plain,
                                builds,
                                tabular,
                                or_null(is_tracked),
                                or_null(is_negated),
                                or_null(is_conjugated),
                                or_null(byte_dtypes),
                                or_null(backing),
                                or_null(owner),
                                or_null(bounds),
                                or_null(freeze),
                                or_null(alias),
                                or_null(guard),
                                or_null(tracers)};
          },
          "route"_a, optional("backend"), "plain"_a = true, "builds"_a = false, "tabular"_a = false,
          "dlpack"_a = false, optional("is_tracked"), optional("is_negated"), optional("is_conjugated"),
          optional("byte_dtypes"), optional("backing"), optional("owner"), optional("bounds"),
          optional("freeze"), optional("alias"), optional("guard"), optional("tracers"));
  module.def("is_tabular", [](nb::handle value) { return HeldImporter(value)->tabular; }, nb::arg().none());
  module.def("mark_written", mark_written);
  module.def(
      "is_tensor", [](nb::handle value) { return is_tensor(value, *HeldImporter(value)); }, nb::arg().none());
  module.def(
      "backend_of", [](nb::handle value) { return or_none(HeldImporter(value)->backend); }, nb::arg().none());
}

}  // namespace tw
