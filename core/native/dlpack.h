// DLPack in both directions.
#pragma once

#include "view.h"

namespace tw {

// The view that a DLTensor describes, settled but on no Storage yet.
View describe(const DLTensor& tensor, uint64_t flags);

// Consumes a capsule of either kind; a refused one stays usable. `keeper`, if any, is held too.
View from_capsule(nb::handle capsule, nb::handle keeper);

// The caller has checked that the consumer can take the view's traits.
DLManagedTensorVersioned* to_managed(const View& view, uint64_t flags);
nb::object to_capsule(const View& view, bool versioned, bool copied);

}  // namespace tw
