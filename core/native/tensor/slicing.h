// Views of a view: regions and slices. They allocate no data, and never leave their parent.
#pragma once

#include "cpython.h"

namespace tw {

void bind_slicing(nb::module_& module);

}  // namespace tw
