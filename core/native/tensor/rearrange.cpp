#include "tensor/rearrange.h"

namespace tw {
namespace {

// Each new axis must lie within one run of evenly spaced elements.
bool restride(const StridedShape& base, StridedShape& shape) {
  size_t next = base.axes.size();
  int64_t left = 1, step = base.dtype->itemsize();
  for (size_t i = shape.axes.size(); i-- > 0;) {
    Axis& axis = shape.axes[i];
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

size_t position(const Letters& letters, Py_UCS4 letter) {
  return std::find(letters.begin(), letters.end(), letter) - letters.begin();
}

// Nothing unless both have the same letters, once each.
std::optional<AxisOrder> order_between(const Letters& before, const Letters& after) {
  if (before.size() != after.size() || after.size() > kMaxRank) return {};
  AxisOrder order;
  for (size_t i = 0; i < after.size(); ++i) {
    order.push_back(position(before, after[i]));
    if (position(after, after[i]) != i || position(before, after[i]) == before.size()) return {};
  }
  return order;
}

}  // namespace

Integers resolve_shape(nb::handle wanted, int64_t size) {
  Integers shape = read_integers(wanted, "shape");
  int64_t *free = nullptr, known = 1;
  for (int64_t& length : shape) {
    if (length < -1 || (length == -1 && free))
      fail("ArgumentError", "cannot reshape to {!r}: lengths must be 0 or more, and only one may be -1",
           wanted);
    if (length == -1)
      free = &length;
    else if (__builtin_mul_overflow(known, length, &known))
      fail("ArgumentError", "the shape {!r} overflows 64 bits", wanted);
  }
  if (free ? !known || size % known : known != size)
    fail("ArgumentError", "cannot reshape to {!r}: there are {} elements", wanted, size);
  if (free) *free = size / known;
  return shape;
}

std::optional<StridedShape> reshaped(const StridedShape& base, const Integers& lengths) {
  if (lengths == base.lengths()) return base;
  StridedShape shape(*base.dtype, lengths, base.traits & kEncodings & ~kPaired);
  if (!(base.traits & kNotDense)) return shape;
  if ((base.traits & kPaired) || !restride(base, shape)) return {};
  shape.measure(true);
  return shape;
}

LayoutSides::LayoutSides(nb::handle layout, bool in_capitals) {
  for (Py_ssize_t i = 0; PyUnicode_Check(layout.ptr()) && i < PyUnicode_GET_LENGTH(layout.ptr()); ++i) {
    const Py_UCS4 letter = PyUnicode_READ_CHAR(layout.ptr(), i);
    if (letter == '>' && !has_arrow && !after.empty() && after.back() == '-') {
      has_arrow = true;
      after.pop_back();
      before = std::move(after);
    } else if (letter != ' ') {
      after.push_back(in_capitals && letter >= 'a' && letter <= 'z' ? letter - 'a' + 'A' : letter);
    }
  }
}

AxisOrder axis_order(nb::handle layout, size_t rank, nb::handle labels) {
  LayoutSides sides(layout, labels.is_valid());
  if (labels_conflict(labels, sides.before))
    fail("ArgumentError", "the layout {!r} does not fit the tensor, whose axes are {}", layout, labels);
  if (labels && !sides.has_arrow) {
    sides.before = LayoutSides(labels, false).after, sides.has_arrow = true;
    if (!order_between(sides.before, sides.after))
      fail("ArgumentError", "the layout {!r} is not an order of the tensor's axes, {}", layout, labels);
  }
  return axis_order(sides, layout, rank);
}

AxisOrder axis_order(const LayoutSides& sides, nb::handle layout, size_t rank) {
  std::optional<AxisOrder> order = order_between(sides.before, sides.after);
  if (!order || !sides.has_arrow)
    fail("ArgumentError",
         "cannot read the layout {!r}. Write the same letters on both sides of an arrow, once each, as in "
         "'NHWC->NCHW'. Only a Tensor with labels can do without the first side.",
         layout);
  if (order->size() != rank)
    fail("ArgumentError", "the layout {!r} names {} axes, but the tensor has {}", layout, order->size(),
         rank);
  return std::move(*order);
}

bool labels_conflict(nb::handle labels, const Letters& letters, size_t first) {
  if (!labels) return false;
  const Letters known = LayoutSides(labels, false).after;
  for (size_t i = 0; i < letters.size(); ++i)
    if (const size_t at = position(known, letters[i]); at != known.size() && at != first + i) return true;
  return false;
}

Integers permuted(const Integers& lengths, const AxisOrder& order) {
  Integers result = lengths;
  for (size_t i = 0; i < order.size(); ++i) result[i] = lengths[order[i]];
  return result;
}

std::optional<StridedShape> permuted_if_dense(const StridedShape& base, const AxisOrder& order) {
  if (base.traits & kPaired) return {};
  StridedShape dense(*base.dtype, permuted(base.lengths(), order), base.traits & kEncodings);
  // Bit-packed elements are measured as if each had a byte, so their strides compare in the same way.
  for (size_t i = 0; base.size && i < order.size(); ++i)
    if (dense.axes[i].length > 1 && dense.axes[i].stride != base.axes[order[i]].stride) return {};
  return dense;
}

}  // namespace tw
