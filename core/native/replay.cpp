#include "replay.h"

#include <memory>
#include <unordered_map>
#include <utility>

#include "fast_path.h"
#include "program.h"

namespace tw {
namespace {

constexpr size_t kMaxEntries = 1024;

// A view without its memory.
struct Form : Layout {
  nb::object meaning;

  Form(const View& view) : Layout(view), meaning(view.meaning) {}

  bool matches(const View& view) const {
    if (view.dtype != dtype || view.traits != traits || view.axes.size() != axes.size() ||
        !view.meaning.is(meaning))
      return false;
    for (size_t i = 0; i < axes.size(); ++i)
      if (view.axes[i].length != axes[i].length || view.axes[i].stride != axes[i].stride) return false;
    return true;
  }
};

struct Entry {
  nb::tuple request;
  nb::object type;  // of the value: tw.cast answers in its kind
  Form source, destination;
  nb::object exporter;  // of a result in new memory; None if the caller gives the destination
  nb::object program;
  long yields_to;  // the bits of `watch` under which the planner must see this copy
};

// Never freed, so that they stay valid for calls made during shutdown.
auto& entries = *new std::unordered_map<uint64_t, std::shared_ptr<const Entry>>;
PyObject* watch;

struct Call {
  std::optional<View> source, destination;
  uint64_t hash = 0;

  void mix(uint64_t value) { hash = (hash ^ hash >> 29 ^ value) * 0x9e3779b97f4a7c15; }
  void mix(nb::handle object) { mix(reinterpret_cast<uintptr_t>(object.ptr())); }

  bool add(nb::handle value, std::optional<View>& view) {
    view = try_import(value);
    if (!view) return false;
    mix(view->dtype->index | view->traits << 8);
    mix(view->meaning);
    for (size_t i = 0; i < view->axes.size(); ++i) mix(view->axes[i].length), mix(view->axes[i].stride);
    return true;
  }

  bool read(nb::handle value, nb::handle given, PyObject* const* request) {
    mix(value.type());
    for (int i = 0; i < kRequestSize; ++i)
      PyUnicode_CheckExact(request[i]) ? mix(PyObject_Hash(request[i])) : mix(nb::handle(request[i]));
    return add(value, source) && (given.is_none() || add(given, destination));
  }
};

bool same_request(const nb::tuple& known, PyObject* const* request) {
  for (int i = 0; i < kRequestSize; ++i) {
    PyObject *a = PyTuple_GET_ITEM(known.ptr(), i), *b = request[i];
    if (a != b && !(PyUnicode_CheckExact(a) && PyUnicode_CheckExact(b) && !PyUnicode_Compare(a, b)))
      return false;
  }
  return true;
}

long watched() {
  PyObject* bits = nullptr;
  if (PyContextVar_Get(watch, nullptr, &bits) < 0) throw nb::python_error();
  return bits ? PyLong_AsLong(nb::steal(bits).ptr()) : 0;
}

bool same_elements(const View& a, const View& b) {
  bool same = a.axes.size() == b.axes.size();
  for (size_t i = 0; same && i < a.axes.size(); ++i)
    same = a.axes[i].length == b.axes[i].length &&
           (a.axes[i].length < 2 || a.axes[i].stride == b.axes[i].stride);
  return same;
}

// `source` and `result` are the views that the planner saw.
void remember(nb::tuple request, nb::handle value, nb::handle given, nb::handle_t<Program> program,
              const View& source, const View& result, nb::handle exporter, long yields_to) {
  Call call;
  if (request.size() != kRequestSize || !call.read(value, given, &PyTuple_GET_ITEM(request.ptr(), 0))) return;
  // Another thread may have reshaped either tensor while the program ran.
  if (!same_elements(*call.source, source) || (call.destination && !same_elements(*call.destination, result)))
    return;
  if (given.is_none() && !nb::cast<const Exporter&>(exporter).holds(*result.dtype)) return;
  if (entries.size() >= kMaxEntries) auto dropped = std::exchange(entries, {});
  auto entry = std::make_shared<const Entry>(Entry{request, nb::borrow(value.type()), *call.source,
                                                   call.destination ? *call.destination : result,
                                                   nb::borrow(exporter), nb::borrow(program), yields_to});
  entries[call.hash].swap(entry);
}

// The bytes of numbers, or of lists or tuples of them, as doubles; or None if any is something else.
// Unlike the arguments, which may change later, that can serve as a key.
nb::object numbers_key(nb::handle first, nb::handle second, nb::handle third) {
  double key[64];
  size_t used = 0;
  for (nb::handle given : {first, second, third}) {
    PyObject* one = given.ptr();
    const bool several = PyTuple_CheckExact(one) || PyList_CheckExact(one);
    const size_t count = several ? PySequence_Fast_GET_SIZE(one) : 1;
    if (used + 1 + count > std::size(key)) return nb::none();
    key[used++] = static_cast<double>(count);
    for (size_t i = 0; i < count; ++i) {
      PyObject* item = several ? PySequence_Fast_GET_ITEM(one, i) : one;
      if (!PyFloat_Check(item) && !PyLong_CheckExact(item)) return nb::none();
      key[used++] = PyFloat_Check(item) ? PyFloat_AS_DOUBLE(item) : PyLong_AsDouble(item);
      if (PyErr_Occurred()) return PyErr_Clear(), nb::none();
    }
  }
  return nb::bytes(key, used * sizeof(double));
}

PyObject* replay_entry(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2 + kRequestSize) return PyErr_Format(PyExc_TypeError, "replay takes six arguments");
  return or_else([&] { return replay(args[0], args[1], args + 2); }, [] { return Py_NewRef(Py_None); });
}

PyMethodDef replay_method{"replay", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(replay_entry)),
                          METH_FASTCALL, nullptr};

}  // namespace

nb::object replay(nb::handle value, nb::handle given, PyObject* const* request) {
  Call call;
  if (!call.read(value, given, request)) return {};
  const auto found = entries.find(call.hash);
  if (found == entries.end()) return {};
  const std::shared_ptr<const Entry> entry = found->second;  // another thread may replace it while we copy
  const View& source = *call.source;
  if (!entry->type.is(value.type()) || !entry->source.matches(source) ||
      !same_request(entry->request, request) || entry->exporter.is_none() == given.is_none() ||
      (watched() & entry->yields_to))
    return {};
  const Program& program = *nb::inst_ptr<Program>(entry->program);
  if (call.destination) {
    const View& destination = *call.destination;
    const bool apart = source.address + source.high <= destination.address + destination.low ||
                       destination.address + destination.high <= source.address + source.low;
    if (!apart || !entry->destination.matches(destination) || !program.fits(source, destination)) return {};
    program.run(source, destination);
    return nb::borrow(given);
  }
  if (source.device.device_type != kDLCPU) return {};
  View result = allocate_view(entry->destination, false);
  if (!program.fits(source, result)) return {};
  result.meaning = entry->destination.meaning;
  program.run(source, result);
  return export_view(*nb::inst_ptr<Exporter>(entry->exporter), std::move(result), false);
}

void bind_replay(nb::module_& module) {
  watch = own(PyContextVar_New("tensorway_watch", nullptr)).release().ptr();
  module.attr("watch") = nb::handle(watch);
  module.attr("replay") = own(PyCFunction_New(&replay_method, nullptr));
  module.def("remember", remember, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg());
  module.def("numbers_key", numbers_key, nb::arg().none(), nb::arg().none(), nb::arg().none());
  module.def("forget", [] { auto dropped = std::exchange(entries, {}); });
}

}  // namespace tw
