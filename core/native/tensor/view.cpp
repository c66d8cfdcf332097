#include "tensor/view.h"

namespace tw {

void View::settle(bool strided) {
  measure(strided);
  const bool aligned = !(address & (dtype->itemsize() - 1));
  if (size == 0) {
    // NumPy reads a null address as a request to allocate.
    alignas(kAlignment) static char nothing[kAlignment];
    if (on_host(device) && (!address || !aligned)) address = reinterpret_cast<uintptr_t>(nothing);
    return;
  }
  if (!address) fail("ExchangeError", "the tensor has {} elements but a null data pointer", size);
  if (address < static_cast<uintptr_t>(-low) || address + high < address)
    fail("ExchangeError", "the strides reach outside the address space");
  if (readonly) traits |= kReadOnly;
  if (!aligned) traits |= kUnaligned;
}

bool View::reuse(nb::handle known) {
  if (!known || !known.type().is(Storage::type)) return false;
  const Storage& span = storage_of(known);
  // The memory may have moved since it was marked, as after PyTorch's share_memory_().
  if (!inside(span.address, span.size)) return false;
  // Nothing that is reached from a read-only view may be writable, its Storage included.
  const bool seals = readonly && !span.readonly;
  storage =
      seals ? make_storage(span.address, span.size, span.device, true, Claim(known)) : nb::borrow(known);
  readonly |= span.readonly;
  if (readonly && size) traits |= kReadOnly;
  return true;
}

void View::hold(Claim&& claim) {
  storage = make_storage(address + low, high - low, device, readonly, std::move(claim));
}

void View::attach(nb::handle owner, Claim&& claim) {
  if (!reuse(owner) && !reuse(nb::getattr(owner, Storage::mark, nb::none()))) hold(std::move(claim));
}

View View::with_shape(const StridedShape& shape) const {
  View view{shape, address, device, readonly, storage};
  if (view.size) view.traits |= traits & (kReadOnly | kUnaligned | kProducerCopy);
  return view;
}

Integers View::logical_shape() const {
  return field(kFormat) ? read_integers(field(kFormat).attr("shape"), "shape") : lengths();
}

View allocate_view(const StridedShape& shape, bool zeroed) {
  View view{shape};
  view.storage = allocate_storage(shape.mem_size(), zeroed);
  view.address = storage_of(view.storage).address - shape.low;
  return view;
}

nb::object to_tensor(View view) {
  view.traits &= ~kProducerCopy;  // that copy has been reported, and its memory is the Tensor's now
  return box<View>(View::tensor_type, std::move(view));
}

}  // namespace tw
