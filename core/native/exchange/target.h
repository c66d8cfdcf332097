// The way out: what a framework can share, and how a view becomes one of its values.
#pragma once

#include <optional>

#include "tensor/view.h"

namespace tw {

// How values cross to or from a framework. Python names one by giving numpy.ndarray, View or Tensor, the
// capsule of a DLPack exchange API, or a tuple of steps: each a function or an attribute's name.
struct Route {
  enum { kNdarray, kView, kExchangeApi, kSteps } kind;
  nb::object given;
  const DLPackExchangeAPI* api = nullptr;
  bool gives_dlpack;

  // `dlpack` says whether steps lead to a capsule or from one.
  Route(nb::handle given, bool dlpack);
  nb::object pipe(nb::object value) const;
};

// core/backends/definition.py describes the fields.
struct Exporter {
  Route route;
  DTypeSet dtypes;
  nb::object owner, wrapper;
};

// What the planner reads of a backend. core/backends/base.py makes one from each backend's tables.
struct Target {
  nb::handle backend;  // which owns this
  DTypeSet certain;    // the dtypes that it takes in any shape; `require` is asked about the others
  uint32_t refuses;
  nb::dict rebuilt;
  std::optional<Exporter> exporter;
  bool immutable, holds_host, allocates_on_host;
  bool has_obstacles, has_is_tensor, hears_writes;  // whether those hooks are worth a call
};

// A backend, kept alive for one call.
struct Backend {
  nb::object object;  // null for one that is never freed
  const Target* target;

  // From a backend or its name.
  explicit Backend(nb::handle given);
  // From a caller's argument, which must be a name.
  static Backend named(nb::handle name) {
    return PyUnicode_Check(name.ptr()) ? Backend(name) : Backend(callback("backend", name));
  }
};

// That of tensorway.Tensor.
const Target& tensor_target();

// A value on the memory of a view that has no obstacles. On a device, the framework's stream waits for it.
nb::object export_view(const Target& target, View&& view, bool writes);

void bind_target(nb::module_& module);

}  // namespace tw
