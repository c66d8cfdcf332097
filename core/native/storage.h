// A span of memory and what keeps it alive. Every view, in any framework, holds a Storage.
#pragma once

#include <dlpack/dlpack.h>

#include "python.h"

namespace tw {

// A claim on memory: a Python object, a callback, or both. It is released once, with the GIL held.
struct Claim {
  PyObject* owner = nullptr;
  void (*release)(void*) = nullptr;
  void* context = nullptr;

  Claim() = default;
  Claim(nb::handle owner, void (*release)(void*) = nullptr, void* context = nullptr)
      : owner(owner.inc_ref().ptr()), release(release), context(context) {}
  Claim(Claim&& other) noexcept : owner(other.owner), release(other.release), context(other.context) {
    other.owner = nullptr;
    other.release = nullptr;
  }
  ~Claim();
};

struct Storage {
  uintptr_t address;
  int64_t size;
  DLDevice device;
  bool readonly;
  Claim claim;

  static inline nb::handle type;
  // The attribute under which a value that we exported remembers its Storage. Importing that value
  // reuses the Storage, so round trips do not pile up a chain of owners.
  static inline nb::handle mark;
};

inline Storage& storage_of(nb::handle object) { return *nb::inst_ptr<Storage>(object); }

inline bool on_host(DLDevice device) {
  return device.device_type == kDLCPU || device.device_type == kDLCUDAHost ||
         device.device_type == kDLROCMHost;
}

constexpr size_t kAlignment = 64;

// Aligned host memory. Its last byte is zero, so the spare bits of packed elements are too.
nb::object allocate_storage(int64_t size, bool zeroed);

// Drops a reference from any thread, with or without the GIL, at any point of shutdown.
void release_from_anywhere(PyObject* object);

}  // namespace tw
