// Checks the arguments of tensorway.normalize, and makes a Request of them.
#include <cmath>
#include <cstring>

#include "convert/planner.h"

namespace tw {
namespace {

using Numbers = SmallVector<double, 4>;

bool is_number(PyObject* value) { return PyFloat_Check(value) || PyLong_CheckExact(value); }

Numbers read_numbers(nb::handle given, const char* what) {
  PyObject* value = given.ptr();
  const bool is_sequence = PyTuple_CheckExact(value) || PyList_CheckExact(value);
  PyObject** first = is_sequence ? PySequence_Fast_ITEMS(value) : &value;
  PyObject** last = first + (is_sequence ? PySequence_Fast_GET_SIZE(value) : 1);
  // Arrays and nested lists are flattened in Python.
  if (!std::all_of(first, last, is_number))
    return read_numbers(callback("numbers", given, what).attr("tolist")(), what);
  Numbers numbers;
  for (; first != last; ++first) {
    numbers.push_back(PyFloat_AsDouble(*first));
    if (PyErr_Occurred()) PyErr_Clear(), numbers.back() = INFINITY;  // an integer beyond any float
  }
  return numbers;
}

// The layout names the last axes, and any in front are a batch.
class ImageAxes {
 public:
  AxisOrder order;
  int channel = -1;  // the result's axis C

  ImageAxes(nb::handle layout, const View& source) : sides_(layout, true) {
    if (!sides_.has_arrow) sides_.before = sides_.after, sides_.has_arrow = true;
    const size_t rank = source.axes.size();
    batch_ = rank - std::min(rank, sides_.before.size());
    for (size_t axis = 0; axis < batch_; ++axis) order.push_back(axis);
    for (int64_t axis : axis_order(sides_, layout, rank - batch_)) order.push_back(batch_ + axis);
    if (labels_conflict(source.field(kLabels), sides_.before, batch_))
      fail("ArgumentError", "the layout {!r} does not fit the tensor, whose axes are {}", layout,
           source.field(kLabels));
    for (size_t i = 0; i < sides_.after.size(); ++i)
      if (sides_.after[i] == 'C') channel = batch_ + i;
  }

  bool fits_result(const View& out) const {
    return !labels_conflict(out.field(kLabels), sides_.after, batch_);
  }
  nb::object result_letters() const {
    return own(PyUnicode_FromKindAndData(PyUnicode_4BYTE_KIND, sides_.after.data(), sides_.after.size()));
  }

 private:
  LayoutSides sides_;
  size_t batch_;
};

struct Terms {
  Numbers means, stds, scale;
};

template <typename Float>
Normalization normalization_in(const Terms& terms, nb::handle layout, int channel, size_t channels) {
  for (auto [name, values] :
       {std::pair("mean", &terms.means), {"std", &terms.stds}, {"scale", &terms.scale}}) {
    if (values->size() != 1 && values->size() != channels)
      fail("ArgumentError", "{} has {} values, but the layout {!r} finds {} channels", name, values->size(),
           layout, channels);
    for (double value : *values) {
      if (!std::isfinite(static_cast<Float>(value)))
        fail("ArgumentError", "{} must be finite, not {}", name, static_cast<Float>(value));
      if (values == &terms.stds && static_cast<Float>(value) == 0)
        fail("ArgumentError", "std must not be 0, or round to it");
    }
  }
  const size_t count = terms.means.size() == 1 && terms.stds.size() == 1 ? 1 : channels;
  Normalization step{sizeof(Float) == 8 ? kernel::kNormalizeDouble : kernel::kNormalize, terms.scale[0],
                     count > 1 ? channel : -1};
  for (auto [values, table] : {std::pair(&terms.means, &step.means), {&terms.stds, &step.stds}}) {
    table->resize(count * sizeof(Float));
    for (size_t i = 0; i < count; ++i) {
      const auto value = static_cast<Float>((*values)[values->size() == 1 ? 0 : i]);
      std::memcpy(table->data() + i * sizeof(Float), &value, sizeof(Float));
    }
  }
  return step;
}

View checked_out(nb::handle out, const ImageAxes& axes, const Integers& shape, const DType& dtype) {
  View view;
  try {
    view = writable(out);
  } catch (nb::python_error& error) {
    rethrow_at(error, nb::str("out"));
  }
  if (!(view.logical_shape() == shape) || !axes.fits_result(view))
    fail("ArgumentError", "out is {}, but the result has the shape {}, and ends in the axes {}",
         callback("info_of", view), to_tuple(shape), axes.result_letters());
  if (!view.field(kQuant) && view.dtype != &dtype)
    fail("ArgumentError", "out is {}, but dtype is {}. They must agree.", view.dtype->object, dtype.object);
  return view;
}

nb::object normalize(nb::handle x, nb::handle mean, nb::handle deviation, nb::handle scale, nb::handle layout,
                     nb::handle dtype_given, bool reverse_channels, nb::handle out, nb::handle returns,
                     nb::handle why) {
  const DType& dtype = read_dtype(dtype_given);
  if (!PyUnicode_Check(layout.ptr()))
    fail("ArgumentError", "layout must be a string such as 'HWC->CHW', not {!r}", layout);
  const Terms terms{read_numbers(mean, "mean"), read_numbers(deviation, "std"), read_numbers(scale, "scale")};
  if (terms.scale.size() != 1)
    fail("ArgumentError", "scale must be one number. Fold a scale for each channel into mean and std.");

  if (!out.is_none() && !returns.is_none()) fail("ArgumentError", "pass out or returns, but not both");

  Source source(x);
  load(source);
  const View& view = source.view;
  if (view.field(kFormat)) view.metadata.attr("require_strided")("normalize");
  if (view.dtype->is_complex() || (view.traits & kPaired))
    fail("UnsupportedError", "cannot normalize this {} tensor. Cast it to a real dtype first.",
         view.dtype->object);
  if (!on_host(view.device))
    callback("require_driver", device_object(view.device),
             format("normalize a tensor on {}", device_object(view.device)));

  const ImageAxes axes(layout, view);
  if (reverse_channels && axes.channel < 0)
    fail("ArgumentError", "reverse_channels needs an axis C, and the layout is {!r}", layout);
  const Integers shape = permuted(view.lengths(), axes.order);
  // In float32, unless that would lose digits which the caller has or asks for.
  const bool wide =
      dtype.kind == kernel::kFloat64 || (view.dtype->bits >= 32 && view.dtype->kind != kernel::kFloat32);
  const Transform transform{Transform::kValues, axes.order, reverse_channels ? axes.channel : -1,
                            (wide ? normalization_in<double>
                                  : normalization_in<float>)(terms, layout, axes.channel,
                                                             axes.channel < 0 ? 1 : shape[axes.channel])};

  const View destination = out.is_none() ? View() : checked_out(out, axes, shape, dtype);
  if (!dtype.is_float() && !destination.field(kQuant))
    fail("ArgumentError", "normalize gives floats, not {}. To quantize, pass a quantized Tensor as out.",
         dtype.object);
  const nb::object labels =
      view.field(kLabels) ? view.metadata.attr("only_labels")(to_tuple(axes.order)) : nb::object();
  Request request;
  request.dtype = &dtype, request.transform = &transform, request.metadata = labels, request.why = why;
  if (!out.is_none()) request.destination = &destination;
  const Target& target = returns.is_none() ? source.own_kind() : *Backend::named(returns).target;
  if (!returns.is_none() && !is_true(target.backend.attr("reaches")(device_object(view.device))))
    fail("DeviceError", "the image is on {}, where {} holds no tensors. Move it first.",
         device_object(view.device), target.backend.attr("name"));
  nb::object result = hand_off(std::move(source), request, target);
  return out.is_none() ? result : nb::borrow(out);
}

}  // namespace

void bind_normalize(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("normalize", normalize, any, any, any, any, any, any, any, any, any, any);
}

}  // namespace tw
