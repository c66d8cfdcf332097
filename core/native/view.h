// A layout placed on a Storage. tensorway.Tensor is a View without encodings.
#pragma once

#include "layout.h"
#include "storage.h"

namespace tw {

struct View : Layout {
  uintptr_t address = 0;  // of the first element
  DLDevice device{kDLCPU, 0};
  bool readonly = false;
  nb::object storage;

  static inline nb::handle type;

  // Measures the layout and checks it against the address.
  void settle(bool strided);

  // Puts a settled view on `known` if that is a Storage that covers it, and says whether it did.
  bool reuse(nb::handle known);

  // Puts a settled view on a new Storage that spans its elements.
  void hold(Claim&& claim);

  // Either of the two: `keeper` is the framework's object that owns the memory, and may bear a mark.
  void attach(nb::handle keeper, Claim&& claim);

  bool inside(uintptr_t start, int64_t bytes) const {
    return size == 0 || (address + low >= start && address + high <= start + bytes);
  }
};

View allocate_view(Layout layout, bool strided, bool zeroed);

}  // namespace tw
