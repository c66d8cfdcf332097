#include "dlpack.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <type_traits>

namespace tw {
namespace {

template <typename Managed>
constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
template <typename Managed>
constexpr const char* kName = kVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <typename Managed>
constexpr const char* kUsedName = kVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

template <typename Managed>
void delete_export(Managed* managed) {
  release_from_anywhere(static_cast<PyObject*>(managed->manager_ctx));
  std::free(managed);
}

template <typename Managed>
void call_deleter(void* pointer) {
  auto* managed = static_cast<Managed*>(pointer);
  if (managed->deleter) managed->deleter(managed);
}

template <typename Managed>
Managed* make_export(const View& view) {
  const size_t rank = view.axes.size();
  auto* managed = static_cast<Managed*>(std::malloc(sizeof(Managed) + 2 * rank * sizeof(int64_t)));
  if (!managed) throw std::bad_alloc();
  int64_t* shape = reinterpret_cast<int64_t*>(managed + 1);
  int64_t* strides = shape + rank;
  const int64_t itemsize = view.dtype->itemsize();
  int64_t dense = 1;
  for (size_t i = rank; i-- > 0;) {
    const Axis axis = view.axes[i];
    // PyTorch 2.13 aborts on a negative stride even where the stride means nothing.
    const bool usable = view.size && !view.bit_dense() && axis.stride % itemsize == 0 &&
                        (axis.length > 1 || (axis.stride >= 0 && axis.stride <= view.high - view.low));
    shape[i] = axis.length;
    strides[i] = usable ? axis.stride / itemsize : dense;
    dense *= std::max<int64_t>(axis.length, 1);
  }
  managed->dl_tensor = {reinterpret_cast<void*>(view.address),
                        view.device,
                        static_cast<int32_t>(rank),
                        {view.dtype->code, view.dtype->bits, 1},
                        shape,
                        strides,
                        0};
  managed->manager_ctx = view.storage.inc_ref().ptr();
  managed->deleter = delete_export<Managed>;
  return managed;
}

template <typename Managed>
nb::object enclose(Managed* managed) {
  PyObject* capsule = PyCapsule_New(managed, kName<Managed>, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, kName<Managed>)) return;  // a consumer took it
    call_deleter<Managed>(PyCapsule_GetPointer(self, kName<Managed>));
  });
  if (!capsule) call_deleter<Managed>(managed);
  return own(capsule);
}

template <typename Managed>
View consume(nb::handle capsule, nb::handle keeper) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kName<Managed>));
  uint64_t flags = 0;
  if constexpr (kVersioned<Managed>) {
    if (managed->version.major != DLPACK_MAJOR_VERSION)
      fail("ExchangeError", "the capsule is DLPack version " + std::to_string(managed->version.major) +
                                ", and tensorway reads version 1");
    flags = managed->flags;
  }
  View view = describe(managed->dl_tensor, flags);
  PyCapsule_SetName(capsule.ptr(), kUsedName<Managed>);
  Claim claim(keeper, call_deleter<Managed>, managed);
  if (managed->deleter == delete_export<Managed> && view.reuse(static_cast<PyObject*>(managed->manager_ctx)))
    return view;
  if (keeper)
    view.attach(keeper, std::move(claim));
  else
    view.hold(std::move(claim));
  return view;
}

}  // namespace

View describe(const DLTensor& tensor, uint64_t flags) {
  const DLDataType type = tensor.dtype;
  View view;
  view.dtype = find_dtype(type.code, type.bits);
  // PyTorch 2.13 counts float4 in pairs: two lanes to an element.
  const bool paired = type.bits == 4 && type.lanes == 2 && tensor.ndim > 0;
  if (!view.dtype || (type.lanes != 1 && !paired))
    fail("UnsupportedError", "unknown DLPack dtype (code " + std::to_string(type.code) + ", " +
                                 std::to_string(type.bits) + " bits, " + std::to_string(type.lanes) +
                                 " lanes)");
  if (tensor.ndim < 0 || tensor.ndim > static_cast<int>(kMaxRank) || (tensor.ndim && !tensor.shape))
    fail("ExchangeError", "the DLPack tensor has rank " + std::to_string(tensor.ndim) +
                              "; it needs a shape and a rank from 0 to 64");
  if (paired)
    view.traits |= kPaired;
  else if (view.dtype->sub_byte() && (flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED))
    view.traits |= kUnpacked;
  if (flags & DLPACK_FLAG_BITMASK_IS_COPIED) view.traits |= kProducerCopy;
  view.axes.reset(tensor.ndim);
  for (int i = 0; i < tensor.ndim; ++i) {
    Axis& axis = view.axes[i];
    const int64_t stride = tensor.strides ? tensor.strides[i] : 0;
    const bool overflow = __builtin_mul_overflow(stride, view.dtype->itemsize(), &axis.stride);
    if (__builtin_mul_overflow(tensor.shape[i], i + 1 == tensor.ndim ? type.lanes : 1, &axis.length) ||
        (overflow && axis.length > 1))
      fail("ExchangeError", "the DLPack tensor's shape or strides overflow on axis " + std::to_string(i));
  }
  view.address = tensor.data ? reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset : 0;
  view.device = tensor.device;
  if (view.device.device_type == kDLCPU) view.device.device_id = 0;
  view.readonly = flags & DLPACK_FLAG_BITMASK_READ_ONLY;
  view.settle(tensor.strides != nullptr);
  return view;
}

View from_capsule(nb::handle capsule, nb::handle keeper) {
  if (!PyCapsule_CheckExact(capsule.ptr()))
    fail("ExchangeError", std::string("expected a DLPack capsule, got ") + Py_TYPE(capsule.ptr())->tp_name);
  const char* name = PyCapsule_GetName(capsule.ptr());
  const auto named = [name](const char* other) { return name && !std::strcmp(name, other); };
  if (named(kName<DLManagedTensor>)) return consume<DLManagedTensor>(capsule, keeper);
  if (named(kName<DLManagedTensorVersioned>)) return consume<DLManagedTensorVersioned>(capsule, keeper);
  if (named(kUsedName<DLManagedTensor>) || named(kUsedName<DLManagedTensorVersioned>))
    fail("ExchangeError",
         "this DLPack capsule was already consumed, and a capsule can be used once. "
         "Pass the tensor that made it instead.");
  fail("ExchangeError", std::string("expected a DLPack capsule, got ") + nb::repr(capsule).c_str());
}

DLManagedTensorVersioned* to_managed(const View& view, uint64_t flags) {
  auto* managed = make_export<DLManagedTensorVersioned>(view);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed->flags = flags;
  return managed;
}

nb::object to_capsule(const View& view, bool versioned, bool copied) {
  if (!versioned) return enclose(make_export<DLManagedTensor>(view));
  return enclose(to_managed(view, (view.readonly ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
                                      (copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0)));
}

}  // namespace tw
