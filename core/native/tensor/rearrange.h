// The same elements under another shape or another order of axes, where strides can say that.
#pragma once

#include <optional>

#include "tensor/strided_shape.h"

namespace tw {

// For each axis of a result, the source's axis that it is. An empty one keeps the order.
using AxisOrder = Integers;

// Reads a shape, fills its -1 in, and checks it against a number of elements.
Integers resolve_shape(nb::handle wanted, int64_t size);
// The elements in row-major order under a resolved shape.
std::optional<StridedShape> reshaped(const StridedShape& base, const Integers& lengths);

using Letters = SmallVector<Py_UCS4, 8>;

// A layout's letters, on each side of its arrow. With no arrow, all are in `after`.
struct LayoutSides {
  Letters before, after;
  bool has_arrow = false;

  LayoutSides(nb::handle layout, bool in_capitals);
};

// The order that a layout such as "NHWC->NCHW" asks for. A tensor with `labels` needs only "NCHW".
AxisOrder axis_order(nb::handle layout, size_t rank, nb::handle labels);
AxisOrder axis_order(const LayoutSides& sides, nb::handle layout, size_t rank);
// Whether one of the letters, which name the axes from `first` on, is at another place in the labels.
bool labels_conflict(nb::handle labels, const Letters& letters, size_t first = 0);

Integers permuted(const Integers& lengths, const AxisOrder& order);
// The axes in that order, if the memory is dense that way.
std::optional<StridedShape> permuted_if_dense(const StridedShape& base, const AxisOrder& order);

}  // namespace tw
