#include "view.h"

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
  if (!address)
    fail("ExchangeError", "the tensor has " + std::to_string(size) + " elements but a null data pointer");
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

void View::attach(nb::handle keeper, Claim&& claim) {
  if (!reuse(keeper) && !reuse(nb::getattr(keeper, Storage::mark, nb::none()))) hold(std::move(claim));
}

View allocate_view(const Layout& layout, bool zeroed) {
  View view{layout};
  view.storage = allocate_storage(layout.high - layout.low, zeroed);
  view.address = storage_of(view.storage).address - layout.low;
  return view;
}

}  // namespace tw
