// The way in: any value as a view of its memory. Each type of value has one Importer.
#pragma once

#include "exchange/target.h"

namespace tw {

// core/backends/definition.py and _native.pyi describe the fields. Any but the route may be null.
struct Importer {
  Route route;
  nb::object backend;
  const Target* target = nullptr;  // the backend's
  bool plain, builds, tabular;
  nb::object is_tracked, is_negated, is_conjugated, byte_dtypes, backing, owner, bounds, freeze, alias, guard,
      tracers;
};

// The Importer of a value's type. It is held, as the table may be cleared while a hook runs.
class HeldImporter {
 public:
  explicit HeldImporter(nb::handle value);
  const Importer* operator->() const { return importer_; }
  const Importer& operator*() const { return *importer_; }

 private:
  nb::object object_;
  const Importer* importer_;
};

// A value on its way through the planner.
struct Source {
  nb::handle value;
  HeldImporter importer;
  View view;          // it may have no Storage until hold()
  nb::object copied;  // null, or the Copied that the backend gave in place of a view
  nb::object owner;   // what Importer::owner gave

  // Reads no tensor's data. `wanted` is the dtype that the caller needs, and `casts` says whether it may be
  // reached by a cast. They tell how to build Python numbers and tables, which are copied in any case.
  Source(nb::handle value, HeldImporter importer, const DType* wanted, bool casts = true);
  explicit Source(nb::handle value, const DType* wanted = nullptr, bool casts = true)
      : Source(value, HeldImporter(value), wanted, casts) {}

  bool belongs_to(const Target& target) const { return importer->target == &target; }
  // A value of no backend is answered with a Tensor.
  const Target& own_kind() const { return importer->target ? *importer->target : tensor_target(); }
  // Whether the value itself can be the result of a hand-off to its own framework.
  bool is_plain() const;
  // Whether the view is new memory that holds nothing until fill().
  bool needs_filling() const { return copied && !copied.attr("fill").is_none(); }

  // Takes a share of the memory, which the view needs before it is read or given away.
  void hold();
  void fill() const;
  // A tracer would record our result, or our decision to change nothing, as a constant.
  void refuse_if_traced() const;
  // Lets the view, which may outlive the call, tell the framework of writes.
  void remember_origin();
  // Keeps the framework from moving or freeing memory that others will now share.
  void freeze_storage() const;
  // Whether the framework can detach or reshape it by itself, which then needs no hold().
  bool has_alias() const { return importer->alias && on_host(view.device) && !view.dtype->sub_byte(); }
  nb::object alias(const std::optional<StridedShape>& reshaped) const;
};

// False for what the walk of a container leaves alone, and for a column.
bool is_tensor(nb::handle value, const Importer& importer);

// Tells the view's origin, if it has one, that its elements change.
void mark_written(const View& view);

void bind_importer(nb::module_& module);

}  // namespace tw
