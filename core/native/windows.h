// Views of a view: regions, slices and reshapes. They allocate no data, and never leave their parent.
#pragma once

#include "python.h"

namespace tw {

void bind_windows(nb::module_& module);

}  // namespace tw
