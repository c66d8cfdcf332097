#include "layout.h"

#include <algorithm>

namespace tw {
namespace {

// Far above any machine's memory, and low enough that counts of bits fit in int64.
constexpr int64_t kMaxBytes = int64_t{1} << 59;

[[noreturn, gnu::noinline]] void fail_overflow() {
  fail("ArgumentError", "the shape and strides overflow: a tensor may span at most 2**59 bytes");
}

int64_t bounded_product(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxBytes || product < -kMaxBytes) fail_overflow();
  return product;
}

}  // namespace

void Layout::measure(bool strided) {
  if (axes.size() > kMaxRank)
    fail("ArgumentError", "rank " + std::to_string(axes.size()) + " is above the limit of 64");
  const int64_t itemsize = dtype->itemsize();
  int64_t dense = itemsize;
  uint32_t found = 0;
  size = 1;
  low = 0;
  high = itemsize;
  for (size_t i = axes.size(); i-- > 0;) {
    Axis& axis = axes[i];
    if (axis.length < 0)
      fail("ArgumentError",
           "axis " + std::to_string(i) + " has a negative length (" + std::to_string(axis.length) + ")");
    const int64_t steps = (traits & kPaired) && i + 1 == axes.size() ? axis.length / 2 : axis.length;
    if (!strided) axis.stride = dense;
    if (steps > 1) {  // the stride of a shorter axis means nothing
      if (axis.stride != dense) found |= kNotDense;
      if (axis.stride < 0) found |= kNegativeStride;
      if (axis.stride & (itemsize - 1)) found |= kFractionalStride;
      (axis.stride < 0 ? low : high) += bounded_product(steps - 1, axis.stride);
      bounded_product(high - low, 1);
    }
    dense = bounded_product(dense, std::max<int64_t>(steps, 1));
    size *= axis.length;
  }
  if (!(found & kNotDense)) traits &= ~kPaired;  // dense pairs are the ordinary packing
  traits |= found;
  if (dtype->sub_byte() && !(traits & kUnpacked)) traits |= kPacked;
  if (bit_dense()) {
    if (found) fail("UnsupportedError", "packed sub-byte elements must be dense, but strides were given");
    high = nbytes();
  }
  if (size == 0) {  // nothing can be misread where there is nothing to read
    low = high = 0;
    traits = 0;
  }
}

nb::object axes_tuple(const Layout& layout, int64_t Axis::* field) {
  nb::object tuple = own(PyTuple_New(layout.axes.size()));
  for (size_t i = 0; i < layout.axes.size(); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, own(PyLong_FromLongLong(layout.axes[i].*field)).release().ptr());
  return tuple;
}

}  // namespace tw
