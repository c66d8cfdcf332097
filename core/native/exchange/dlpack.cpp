#include "exchange/dlpack.h"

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
  const uintptr_t data = is_opaque(view.device) ? storage_of(view.storage).address : view.address;
  managed->dl_tensor = {reinterpret_cast<void*>(data),
                        view.device,
                        static_cast<int32_t>(rank),
                        {view.dtype->code, view.dtype->bits, 1},
                        shape,
                        strides,
                        view.address - data};
  managed->manager_ctx = view.storage.inc_ref().ptr();
  managed->deleter = delete_export<Managed>;
  return managed;
}

DLManagedTensorVersioned* make_versioned(const View& view, uint64_t flags) {
  auto* managed = make_export<DLManagedTensorVersioned>(view);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed->flags = flags;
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
View consume(nb::handle capsule, nb::handle owner) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kName<Managed>));
  uint64_t flags = 0;
  if constexpr (kVersioned<Managed>) {
    if (managed->version.major != DLPACK_MAJOR_VERSION)
      fail("ExchangeError", "the capsule is DLPack version {}, and tensorway reads version 1",
           managed->version.major);
    flags = managed->flags;
  }
  View view = describe(managed->dl_tensor, flags);
  PyCapsule_SetName(capsule.ptr(), kUsedName<Managed>);
  // It has nothing left to do. ONNX Runtime 1.32's raises and clears an error to find that out.
  PyCapsule_SetDestructor(capsule.ptr(), nullptr);
  Claim claim(owner, call_deleter<Managed>, managed);
  if (managed->deleter == delete_export<Managed> && view.reuse(static_cast<PyObject*>(managed->manager_ctx)))
    return view;
  if (owner)
    view.attach(owner, std::move(claim));
  else
    view.hold(std::move(claim));
  return view;
}

}  // namespace

void count_in_pairs(StridedShape& shape) {
  if (shape.axes.empty()) shape.axes.push_back({1, 1});
  if (__builtin_mul_overflow(shape.axes.back().length, 2, &shape.axes.back().length))
    fail("ExchangeError", "the DLPack tensor's shape overflows on its last axis");
  shape.traits |= kPaired;
}

View describe(const DLTensor& tensor, uint64_t flags) {
  const DLDataType type = tensor.dtype;
  View view;
  view.dtype = find_dtype(type.code, type.bits);
  // PyTorch 2.13 counts float4 in pairs: two lanes to an element.
  const bool paired = type.bits == 4 && type.lanes == 2;
  if (!view.dtype || (type.lanes != 1 && !paired))
    fail("UnsupportedError", "unknown DLPack dtype (code {}, {} bits, {} lanes)", type.code, type.bits,
         type.lanes);
  if (tensor.ndim < 0 || tensor.ndim > static_cast<int>(kMaxRank) || (tensor.ndim && !tensor.shape))
    fail("ExchangeError", "the DLPack tensor has rank {}; it needs a shape and a rank from 0 to 64",
         tensor.ndim);
  if (!paired && view.dtype->sub_byte() && (flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED))
    view.traits |= kUnpacked;
  if (flags & DLPACK_FLAG_BITMASK_IS_COPIED) view.traits |= kProducerCopy;
  view.axes.resize(tensor.ndim);
  for (int i = 0; i < tensor.ndim; ++i) {
    Axis& axis = view.axes[i];
    const int64_t stride = tensor.strides ? tensor.strides[i] : 0;
    axis.length = tensor.shape[i];
    if (__builtin_mul_overflow(stride, view.dtype->itemsize(), &axis.stride) && axis.length > 1)
      fail("ExchangeError", "the DLPack tensor's shape or strides overflow on axis {}", i);
  }
  if (paired) count_in_pairs(view);
  view.address = tensor.data ? reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset : 0;
  view.device = tensor.device;
  if (view.device.device_type == kDLCPU) view.device.device_id = 0;
  view.readonly = flags & DLPACK_FLAG_BITMASK_READ_ONLY;
  view.settle(tensor.strides != nullptr);
  if (is_opaque(view.device)) {
    view.handle = reinterpret_cast<uintptr_t>(tensor.data);
    if (tensor.byte_offset > kMaxBytes || tensor.byte_offset < static_cast<uint64_t>(-view.low))
      fail("ExchangeError", "the DLPack tensor reaches outside its buffer, at an offset of {} bytes",
           tensor.byte_offset);
  }
  return view;
}

View from_capsule(nb::handle capsule, nb::handle owner) {
  if (!PyCapsule_CheckExact(capsule.ptr()))
    fail("ExchangeError", "expected a DLPack capsule, got {}", Py_TYPE(capsule.ptr())->tp_name);
  const char* name = PyCapsule_GetName(capsule.ptr());
  const auto named = [name](const char* other) { return name && !std::strcmp(name, other); };
  if (named(kName<DLManagedTensor>)) return consume<DLManagedTensor>(capsule, owner);
  if (named(kName<DLManagedTensorVersioned>)) return consume<DLManagedTensorVersioned>(capsule, owner);
  if (named(kUsedName<DLManagedTensor>) || named(kUsedName<DLManagedTensorVersioned>))
    fail("ExchangeError",
         "this DLPack capsule was already consumed, and a capsule can be used once. "
         "Pass the tensor that made it instead.");
  fail("ExchangeError", "expected a DLPack capsule, got {!r}", capsule);
}

View from_managed(DLManagedTensorVersioned* managed, nb::handle owner) {
  return from_capsule(enclose(managed), owner);  // the capsule releases a tensor that is refused
}

DLManagedTensorVersioned* to_managed(const View& view, uint64_t flags) {
  auto* managed = make_versioned(view, flags);
  if (on_host(view.device)) managed->dl_tensor.device = kCpu;
  return managed;
}

uint64_t dlpack_flags(const View& view, bool copied) {
  return (view.readonly ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) | (copied ? DLPACK_FLAG_BITMASK_IS_COPIED : 0);
}

nb::object to_capsule(const View& view, bool versioned, bool copied) {
  return versioned ? enclose(make_versioned(view, dlpack_flags(view, copied)))
                   : enclose(make_export<DLManagedTensor>(view));
}

const DLPackExchangeAPI* exchange_api(nb::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), kExchangeApiName)) return nullptr;
  auto* header =
      static_cast<const DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), kExchangeApiName));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return api && api->managed_tensor_from_py_object_no_sync ? api : nullptr;
}

}  // namespace tw
