#include "tensor/slicing.h"

#include "tensor/view.h"

namespace tw {
namespace {

// What is kept of one axis. A dropped axis is read at `start`.
struct Span {
  int64_t start, length, step;
  bool dropped;
};

// An integer keeps its axis, at length 1, and is marked as dropped.
Span read_index(nb::handle index, size_t axis, int64_t length) {
  Py_ssize_t start, stop, step;
  if (PySlice_Check(index.ptr())) {
    if (PySlice_Unpack(index.ptr(), &start, &stop, &step) == 0) {
      const int64_t count = PySlice_AdjustIndices(length, &start, &stop, step);
      return {count ? start : 0, count, count > 1 ? step : 1, false};
    }
  } else if (!PyBool_Check(index.ptr())) {
    start = PyNumber_AsSsize_t(index.ptr(), nullptr);
    if (start != -1 || !PyErr_Occurred()) {
      if (start < -length || start >= length)
        fail("OutOfRangeError", "index {!r} is out of range for axis {}, of length {}", index, axis, length);
      return {start < 0 ? start + length : start, 1, 1, true};
    }
  }
  PyErr_Clear();
  fail("ArgumentError",
       "an index must be an integer, a slice of integers with a step other than 0, or '...', not {!r}. "
       "For other kinds, index the result of .numpy() or .torch().",
       index);
}

// Packed elements have no strides, so a window on them must be one run of whole bytes.
int64_t packed_offset(const View& base, const View& view, int64_t first) {
  int64_t dense = 1;
  bool is_run = true;
  for (size_t i = view.axes.size(); i-- > 0; dense *= view.axes[i].length)
    is_run &= view.axes[i].length == 1 || view.axes[i].stride == dense;
  const int64_t each = 8 / base.dtype->bits, end = first + dense;
  if (dense && (!is_run || first % each || (end % each && end != base.size)))
    fail("UnsupportedError",
         "a view of packed {} must be one run of whole bytes. Cast it to a wider dtype first.",
         base.dtype->object);
  return first / each;
}

nb::object window(const View& base, const Span* spans) {
  size_t rank =
      std::count_if(spans, spans + base.axes.size(), [](const Span& span) { return !span.dropped; });
  View view = base.with_shape({});
  view.dtype = base.dtype;
  view.traits = base.traits & kEncodings;
  view.axes.resize(rank);
  int64_t offset = 0, dense = 1;
  bool empty = false;
  for (size_t i = base.axes.size(); i-- > 0; dense *= base.axes[i].length) {
    const int64_t stride = base.bit_dense() ? dense : base.axes[i].stride;
    empty |= !spans[i].length;
    if (spans[i].length) offset += spans[i].start * stride;
    if (!spans[i].dropped) view.axes[--rank] = {spans[i].length, stride * spans[i].step};
  }
  if (base.bit_dense()) offset = packed_offset(base, view, offset);
  if (!empty) view.address += offset;
  view.settle(!base.bit_dense());
  view.metadata = base.metadata;
  return to_tensor(std::move(view));
}

// These take a copy of the view: reading an index may run Python code, which may change the tensor.
nb::object region(View base, nb::handle start, nb::handle shape) {
  const size_t rank = base.live().axes.size();
  const Integers starts = read_integers(start, "start"), lengths = read_integers(shape, "shape");
  if (starts.size() != rank || lengths.size() != rank)
    fail("ArgumentError",
         "a region of a tensor of rank {} needs that many starts and lengths, not {!r} and {!r}", rank, start,
         shape);
  Span spans[kMaxRank];
  for (size_t i = 0; i < rank; ++i) {
    if (starts[i] < 0 || lengths[i] < 0 || lengths[i] > base.axes[i].length - starts[i])
      fail("OutOfRangeError", "the region at {!r} of shape {!r} leaves axis {} of a tensor of shape {}",
           start, shape, i, shape_of(base));
    spans[i] = {starts[i], lengths[i], 1, false};
  }
  return window(base, spans);
}

nb::object select(View base, const nb::handle* indices, size_t count, bool keeps_axes) {
  const size_t rank = base.live().axes.size();
  if (count > rank) fail("OutOfRangeError", "got {} indices for a tensor of rank {}", count, rank);
  Span spans[kMaxRank];
  for (size_t i = 0; i < rank; ++i) {
    spans[i] =
        i < count ? read_index(indices[i], i, base.axes[i].length) : Span{0, base.axes[i].length, 1, false};
    spans[i].dropped &= !keeps_axes;
  }
  return window(base, spans);
}

}  // namespace

void bind_slicing(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("region", region, nb::arg(), any, any);
  module.def("select", [](const View& base, nb::tuple key) {
    return select(base, reinterpret_cast<const nb::handle*>(&PyTuple_GET_ITEM(key.ptr(), 0)), key.size(),
                  false);
  });
  module.def(
      "batch", [](const View& base, nb::handle index) { return select(base, &index, 1, true); }, nb::arg(),
      any);
}

}  // namespace tw
