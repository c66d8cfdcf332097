// The Python face of the native module. core/_native.pyi documents it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "dlpack.h"
#include "fast_path.h"
#include "kernel.h"
#include "ndarray.h"

using namespace nb::literals;
using namespace tw;

namespace {

using Lengths = std::vector<int64_t>;
using Strides = std::optional<Lengths>;

Layout make_layout(const Lengths& shape, nb::handle dtype, const Strides& stride, uint32_t encoding) {
  if (stride && stride->size() != shape.size())
    fail("ArgumentError",
         "got " + std::to_string(stride->size()) + " strides for " + std::to_string(shape.size()) + " axes");
  Layout layout;
  layout.dtype = &dtype_of(dtype);
  layout.traits = encoding;
  layout.axes.reset(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) layout.axes[i] = {shape[i], stride ? (*stride)[i] : 0};
  return layout;
}

nb::object stride_of(const Layout& layout) {
  return layout.bit_dense() ? nb::none() : axes_tuple(layout, &Axis::stride);
}

int view_buffer(PyObject* self, Py_buffer* buffer, int flags) {
  if (!nb::inst_ready(self)) {
    buffer->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, "the tensor was never initialized");
    return -1;
  }
  const View& view = *nb::inst_ptr<View>(self);
  return export_buffer(view.device, buffer, [&] {
    // ml_dtypes 0.7 would pass some of its types off as others.
    if (view.dtype->sub_byte() || view.dtype->code == kDLBfloat || view.dtype->code > kDLBool)
      fail("ExchangeError", std::string("the buffer protocol has no format for ") +
                                nb::str(nb::handle(view.dtype->object)).c_str() +
                                "; use .numpy() for the values or .buffer for the bytes");
    return PyObject_GetBuffer(to_ndarray(view).ptr(), buffer, flags);
  });
}

PyType_Slot view_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(view_buffer)}, {0, nullptr}};

void bind_types(nb::module_& module) {
  // Plain integers: each operation on an enum.Flag costs as much as a whole hand-off.
  nb::object traits = nb::class_<Layout>(module, "Trait");
  for (auto [name, trait] : {std::pair("READ_ONLY", kReadOnly),
                             {"NEGATIVE_STRIDE", kNegativeStride},
                             {"NOT_DENSE", kNotDense},
                             {"FRACTIONAL_STRIDE", kFractionalStride},
                             {"UNALIGNED", kUnaligned},
                             {"PACKED", kPacked},
                             {"BYTE_SWAPPED", kByteSwapped},
                             {"NEGATED", kNegated},
                             {"CONJUGATED", kConjugated},
                             {"UNPACKED", kUnpacked},
                             {"PAIRED", kPaired},
                             {"PRODUCER_COPY", kProducerCopy}})
    traits.attr(name) = static_cast<uint32_t>(trait);

  View::type = nb::class_<View>(module, "View", nb::type_slots(view_slots))
                   .def(nb::init<const View&>())
                   .def_prop_ro("shape", [](const View& self) { return shape_of(self); })
                   .def_prop_ro("stride", [](const View& self) { return stride_of(self); },
                                "Bytes between neighbours on each axis; None for packed sub-byte elements.")
                   .def_prop_ro("dtype", [](const View& self) { return nb::borrow(self.dtype->object); })
                   .def_prop_ro("device", [](const View& self) { return device_object(self.device); })
                   .def_prop_ro("rank", [](const View& self) { return self.axes.size(); })
                   .def_prop_ro("size", [](const View& self) { return self.size; }, "The number of elements.")
                   .def_prop_ro("nbytes", [](const View& self) { return self.nbytes(); },
                                "The bytes that the elements take, gaps left out.")
                   .def_ro("address", &View::address, "The address of the first element.")
                   .def_ro("readonly", &View::readonly)
                   .def_prop_ro("buffer", [](const View& self) { return self.storage; }, "The Storage.")
                   .release();
}

View wrap(nb::handle keeper, uintptr_t address, const Lengths& shape, nb::handle dtype, const Strides& stride,
          uint32_t encoding, std::pair<int, int> device, bool readonly, nb::handle also) {
  View view{make_layout(shape, dtype, stride, encoding), address,
            {static_cast<DLDeviceType>(device.first), device.second}, readonly};
  view.settle(stride.has_value());
  const auto drop = [](void* object) { Py_DECREF(static_cast<PyObject*>(object)); };
  view.attach(keeper, Claim(keeper, drop, also.inc_ref().ptr()));
  return view;
}

View review(const View& base, const Lengths& shape, nb::handle dtype, const Strides& stride, uint32_t encoding) {
  View view{make_layout(shape, dtype, stride, encoding), base.address, base.device, base.readonly};
  view.settle(stride.has_value());
  if (!view.reuse(base.storage)) fail("ArgumentError", "the view would reach outside its storage");
  return view;
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // views may rightly be alive at exit
  import_numpy();
  bind_storage(module);
  bind_types(module);
  bind_fast_path(module);

  module.def("define_dtype", [](nb::handle dtype, uint8_t code, uint8_t bits, nb::handle numpy) {
    index_numpy_dtype(define_dtype(dtype, code, bits, numpy));
  });
  module.def(
      "measure",
      [](const Lengths& shape, nb::handle dtype, const Strides& stride, uint32_t encoding) {
        Layout layout = make_layout(shape, dtype, stride, encoding);
        layout.measure(stride.has_value());
        return nb::make_tuple(stride_of(layout), layout.nbytes(), layout.traits);
      },
      "shape"_a, "dtype"_a, "stride"_a.none(), "encoding"_a = 0);
  module.def("traits", [](const View& view) { return view.traits; });
  module.def("on_host", [](int kind) { return on_host({static_cast<DLDeviceType>(kind), 0}); });
  module.def("span", [](const View& view) { return std::pair(view.address + view.low, view.address + view.high); });
  module.def(
      "allocate",
      [](const Lengths& shape, nb::handle dtype, const Strides& stride, uint32_t encoding, bool zeroed) {
        return allocate_view(make_layout(shape, dtype, stride, encoding), stride.has_value(), zeroed);
      },
      "shape"_a, "dtype"_a, "stride"_a = nb::none(), "encoding"_a = 0, "zeroed"_a = false);
  module.def("wrap", wrap, "keeper"_a, "address"_a, "shape"_a, "dtype"_a, "stride"_a = nb::none(), "encoding"_a = 0,
             "device"_a = std::pair(1, 0), "readonly"_a = false, "also"_a = nb::none());
  module.def("review", review, "base"_a, "shape"_a, "dtype"_a, "stride"_a = nb::none(), "encoding"_a = 0);
  module.def("as_cpu", [](View view) {
    if (on_host(view.device)) view.device = {kDLCPU, 0};
    return view;
  });
  module.def("owner", [](const View& view) {
    PyObject* owner = storage_of(view.storage).claim.owner;
    return owner ? nb::borrow(owner) : nb::none();
  });
  module.def("copy_values", copy_values);
  module.def("from_ndarray", from_ndarray);
  module.def("to_ndarray", to_ndarray);
  module.def(
      "from_capsule",
      [](nb::handle capsule, nb::handle keeper) { return from_capsule(capsule, keeper.is_none() ? nb::handle() : keeper); },
      "capsule"_a.none(), "keeper"_a = nb::none());
  module.def("to_capsule", to_capsule, "view"_a, "versioned"_a = false, "copied"_a = false);
}
