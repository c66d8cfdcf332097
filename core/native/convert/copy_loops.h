// Turns a copy between two views into the kernel's loops. They are built anew for each copy.
#pragma once

#include <functional>

#include "kernel/plan.h"
#include "tensor/rearrange.h"
#include "tensor/view.h"

namespace tw {

// (x * factor - mean) / std, with one mean and one std, or one of each for every index along `axis`.
struct Normalization {
  kernel::Operation operation;
  double factor;
  int axis;  // of the destination, or -1
  SmallVector<uint8_t, 32> means, stds;
};

// What a copy does on the way from the source to the destination.
struct Transform {
  enum Mode {
    kValues,   // the values, through any quantization and format
    kCodes,    // the stored numbers, through any format
    kStorage,  // the stored elements as they lie, padding included
    kZeros,    // only zeros
  } mode = kValues;
  AxisOrder order;
  int flip = -1;  // the destination's axis that is reversed
  std::optional<Normalization> normalization;
};

// Raises unless the kernel may cast the one to the other.
void check_cast(const DType& from, const DType& to);

// Both are on the host, and share no element.
void copy_on_host(const View& source, const View& destination, const Transform& transform);

void bind_copy_loops(nb::module_& module);

}  // namespace tw
