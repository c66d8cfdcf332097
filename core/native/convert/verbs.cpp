// convert, cast and their kin. They are C functions, as a Python frame would be a fifth of a hand-off.
// They differ only in which parameters they have.
#include <nanobind/stl/pair.h>

#include <vector>

#include "convert/planner.h"
#include "exchange/containers.h"

namespace tw {
namespace {

enum Parameter {
  kValue,
  kTarget,
  kDType,
  kDevice,
  kLayoutText,
  kShape,
  kCopy,
  kWillNotWrite,
  kLike,
  kNulls,
  kWhy,
  kParameters
};
constexpr const char* kNames[kParameters] = {"x",    "target",         "dtype", "device", "layout", "shape",
                                             "copy", "will_not_write", "like",  "nulls",  "why"};
nb::handle names[kParameters];

// Null for a parameter that was not given, or for an optional one that was given as None.
using Arguments = nb::handle[kParameters];

struct Verb {
  const char* name;
  nb::object (*body)(const Arguments&);
  std::vector<Parameter> parameters;
  size_t required, positional;
  const char* doc;
  PyMethodDef method;
};

void read_arguments(const Verb& verb, PyObject* const* given, size_t count, PyObject* keywords,
                    Arguments& found) {
  const auto refuse = [&](const char* problem, auto detail) {
    PyErr_Format(PyExc_TypeError, "%s() %S", verb.name, format(problem, detail).ptr());
    throw nb::python_error();
  };
  if (count > verb.positional) refuse("takes at most {} positional arguments", verb.positional);
  for (size_t i = 0; i < count; ++i) found[verb.parameters[i]] = given[i];
  for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
    const nb::handle name = PyTuple_GET_ITEM(keywords, i);
    const auto first = verb.parameters.begin(), last = verb.parameters.end();
    auto at = std::find_if(first, last, [&](Parameter each) { return name.is(names[each]); });
    if (at == last) at = std::find_if(first, last, [&](Parameter each) { return name.equal(names[each]); });
    if (at == last) refuse("got an unexpected keyword argument {!r}", name);
    if (found[*at]) refuse("got multiple values for argument {!r}", name);
    found[*at] = given[count + i];
  }
  for (size_t i = 0; i < verb.parameters.size(); ++i) {
    const Parameter each = verb.parameters[i];
    if (i < verb.required && !found[each]) refuse("is missing the argument {!r}", names[each]);
    if (i >= verb.required && found[each].is_none() && each != kWillNotWrite) found[each] = nullptr;
  }
}

Request read_request(const Arguments& given) {
  Request request;
  if (const nb::handle copy = given[kCopy]) {
    if (!PyBool_Check(copy.ptr())) fail("ArgumentError", "copy must be True, False or None, not {!r}", copy);
    request.copy = copy.is(Py_True) ? Request::kAlways : Request::kNever;
  }
  if (const nb::handle promise = given[kWillNotWrite]) {
    if (!PyBool_Check(promise.ptr()))
      fail("ArgumentError", "will_not_write must be True or False, not {!r}", promise);
    if (promise.is(Py_True)) request.use = Request::kReads;
  }
  if (given[kNulls]) callback("filler", given[kNulls]);
  if (given[kWhy]) request.copy = Request::kAlways, request.why = given[kWhy];
  if (given[kDType]) request.dtype = &read_dtype(given[kDType]);
  if (given[kDevice]) request.device = read_device(given[kDevice]);
  request.layout = given[kLayoutText];
  request.shape = given[kShape];
  return request;
}

// The target that the caller named, or that of `like`, whose device then goes into the request.
Backend read_target(const Arguments& given, Request& request) {
  const nb::handle name = given[kTarget], like = given[kLike];
  if (name.is_valid() == like.is_valid())
    fail("ArgumentError", "pass a target such as 'torch', or like=, but not both");
  if (name) return Backend::named(name);
  const HeldImporter importer(like);
  if (!importer->backend)
    fail("ArgumentError", "like must be a framework's tensor, not a {}", callback("type_name", like));
  if (!request.device) {
    const DLDevice there = Source(like, importer, nullptr).view.device;
    request.device = on_host(there) ? kCpu : there;
  }
  return Backend(importer->backend);
}

// Calls the function with the value as a Source. A column or a table is first told how to fill its nulls.
template <typename Function>
nb::object with_source(nb::handle value, HeldImporter&& importer, const Arguments& given,
                       const Request& request, Function function) {
  if (!given[kNulls]) return function(Source(value, std::move(importer), request.dtype));
  const nb::object filled = callback("with_nulls_filled", value, given[kNulls]);
  return function(Source(filled, request.dtype));
}

// Applies a function to a tensor, or to each one in a container. Plain values pass through.
template <typename Function>
nb::object each_tensor(nb::handle value, Function function) {
  HeldImporter importer(value);
  if (is_container(value, *importer, Walking::kWidely))
    return map_tensors(std::cref(function), value, Walking::kWidely);
  PyObject* x = value.ptr();
  const bool plain = x == Py_None || PyUnicode_CheckExact(x) || PyBool_Check(x) || PyLong_CheckExact(x) ||
                     PyFloat_CheckExact(x) || PyComplex_CheckExact(x);
  return plain ? nb::borrow(value) : function(value, std::move(importer));
}

nb::object convert(const Arguments& given) {
  Request request = read_request(given);
  const Backend to = read_target(given, request);
  return each_tensor(given[kValue], [&](nb::handle x, HeldImporter&& importer) {
    return with_source(x, std::move(importer), given, request,
                       [&](Source&& source) { return hand_off(std::move(source), request, *to.target); });
  });
}

nb::object explain(const Arguments& given) {
  Request request = read_request(given);
  const Backend to = read_target(given, request);
  nb::list decisions;
  each_tensor(given[kValue], [&](nb::handle x, HeldImporter&& importer) {
    if (PyCapsule_CheckExact(x.ptr()))
      fail("ArgumentError", "explaining a DLPack capsule would consume it. Call from_dlpack on it first.");
    return with_source(x, std::move(importer), given, request, [&](Source&& source) {
      const Decision decision = plan(source, request, *to.target);
      if (decision.copies())
        decisions.append(nb::make_tuple(reasons_in_words(source, request, decision), decision.nbytes));
      return nb::borrow(x);
    });
  });
  return decisions;
}

nb::object to_target(const Arguments& given) {
  const Request request = read_request(given);
  return with_source(given[kValue], HeldImporter(given[kValue]), given, request, [&](Source&& source) {
    return hand_off(std::move(source), request,
                    given[kTarget] ? *Backend(given[kTarget]).target : tensor_target());
  });
}

nb::object to_own_kind(const Arguments& given) {
  const Request request = read_request(given);
  Source source(given[kValue], request.dtype);
  return hand_off(std::move(source), request, source.own_kind());
}

nb::object to_consumer(const Arguments& given) {
  return hand_off(Source(given[kValue]), read_request(given),
                  *Backend(callbacks.attr("DLPACK_CONSUMER")).target);
}

// clang-format off
Verb verbs[] = {
    {"convert", convert, {kValue, kTarget, kDType, kDevice, kLayoutText, kCopy, kWillNotWrite, kLike, kNulls}, 1, 7,
R"(convert(x, target=None, dtype=None, device=None, layout=None, copy=None, will_not_write=False, *, like=None, nulls=None)
--

x as a tensor of the target framework: "numpy", "torch", "ort" or any other backend's name.

It shares memory wherever that is safe, and otherwise copies once. It maps over dicts, lists,
tuples, dataclasses and JAX's pytrees, and leaves their other leaves alone.

dtype, device: cast or move in the same step.
layout: reorder the axes, as in "NHWC->NCHW". The result is dense.
copy: False raises CopyRequiredError rather than copy; True always copies.
will_not_write: share read-only memory with a target that cannot keep it read-only.
like: in place of a target, a tensor whose framework and device the result gets.
nulls: "nan" or a number, which fills the nulls of a column or a table.)"},

    {"as_tensor", to_target, {kValue, kDType, kCopy, kNulls}, 1, 1,
R"(as_tensor(x, *, dtype=None, copy=None, nulls=None)
--

A Tensor on the memory of x.

x is a backend's tensor, a DLPack producer or capsule, a buffer, an array interface, a column,
a table, a nested list or a scalar. The options are as in `convert`.)"},

    {"cast", to_own_kind, {kValue, kDType, kCopy}, 2, 2,
R"(cast(x, dtype, *, copy=None)
--

x's values in another dtype, as x's own kind of tensor. A cast means the same for every kind.)"},

    {"reshape", to_own_kind, {kValue, kShape, kCopy}, 2, 2,
R"(reshape(x, shape, *, copy=None)
--

x with another shape, as x's own kind of tensor: a view if one exists, and otherwise a copy.)"},

    {"to_device", to_own_kind, {kValue, kDevice, kCopy}, 2, 2,
R"(to_device(x, device, *, copy=None)
--

x on that device, as x's own kind of tensor. It is copied only if it is elsewhere.)"},

    // These are not public. _native.pyi describes them.
    {"explain", explain, {kValue, kTarget, kDType, kDevice, kLayoutText, kCopy, kWillNotWrite, kLike, kNulls}, 1, 7},
    {"to_consumer", to_consumer, {kValue, kDevice, kCopy}, 1, 3},
    {"hand_off", to_target, {kValue, kTarget, kCopy, kWillNotWrite, kDType, kDevice, kLayoutText, kShape, kNulls, kWhy}, 2, 4},
};
// clang-format on

// A function with no `self` pickles by its name, so each verb needs an entry point of its own.
template <size_t kIndex>
PyObject* enter(PyObject*, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  nb::object result;
  succeeds([&] {
    Arguments arguments;
    read_arguments(verbs[kIndex], given, count, keywords, arguments);
    result = verbs[kIndex].body(arguments);
  });
  return result.release().ptr();
}

template <size_t... kIndex>
void add_verbs(nb::module_& module, std::index_sequence<kIndex...>) {
  const auto add = [&](Verb& verb, auto entry) {
    verb.method = {verb.name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)),
                   METH_FASTCALL | METH_KEYWORDS, verb.doc};
    module.attr(verb.name) = own(PyCFunction_NewEx(&verb.method, nullptr, nb::str("tensorway").ptr()));
  };
  (add(verbs[kIndex], enter<kIndex>), ...);
}

}  // namespace

void bind_verbs(nb::module_& module) {
  for (int i = 0; i < kParameters; ++i) names[i] = interned(kNames[i]);
  add_verbs(module, std::make_index_sequence<std::size(verbs)>());
  module.attr("copy_scopes") = copy_scopes =
      own(PyContextVar_New("tensorway_copy_scopes", nb::tuple().ptr())).release();

  const auto any = nb::arg().none();
  module.attr("MAX_DEPTH") = kMaxDepth;
  module.def("is_container", [](nb::handle value) { return is_container(value, *HeldImporter(value)); }, any);
  module.def(
      "map_tensors",
      [](nb::handle function, nb::handle value, bool reuses) {
        return map_tensors([function](nb::handle leaf, HeldImporter&&) { return call(function, leaf); },
                           value, reuses ? Walking::kReuses : Walking::kCopies);
      },
      nb::arg("function"), nb::arg("value").none(), nb::arg("reuses") = false);
  module.def(
      "describe",
      [](nb::handle value, bool keeps) {
        Source source(value);
        source.hold();
        if (keeps) source.freeze_storage(), source.remember_origin();
        return std::pair(source.view, source.copied ? nb::object(source.copied.attr("reason")) : nb::none());
      },
      nb::arg("value").none(), nb::arg("keeps") = false);
  module.def(
      "read",
      [](nb::handle value, nb::handle wanted, bool keeps) {
        Source source(value, wanted.is_none() ? nullptr : &read_dtype(wanted), false);
        load(source);
        if (keeps) source.freeze_storage(), source.remember_origin();
        return std::move(source.view);
      },
      nb::arg("value").none(), nb::arg("wanted") = nb::none(), nb::arg("keeps") = false);
}

}  // namespace tw
