// The walk over nested containers. core/exchange/containers.py opens and rebuilds all but exact dicts,
// lists and tuples.
#pragma once

#include <functional>

#include "exchange/importer.h"

namespace tw {

constexpr int kMaxDepth = 100;

using LeafFunction = std::function<nb::object(nb::handle value, HeldImporter&& importer)>;

enum class Walking {
  kCopies,  // every container is new
  kReuses,  // a container in which nothing changes is itself, so that changes to it reach its owner
  kWidely,  // as kCopies, and it also enters pytrees and takes columns, as `convert` does
};

bool is_container(nb::handle value, const Importer& importer, Walking how = Walking::kCopies);

// The same structure with `function` applied to each tensor; once, if it appears twice.
nb::object map_tensors(const LeafFunction& function, nb::handle value, Walking how);

}  // namespace tw
