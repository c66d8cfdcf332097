// A StridedShape placed on a Storage. tensorway.Tensor is a View without encodings.
#pragma once

#include "tensor/strided_shape.h"
#include "tensor/storage.h"

namespace tw {

// The fields of the named tuple Metadata, in core/types/metadata.py.
enum MetadataField { kLabels, kQuant, kFormat };

// Null where there is no metadata, or the field is None.
inline nb::handle field_of(nb::handle metadata, MetadataField which) {
  PyObject* found = metadata ? PyTuple_GET_ITEM(metadata.ptr(), which) : Py_None;
  return found == Py_None ? nullptr : found;
}

struct View : StridedShape {
  uintptr_t address = 0;  // of the first element
  DLDevice device = kCpu;
  bool readonly = false;
  nb::object storage;    // null once closed
  nb::object metadata;   // null, or the Metadata of these elements
  nb::object info;       // null, or the TensorInfo that this very view was made from
  nb::object origin;     // null, or a framework's value on this memory, which is told of our writes
  uintptr_t handle = 0;  // of an opaque buffer, until the view is on a Storage

  static inline nb::handle type, tensor_type;

  const View& live() const {
    if (!storage) fail("ClosedError", "the tensor was closed. Views taken before close() are still valid.");
    return *this;
  }

  nb::handle field(MetadataField which) const { return field_of(metadata, which); }
  // A tiled or YUV tensor's shape is not that of its memory.
  Integers logical_shape() const;
  void set_metadata(nb::object given);
  // The same elements under another measured shape, with no metadata.
  View with_shape(const StridedShape& shape) const;

  // Measures the shape and checks it against the address.
  void settle(bool strided);

  // Puts a settled view on `known` if that is a Storage that covers it, and says whether it did.
  bool reuse(nb::handle known);

  // Puts a settled view on a new Storage that spans its elements.
  void hold(Claim&& claim);

  // Either of the two: `owner` owns the memory. It may be a Storage, or bear the mark of one.
  void attach(nb::handle owner, Claim&& claim);

  bool inside(uintptr_t start, int64_t bytes) const {
    return size == 0 || (address + low >= start && address + high <= start + bytes);
  }
};

// Whether a bool on the host has a byte that is neither 0 nor 1. It reads every element.
bool has_loose_bools(const View& view);

// A measured shape on new host memory.
View allocate_view(const StridedShape& shape, bool zeroed);

nb::object to_tensor(View view);

}  // namespace tw
