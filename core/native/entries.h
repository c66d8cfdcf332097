// Native fronts for convert, as_tensor and cast. What they cannot do goes on to the Python function.
#pragma once

#include "python.h"

namespace tw {

void bind_entries(nb::module_& module);

}  // namespace tw
