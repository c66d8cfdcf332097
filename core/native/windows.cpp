#include "windows.h"

#include <algorithm>

#include "view.h"

namespace tw {
namespace {

using std::to_string;

// What is kept of one axis. A dropped axis is read at `start`.
struct Span {
  int64_t start, length, step;
  bool dropped;
};

std::string shown(nb::handle object) { return nb::repr(object).c_str(); }

// Reads an integer or a sequence of integers, and returns their count. One too large is clamped.
size_t read_integers(nb::handle given, const char* what, int64_t* values) {
  const bool plain = PyTuple_CheckExact(given.ptr()) || PyList_CheckExact(given.ptr());
  nb::object items = nb::steal(plain || !PyLong_Check(given.ptr()) ? PySequence_Tuple(given.ptr()) : nullptr);
  if (!items) PyErr_Clear(), items = nb::make_tuple(given);
  const size_t count = PyTuple_GET_SIZE(items.ptr());
  if (count > kMaxRank) fail("ArgumentError", "rank " + to_string(count) + " is above the limit of 64");
  for (size_t i = 0; i < count; ++i) {
    values[i] = PyNumber_AsSsize_t(PyTuple_GET_ITEM(items.ptr(), i), nullptr);
    if (values[i] == -1 && PyErr_Occurred()) {
      PyErr_Clear();
      fail("ArgumentError", std::string("a ") + what + " is a sequence of integers, not " + shown(given));
    }
  }
  return count;
}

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
        fail("OutOfRangeError", "index " + shown(index) + " is out of range for axis " + to_string(axis) +
                                    ", of length " + to_string(length));
      return {start < 0 ? start + length : start, 1, 1, true};
    }
  }
  PyErr_Clear();
  fail("ArgumentError",
       "an index is an integer, a slice of integers with a step other than 0, or '...', not " + shown(index) +
           ". For other kinds, index the result of .numpy() or .torch().");
}

View derive(const View& base, size_t rank) {
  View view;
  view.dtype = base.dtype;
  view.traits = base.traits & kEncodings;
  view.axes.reset(rank);
  view.address = base.address;
  view.device = base.device;
  view.readonly = base.readonly;
  view.storage = base.storage;
  return view;
}

// Packed elements have no strides, so a window on them must be one run of whole bytes.
int64_t packed_offset(const View& base, const View& view, int64_t first) {
  int64_t dense = 1;
  bool is_run = true;
  for (size_t i = view.axes.size(); i-- > 0; dense *= view.axes[i].length)
    is_run &= view.axes[i].length == 1 || view.axes[i].stride == dense;
  const int64_t each = 8 / base.dtype->bits, end = first + dense;
  if (dense && (!is_run || first % each || (end % each && end != base.size)))
    fail("UnsupportedError", std::string("a view of packed ") +
                                 nb::str(nb::handle(base.dtype->object)).c_str() +
                                 " must be one run of whole bytes. Cast it to a wider dtype first.");
  return first / each;
}

nb::object window(const View& base, const Span* spans) {
  size_t rank =
      std::count_if(spans, spans + base.axes.size(), [](const Span& span) { return !span.dropped; });
  View view = derive(base, rank);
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
  view.meaning = base.meaning;
  return box<View>(View::tensor_type, std::move(view));
}

// These take a copy of the view: reading an index may run Python code, which may change the tensor.
nb::object region(View base, nb::handle start, nb::handle shape) {
  int64_t starts[kMaxRank], lengths[kMaxRank];
  const size_t rank = base.live().axes.size();
  if (read_integers(start, "start", starts) != rank || read_integers(shape, "shape", lengths) != rank)
    fail("ArgumentError", "a region of a tensor of rank " + to_string(rank) +
                              " needs that many starts and lengths, not " + shown(start) + " and " +
                              shown(shape));
  Span spans[kMaxRank];
  for (size_t i = 0; i < rank; ++i) {
    if (starts[i] < 0 || lengths[i] < 0 || lengths[i] > base.axes[i].length - starts[i])
      fail("OutOfRangeError", "the region at " + shown(start) + " of shape " + shown(shape) +
                                  " leaves axis " + to_string(i) + " of a tensor of shape " +
                                  shown(shape_of(base)));
    spans[i] = {starts[i], lengths[i], 1, false};
  }
  return window(base, spans);
}

nb::object select(View base, const nb::handle* indices, size_t count, bool keeps_axes) {
  const size_t rank = base.live().axes.size();
  if (count > rank)
    fail("OutOfRangeError", "got " + to_string(count) + " indices for a tensor of rank " + to_string(rank));
  Span spans[kMaxRank];
  for (size_t i = 0; i < rank; ++i) {
    spans[i] =
        i < count ? read_index(indices[i], i, base.axes[i].length) : Span{0, base.axes[i].length, 1, false};
    spans[i].dropped &= !keeps_axes;
  }
  return window(base, spans);
}

// Reads a shape, fills its -1 in, and checks it against a size.
size_t resolve_shape(nb::handle wanted, int64_t size, int64_t* shape) {
  const size_t rank = read_integers(wanted, "shape", shape);
  int64_t *free = nullptr, known = 1;
  for (int64_t* length = shape; length < shape + rank; ++length) {
    if (*length < -1 || (*length == -1 && free))
      fail("ArgumentError",
           "cannot reshape to " + shown(wanted) + ": lengths are 0 or more, and one may be -1");
    if (*length == -1)
      free = length;
    else if (__builtin_mul_overflow(known, *length, &known))
      fail("ArgumentError", "the shape " + shown(wanted) + " overflows 64 bits");
  }
  if (free ? !known || size % known : known != size)
    fail("ArgumentError",
         "cannot reshape to " + shown(wanted) + ": there are " + to_string(size) + " elements");
  if (free) *free = size / known;
  return rank;
}

// Each new axis must lie within one run of evenly spaced elements.
bool restride(const View& base, View& view) {
  size_t next = base.axes.size();
  int64_t left = 1, step = base.dtype->itemsize();
  for (size_t i = view.axes.size(); i-- > 0;) {
    Axis& axis = view.axes[i];
    for (; next > 0 && left % axis.length; --next) {
      const Axis old = base.axes[next - 1];
      if (old.length == 1) continue;
      if (left == 1) step = old.stride;
      if (old.stride != left * step) return false;
      left *= old.length;
    }
    axis.stride = step;
    left /= axis.length;
    step *= axis.length;
  }
  return true;
}

// The same elements in row-major order under another shape, or None if no strides can say that.
nb::object reshape(View base, nb::handle wanted, nb::handle type) {
  int64_t shape[kMaxRank];
  View view = derive(base.live(), resolve_shape(wanted, base.size, shape));
  bool same = view.axes.size() == base.axes.size();
  for (size_t i = 0; i < view.axes.size(); ++i) {
    view.axes[i].length = shape[i];
    same = same && shape[i] == base.axes[i].length;
  }
  if (same) return box<View>(type, std::move(base));
  const bool strided = base.traits & kNotDense;
  if (strided && ((base.traits & kPaired) || !restride(base, view))) return nb::none();
  view.settle(strided);
  return box<View>(type, std::move(view));
}

}  // namespace

void bind_windows(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("region", region, nb::arg(), any, any);
  module.def("select", [](const View& base, nb::tuple key) {
    return select(base, reinterpret_cast<const nb::handle*>(&PyTuple_GET_ITEM(key.ptr(), 0)), key.size(),
                  false);
  });
  module.def(
      "batch", [](const View& base, nb::handle index) { return select(base, &index, 1, true); }, nb::arg(),
      any);
  module.def(
      "reshape", [](const View& base, nb::handle shape) { return reshape(base, shape, View::tensor_type); },
      nb::arg(), any);
  module.def(
      "reshape_view", [](const View& base, nb::handle shape) { return reshape(base, shape, View::type); },
      nb::arg(), any);
  module.def(
      "resolve_shape",
      [](nb::handle wanted, int64_t size) {
        int64_t shape[kMaxRank];
        nb::list lengths;
        for (size_t i = 0, rank = resolve_shape(wanted, size, shape); i < rank; ++i) lengths.append(shape[i]);
        return nb::tuple(lengths);
      },
      any, nb::arg());
}

}  // namespace tw
