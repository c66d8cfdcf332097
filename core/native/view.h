// A layout placed on a Storage. tensorway.Tensor is a View without encodings.
#pragma once

#include "layout.h"
#include "storage.h"

namespace tw {

struct View : Layout {
  uintptr_t address = 0;  // of the first element
  DLDevice device{kDLCPU, 0};
  bool readonly = false;
  nb::object storage;  // null once closed
  nb::object meaning;  // null, or the core.meaning.Meaning that goes with these elements
  nb::object info;     // null, or the TensorInfo that this very view was made from

  static inline nb::handle type, tensor_type;

  const View& live() const {
    if (!storage) fail("ClosedError", "the tensor was closed. Views taken before close() are still valid.");
    return *this;
  }

  // Measures the layout and checks it against the address.
  void settle(bool strided);

  // Puts a settled view on `known` if that is a Storage that covers it, and says whether it did.
  bool reuse(nb::handle known);

  // Puts a settled view on a new Storage that spans its elements.
  void hold(Claim&& claim);

  // Either of the two: `keeper` owns the memory. It may be a Storage, or bear the mark of one.
  void attach(nb::handle keeper, Claim&& claim);

  bool inside(uintptr_t start, int64_t bytes) const {
    return size == 0 || (address + low >= start && address + high <= start + bytes);
  }
};

// A measured layout on new memory.
View allocate_view(const Layout& layout, bool zeroed);

}  // namespace tw
