#include "tensor/storage.h"

#include <atomic>
#include <vector>

#include "tensor/blocks.h"
#include "tensor/strided_shape.h"

namespace tw {
namespace {

// Owners can form a chain through other libraries' capsules. Releasing a long one by recursion
// would overflow the stack, so deep claims wait for the outermost release.
constexpr int kMaxDepth = 32;
thread_local int depth = 0;
thread_local std::vector<Claim>* waiting = nullptr;

// A thread that still waits for the GIL when shutdown begins never returns, and JAX 0.10 joins its
// threads. So at exit those that wait are let through, and later ones leave the memory to the process.
std::atomic<bool> exiting{false};
std::atomic<int> releasing{0};

void finish_releases() {
  exiting = true;
  nb::gil_scoped_release unlocked;
  // Bounded, as a forked child may inherit the count of a thread that it does not have.
  for (int i = 0; releasing && i < 1000; ++i) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace

Claim::~Claim() {
  if (!owner && !release) return;
  if (!release && Py_REFCNT(owner) > 1) {  // nothing is freed, so nothing can recurse
    Py_DECREF(owner);
    return;
  }
  if (releases_block(release)) {  // which runs no Python
    release(context);
    return;
  }
  if (depth == kMaxDepth) {
    waiting->push_back(std::move(*this));
    return;
  }
  std::vector<Claim> deferred;
  if (depth++ == 0) waiting = &deferred;
  survive_shutdown([this] {
    if (release) {
      nb::error_scope pending;  // a deleter may run Python code while an exception propagates
      release(context);
    }
    Py_XDECREF(owner);
  });
  while (!deferred.empty()) {
    Claim next = std::move(deferred.back());
    deferred.pop_back();
  }
  --depth;
}

nb::object make_storage(uintptr_t address, int64_t size, DLDevice device, bool readonly, Claim&& claim) {
  nb::object object = own(_PyObject_New(reinterpret_cast<PyTypeObject*>(Storage::type.ptr())));
  Storage& storage = storage_of(object);
  storage.address = address;
  storage.size = size;
  storage.device = device;
  storage.readonly = readonly;
  new (&storage.claim) Claim(std::move(claim));
  return object;
}

nb::object allocate_storage(uint64_t size, bool zeroed, size_t alignment) {
  const Block block = size > kMaxBytes ? Block{} : allocate_block(size + alignment, zeroed);
  if (!block.start) fail("OutOfMemoryError", "cannot allocate {} bytes on the host", size);
  const uintptr_t address = (reinterpret_cast<uintptr_t>(block.start) + alignment - 1) & ~(alignment - 1);
  if (!zeroed) reinterpret_cast<char*>(address)[size ? size - 1 : 0] = 0;
  return make_storage(address, size, kCpu, false, Claim({}, block.release, block.context));
}

void release_from_anywhere(PyObject* object) {
  if (!Py_IsInitialized()) return;  // shutting down: the memory goes back with the process
  ++releasing;
  if (!exiting || PyGILState_Check())
    survive_shutdown([object] {
      PyGILState_STATE state = PyGILState_Ensure();
      Py_DECREF(object);
      PyGILState_Release(state);
    });
  --releasing;
}

nb::object device_object(DLDevice device) {
  return callback("device_from_dlpack", static_cast<int>(device.device_type), device.device_id);
}

DLDevice read_device(nb::handle spelling) {
  const nb::str text(spelling);
  if (PyUnicode_CompareWithASCIIString(text.ptr(), "cpu") == 0) return kCpu;
  const nb::object pair = callback("device_to_dlpack", text);
  return {static_cast<DLDeviceType>(nb::cast<int>(pair[0])), nb::cast<int>(pair[1])};
}

void bind_storage(nb::module_& module) {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(finish_releases));
  void (*dealloc)(PyObject*) = [](PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    storage_of(self).claim.~Claim();
    PyObject_Free(self);
    Py_DECREF(type);
  };
  int (*get_buffer)(PyObject*, Py_buffer*, int) = [](PyObject* self, Py_buffer* buffer, int flags) {
    const Storage& storage = storage_of(self);
    return export_buffer(storage.device, buffer, [&] {
      return PyBuffer_FillInfo(buffer, self, reinterpret_cast<void*>(storage.address), storage.size,
                               storage.readonly, flags);
    });
  };
  newfunc create = [](PyTypeObject*, PyObject* args, PyObject* keywords) -> PyObject* {
    const nb::object allocate = nb::steal(PyObject_GetAttrString(callbacks.ptr(), "new_storage"));
    return allocate ? PyObject_Call(allocate.ptr(), args, keywords) : nullptr;
  };
  const char* doc =
      "Storage(size, *, device='cpu', alignment=64)\n--\n\n"
      "The memory under a Tensor. On the host it is a buffer of `size` bytes. A new one is all zero.";
  PyType_Slot slots[] = {{Py_tp_doc, const_cast<char*>(doc)},
                         {Py_tp_new, reinterpret_cast<void*>(create)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(dealloc)},
                         {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
                         {0, nullptr}};
  PyType_Spec spec{"tensorway.Storage", sizeof(Storage), 0, Py_TPFLAGS_DEFAULT, slots};
  Storage::type = own(PyType_FromSpec(&spec)).release();
  Storage::mark = interned("_tensorway_storage");
  module.attr("Storage") = Storage::type;
  module.attr("MARK") = Storage::mark;
  module.def("is_opaque", [](int kind) { return is_opaque({static_cast<DLDeviceType>(kind), 0}); });

  const auto method = [](auto read) {
    return nb::cpp_function(
        [read](nb::handle self) {
          if (!self.type().is(Storage::type)) throw nb::type_error("expected a Storage");
          return read(storage_of(self));
        },
        nb::is_method());
  };
  nb::handle property = reinterpret_cast<PyObject*>(&PyProperty_Type);
  Storage::type.attr("address") = property(method([](const Storage& self) { return self.address; }));
  Storage::type.attr("size") = property(method([](const Storage& self) { return self.size; }));
  Storage::type.attr("readonly") = property(method([](const Storage& self) { return self.readonly; }));
  Storage::type.attr("device") =
      property(method([](const Storage& self) { return device_object(self.device); }));
  Storage::type.attr("__repr__") = method([](const Storage& self) {
    return nb::str("Storage({} bytes at {:#x} on {})")
        .format(self.size, self.address, device_object(self.device));
  });
}

}  // namespace tw
