#include "tensor/view.h"

namespace tw {
namespace {

// The bitwise or of the bytes along these axes, which are sorted from the longest stride to the shortest.
uint8_t any_bits(const uint8_t* first, const Axis* axis, const Axis* end) {
  if (axis == end) return *first;
  uint8_t found = 0;
  const auto [length, stride] = *axis;
  if (stride == 1 && axis + 1 == end)
    for (int64_t i = 0; i < length; ++i) found |= first[i];
  else
    for (int64_t i = 0; i < length; ++i) found |= any_bits(first + i * stride, axis + 1, end);
  return found;
}

}  // namespace

bool has_loose_bools(const View& view) {
  if (view.dtype->kind != kernel::kBool || !view.size || !on_host(view.device)) return false;
  SmallVector<Axis, 6> axes;
  int64_t count = 1;
  for (const Axis& axis : view.axes)
    if (axis.length > 1 && axis.stride)
      axes.push_back({axis.length, std::abs(axis.stride)}), count *= axis.length;
  // Sliding windows visit each byte many times.
  if (count > view.high - view.low) axes.resize(1), axes[0] = {view.high - view.low, 1};
  std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride > b.stride; });
  for (size_t n = axes.size(); n > 1 && axes[n - 2].stride == axes[n - 1].length * axes[n - 1].stride; --n) {
    axes[n - 2] = {axes[n - 2].length * axes[n - 1].length, axes[n - 1].stride};
    axes.resize(n - 1);
  }
  return any_bits(reinterpret_cast<const uint8_t*>(view.address + view.low), axes.begin(), axes.end()) > 1;
}

void View::set_metadata(nb::object given) {
  metadata = std::move(given);
  if (field(kFormat) && is_true(field(kFormat).attr("scattered"))) traits |= kScattered;
}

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
  if (!aligned && !is_opaque(device)) traits |= kUnaligned;
}

bool View::reuse(nb::handle known) {
  if (!known || !known.type().is(Storage::type)) return false;
  const Storage& span = storage_of(known);
  // The memory may have moved since it was marked, as after PyTorch's share_memory_().
  if (!inside(span.address, span.size) || (handle && handle != span.address)) return false;
  // Nothing that is reached from a read-only view may be writable, its Storage included.
  const bool seals = readonly && !span.readonly;
  storage =
      seals ? make_storage(span.address, span.size, span.device, true, Claim(known)) : nb::borrow(known);
  readonly |= span.readonly;
  if (readonly && size) traits |= kReadOnly;
  return true;
}

void View::hold(Claim&& claim) {
  const uintptr_t start = handle ? handle : address + low;
  storage = make_storage(start, address + high - start, device, readonly, std::move(claim));
}

void View::attach(nb::handle owner, Claim&& claim) {
  if (!reuse(owner) && !reuse(nb::getattr(owner, Storage::mark, nb::none()))) hold(std::move(claim));
}

View View::with_shape(const StridedShape& shape) const {
  View view{shape, address, device, readonly, storage, {}, {}, origin};
  if (view.size) view.traits |= traits & kOfMemory;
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
  // A producer's copy has been reported, and bools may change before the next hand-off.
  view.traits &= ~(kProducerCopy | kLooseBools);
  return box<View>(View::tensor_type, std::move(view));
}

}  // namespace tw
