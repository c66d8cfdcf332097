// Repeats a copy that the Python planner has made before, without entering Python: on a small tensor
// the planning would cost fifty times the copy. It decides nothing by itself.
#pragma once

#include "python.h"

namespace tw {

// What was asked for, as immutable objects. Unused places hold None.
constexpr int kRequestSize = 4;

// The result, or null if this request was never made of such tensors. `destination` is None for new memory.
nb::object replay(nb::handle value, nb::handle destination, PyObject* const* request);

void bind_replay(nb::module_& module);

}  // namespace tw
