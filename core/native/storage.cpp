#include "storage.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

namespace tw {
namespace {

// Owners can form a chain through other libraries' capsules. Releasing a long one by recursion
// would overflow the stack, so deep claims wait for the outermost release.
constexpr int kMaxDepth = 32;
thread_local int depth = 0;
thread_local std::vector<Claim>* waiting = nullptr;

}  // namespace

Claim::~Claim() {
  if (!owner && !release) return;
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

nb::object allocate_storage(int64_t size, bool zeroed) {
  // calloc, unlike the aligned allocators, gets large zeroed blocks without touching them.
  const size_t padded = static_cast<size_t>(size) + kAlignment;
  void* block = zeroed ? std::calloc(padded, 1) : std::malloc(padded);
  if (!block) fail("OutOfMemoryError", "cannot allocate " + std::to_string(size) + " bytes on the host");
  const uintptr_t address = (reinterpret_cast<uintptr_t>(block) + kAlignment - 1) & ~(kAlignment - 1);
  reinterpret_cast<char*>(address)[std::max<int64_t>(size - 1, 0)] = 0;
  return box(Storage::type, Storage{address, size, {kDLCPU, 0}, false, Claim({}, std::free, block)});
}

void release_from_anywhere(PyObject* object) {
  if (!Py_IsInitialized()) return;  // shutting down: the memory goes back with the process
  survive_shutdown([object] {
    PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(object);
    PyGILState_Release(state);
  });
}

}  // namespace tw
