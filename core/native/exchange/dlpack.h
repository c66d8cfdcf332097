// DLPack in both directions.
#pragma once

#include "tensor/view.h"

namespace tw {

// The view that a DLTensor describes, settled but on no Storage yet.
View describe(const DLTensor& tensor, uint64_t flags);

// For a shape whose last axis counts bytes that each hold two elements. It must be measured afterwards.
void count_in_pairs(StridedShape& shape);

// Consumes a capsule of either kind; a refused one stays usable. `owner`, if any, is held too.
View from_capsule(nb::handle capsule, nb::handle owner);
View from_managed(DLManagedTensorVersioned* managed, nb::handle owner);

// The caller has checked that the consumer can take the view's traits.
// The exchange API cannot ask for a device, so to_managed gives pinned memory as the CPU's.
DLManagedTensorVersioned* to_managed(const View& view, uint64_t flags);
nb::object to_capsule(const View& view, bool versioned, bool copied);
uint64_t dlpack_flags(const View& view, bool copied);

constexpr const char* kExchangeApiName = "dlpack_exchange_api";
// The table in a type's __dlpack_c_exchange_api__, or null if that is none that we can use.
const DLPackExchangeAPI* exchange_api(nb::handle capsule);

}  // namespace tw
