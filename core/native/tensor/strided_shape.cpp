#include "tensor/strided_shape.h"

namespace tw {
namespace {

int64_t bounded_product(int64_t a, int64_t b) {
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product) || product > kMaxBytes || product < -kMaxBytes)
    fail("ArgumentError", "the shape and strides overflow: a tensor may span at most 2**59 bytes");
  return product;
}

void check_rank(size_t rank) {
  if (rank > kMaxRank) fail("ArgumentError", "rank {} is above the limit of 64", rank);
}

uint64_t magnitude(int64_t stride) { return stride < 0 ? -static_cast<uint64_t>(stride) : stride; }

}  // namespace

StridedShape::StridedShape(const DType& dtype, const Integers& lengths, uint32_t encoding)
    : dtype(&dtype), traits(encoding) {
  for (int64_t length : lengths) axes.push_back({length, 0});
  measure(false);
}

void StridedShape::measure(bool strided) {
  check_rank(axes.size());
  const int64_t itemsize = dtype->itemsize();
  int64_t dense = itemsize;
  uint32_t found = 0;
  size = 1;
  low = 0;
  high = itemsize;
  for (size_t i = axes.size(); i-- > 0;) {
    Axis& axis = axes[i];
    if (axis.length < 0) fail("ArgumentError", "axis {} has a negative length ({})", i, axis.length);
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
  if ((traits & kPaired) && !(found & kNotDense)) {  // dense pairs are ordinary bit-packed elements
    traits &= ~kPaired;
    return measure(false);
  }
  traits |= found;
  if (dtype->sub_byte() && !(traits & kUnpacked)) traits |= kBitPacked;
  if (bit_dense()) {
    if (found && size)
      fail("UnsupportedError", "packed sub-byte elements must be dense, but strides were given");
    high = nbytes();
  }
  if (size == 0) {  // nothing can be misread where there is nothing to read
    low = high = 0;
    traits = 0;
  }
}

Integers StridedShape::lengths() const {
  Integers found;
  for (const Axis& axis : axes) found.push_back(axis.length);
  return found;
}

uint64_t StridedShape::mem_size() const {
  uint64_t bytes = high - low;
  if (size && !bit_dense())
    for (const Axis& axis : axes) bytes = std::max(bytes, axis.length * magnitude(axis.stride));
  return bytes;
}

bool StridedShape::may_overlap() const {
  if (!(traits & kNotDense)) return false;
  auto sorted = axes;
  std::sort(sorted.begin(), sorted.end(),
            [](Axis a, Axis b) { return magnitude(a.stride) < magnitude(b.stride); });
  uint64_t reach = dtype->itemsize();
  for (const Axis& axis : sorted) {
    if (axis.length > 1 && magnitude(axis.stride) < reach) return true;
    reach += magnitude(axis.stride) * (axis.length - 1);
  }
  return false;
}

Integers read_integers(nb::handle given, const char* what) {
  nb::object items = nb::steal(PyLong_Check(given.ptr()) ? nullptr : PySequence_Tuple(given.ptr()));
  if (!items) PyErr_Clear(), items = nb::make_tuple(given);
  check_rank(PyTuple_GET_SIZE(items.ptr()));
  Integers values;
  for (nb::handle item : nb::borrow<nb::tuple>(items)) {
    values.push_back(PyNumber_AsSsize_t(item.ptr(), nullptr));
    if (values.back() == -1 && PyErr_Occurred()) {
      PyErr_Clear();
      fail("ArgumentError", "a {} must be a sequence of integers, not {!r}", what, given);
    }
  }
  return values;
}

nb::object to_tuple(const Integers& values) {
  nb::object tuple = own(PyTuple_New(values.size()));
  for (size_t i = 0; i < values.size(); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, own(PyLong_FromLongLong(values[i])).release().ptr());
  return tuple;
}

nb::object stride_of(const StridedShape& shape) {
  if (shape.bit_dense()) return nb::none();
  Integers strides;
  for (const Axis& axis : shape.axes) strides.push_back(axis.stride);
  return to_tuple(strides);
}

}  // namespace tw
