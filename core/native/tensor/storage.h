// A span of memory and what keeps it alive. Every view, in any framework, holds a Storage.
#pragma once

#include <dlpack/dlpack.h>

#include "cpython.h"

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

// A plain CPython type: one is made for each hand-off, and nanobind's bookkeeping would double its cost.
struct Storage {
  PyObject_HEAD uintptr_t address;
  int64_t size;
  DLDevice device;
  bool readonly;
  Claim claim;

  static inline nb::handle type;
  // The attribute under which a value that we exported remembers its Storage. Importing that value
  // reuses the Storage, so round trips do not pile up a chain of owners.
  static inline nb::handle mark;
};

inline Storage& storage_of(nb::handle object) { return *reinterpret_cast<Storage*>(object.ptr()); }

void bind_storage(nb::module_& module);
nb::object make_storage(uintptr_t address, int64_t size, DLDevice device, bool readonly, Claim&& claim);

constexpr DLDevice kCpu{kDLCPU, 0};

// To a tensorway.Device, and from anything that its constructor takes.
nb::object device_object(DLDevice device);
DLDevice read_device(nb::handle spelling);

inline bool on_host(DLDevice device) {
  return device.device_type == kDLCPU || device.device_type == kDLCUDAHost ||
         device.device_type == kDLROCMHost;
}

// Whether memory is named by a handle, such as a cl_mem, to which no offset may be added. A Storage there
// starts at the start of its buffer, so its address is the handle, and a view's distance from it the offset.
inline bool is_opaque(DLDevice device) {
  return device.device_type == kDLOpenCL || device.device_type == kDLVulkan ||
         device.device_type == kDLMetal || device.device_type == kDLWebGPU;
}

// The body of a bf_getbuffer slot: `fill` returns as PyObject_GetBuffer does, or throws.
template <typename Fill>
int export_buffer(DLDevice device, Py_buffer* buffer, Fill fill) {
  buffer->obj = nullptr;
  const auto body = [&] {
    if (!on_host(device)) fail("ExchangeError", "device memory has no host buffer; move it to the CPU first");
    if (fill() != 0)
      fail("ExchangeError", "cannot give this buffer: {}", nb::borrow(nb::python_error().value()));
  };
  return succeeds(body) ? 0 : -1;
}

constexpr size_t kAlignment = 64;

// Aligned host memory. Its last byte is zero, so the spare bits of packed elements are too.
nb::object allocate_storage(uint64_t size, bool zeroed, size_t alignment = kAlignment);

// Drops a reference from any thread, with or without the GIL, at any point of shutdown.
void release_from_anywhere(PyObject* object);

}  // namespace tw
