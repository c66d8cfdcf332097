#include "exchange/containers.h"

#include <tsl/robin_map.h>

namespace tw {
namespace {

bool is_exact_container(PyObject* value) {
  return PyDict_CheckExact(value) || PyList_CheckExact(value) || PyTuple_CheckExact(value);
}

bool is_never_a_tensor(PyObject* value) {
  return value == Py_None || PyUnicode_CheckExact(value) || PyLong_CheckExact(value) || PyBool_Check(value) ||
         PyFloat_CheckExact(value) || PyBytes_CheckExact(value);
}

// Where a value lies, for an error: under a key or an index of its parent.
struct Place {
  const Place* parent;
  nb::handle key;
  size_t index;
  int depth;

  nb::object in_words() const {
    if (!parent) return nb::str("at ");
    return format("{}[{!r}]", parent->in_words(), key ? nb::borrow(key) : nb::int_(index));
  }
};

class Walk {
 public:
  Walk(const LeafFunction& function, Walking how) : function_(function), how_(how), done_(16) {}

  nb::object visit(nb::handle value, const Place& place) {
    if (is_never_a_tensor(value.ptr())) return nb::borrow(value);
    if (const auto known = done_.find(value.ptr()); known != done_.end()) return known->second.result;
    if (place.depth > kMaxDepth)
      fail("ArgumentError", "the containers are nested more than {} deep, or contain themselves", kMaxDepth);
    nb::object result = nb::borrow(value);
    HeldImporter importer(value);
    if (is_container(value, *importer, how_))
      result = rebuild(value, place);
    else if (is_tensor(value, *importer) ||
             (how_ == Walking::kWidely && importer->tabular && is_true(callback("is_column", value))))
      result = apply(value, std::move(importer), place);
    if (place.parent) done_[value.ptr()] = {nb::borrow(value), result};
    return result;
  }

 private:
  nb::object apply(nb::handle tensor, HeldImporter&& importer, const Place& place) {
    const bool optional = importer->tabular;
    try {
      return function_(tensor, std::move(importer));
    } catch (nb::python_error& error) {
      if (!place.parent) throw;
      // A column of text or dates, say, is one more leaf that is no tensor.
      for (const char* name : {"UnsupportedError", "ArgumentError", "MissingFrameworkError"})
        if (optional && error.matches(error_class(name))) return nb::borrow(tensor);
      rethrow_at(error, place.in_words());
    }
  }

  // The children are replaced in a copy, which no other code can change while we walk it.
  nb::object rebuild(nb::handle value, const Place& place) {
    PyObject* given = value.ptr();
    const bool exact = is_exact_container(given);
    nb::object children = !exact
                              ? callback("children_of", value)
                              : own(PyDict_CheckExact(given) ? PyDict_Copy(given) : PySequence_List(given));
    bool changed = false;
    const auto replace = [&](nb::handle key, size_t index, nb::handle child) {
      nb::object result = visit(child, {&place, key, index, place.depth + 1});
      if (result.is(child)) return;
      changed = true;
      key ? void(children[key] = result) : void(nb::borrow<nb::list>(children)[index] = result);
    };
    if (PyDict_CheckExact(children.ptr())) {
      PyObject *key, *child;
      for (Py_ssize_t at = 0; PyDict_Next(children.ptr(), &at, &key, &child);) replace(key, 0, child);
    } else {
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(children.ptr()); ++i)
        replace({}, i, PyList_GET_ITEM(children.ptr(), i));
    }
    if (!changed && (how_ == Walking::kReuses || PyTuple_Check(given))) return nb::borrow(value);
    if (!exact) return callback("with_children", value, children);
    return PyTuple_CheckExact(given) ? own(PyList_AsTuple(children.ptr())) : children;
  }

  // The original is kept beside its result so that its address cannot be reused.
  struct Done {
    nb::object original, result;
  };

  const LeafFunction& function_;
  const Walking how_;
  tsl::robin_pg_map<PyObject*, Done> done_;
};

}  // namespace

bool is_container(nb::handle value, const Importer& importer, Walking how) {
  if (importer.backend || importer.route.kind != Route::kSteps) return false;
  return is_exact_container(value.ptr()) || is_true(callback("has_children", value, how == Walking::kWidely));
}

nb::object map_tensors(const LeafFunction& function, nb::handle value, Walking how) {
  return Walk(function, how).visit(value, {});
}

}  // namespace tw
