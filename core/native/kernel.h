// The one strided loop behind every host copy, cast, transposition and (un)packing.
#pragma once

#include "view.h"

namespace tw {

// Writes the source's values into the destination, whose axis i is the source's axis order[i].
// The two must not overlap.
void copy_values(const View& source, const View& destination, const std::vector<size_t>& order);

}  // namespace tw
