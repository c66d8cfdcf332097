// The Python face of the native module. core/_native.pyi documents it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "blocks.h"
#include "dlpack.h"
#include "entries.h"
#include "fast_path.h"
#include "ndarray.h"
#include "program.h"
#include "replay.h"
#include "windows.h"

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

Layout measured(const Lengths& shape, nb::handle dtype, const Strides& stride, uint32_t encoding) {
  Layout layout = make_layout(shape, dtype, stride, encoding);
  layout.measure(stride.has_value());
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
    view.live();
    // ml_dtypes 0.7 would pass some of its types off as others.
    if (!view.dtype->numpy_own())
      fail("ExchangeError", std::string("the buffer protocol has no format for ") +
                                nb::str(nb::handle(view.dtype->object)).c_str() +
                                "; use .numpy() for the values or .buffer for the bytes");
    return PyObject_GetBuffer(to_ndarray(view).ptr(), buffer, flags);
  });
}

PyType_Slot view_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(view_buffer)}, {0, nullptr}};

struct Traits {};

nb::object or_none(const nb::object& object) { return object ? object : nb::none(); }
nb::object or_null(nb::handle object) { return object.is_none() ? nb::object() : nb::borrow(object); }

void bind_types(nb::module_& module) {
  // Plain integers: each operation on an enum.Flag costs as much as a whole hand-off.
  nb::object traits = nb::class_<Traits>(module, "Trait");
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

  nb::class_<Layout>(module, "Layout")
      .def(
          "__init__",
          [](Layout* self, const Lengths& shape, nb::handle dtype, const Strides& stride, uint32_t encoding) {
            new (self) Layout(measured(shape, dtype, stride, encoding));
          },
          "shape"_a, "dtype"_a, "stride"_a.none(), "encoding"_a = 0)
      .def_prop_ro("stride", stride_of)
      .def_prop_ro("nbytes", &Layout::nbytes)
      .def_ro("traits", &Layout::traits)
      .def_ro("low", &Layout::low)
      .def_ro("high", &Layout::high);

  View::type =
      nb::class_<View>(module, "View", nb::type_slots(view_slots))
          .def("__init__", [](View* self, const View& other) { new (self) View(other.live()); })
          .def_prop_ro("shape", [](const View& self) { return shape_of(self.live()); })
          .def_prop_ro(
              "stride", [](const View& self) { return stride_of(self.live()); },
              "Bytes between neighbours on each axis; None for packed sub-byte elements.")
          .def_prop_ro("dtype", [](const View& self) { return nb::borrow(self.live().dtype->object); })
          .def_prop_ro("device", [](const View& self) { return device_object(self.live().device); })
          .def_prop_ro("rank", [](const View& self) { return self.live().axes.size(); })
          .def_prop_ro("size", [](const View& self) { return self.live().size; })
          .def_prop_ro("nbytes", [](const View& self) { return self.live().nbytes(); })
          .def_prop_ro(
              "address", [](const View& self) { return self.live().address; },
              "The address of the first element.")
          .def_prop_ro("readonly", [](const View& self) { return self.live().readonly; })
          .def_prop_ro(
              "buffer", [](const View& self) { return self.live().storage; }, "The Storage.")
          .def_prop_ro("closed", [](const View& self) { return !self.storage; })
          .def_prop_ro("_meaning", [](const View& self) { return or_none(self.live().meaning); })
          .def_prop_ro("_info", [](const View& self) { return or_none(self.live().info); })
          .release();
}

View wrap(nb::handle keeper, uintptr_t address, const Lengths& shape, nb::handle dtype, const Strides& stride,
          uint32_t encoding, std::pair<int, int> device, bool readonly, nb::handle also) {
  View view{make_layout(shape, dtype, stride, encoding),
            address,
            {static_cast<DLDeviceType>(device.first), device.second},
            readonly};
  view.settle(stride.has_value());
  const auto drop = [](void* object) { Py_DECREF(static_cast<PyObject*>(object)); };
  view.attach(keeper, Claim(keeper, drop, also.inc_ref().ptr()));
  return view;
}

// Another layout, `offset` bytes from the base's first element.
View review(const View& base, const Lengths& shape, nb::handle dtype, const Strides& stride,
            uint32_t encoding, int64_t offset) {
  View view{make_layout(shape, dtype, stride, encoding), base.live().address + offset, base.device,
            base.readonly};
  view.settle(stride.has_value());
  if (!view.reuse(base.storage)) fail("OutOfRangeError", "the view would reach outside its storage");
  return view;
}

View whole(nb::handle object) {
  if (!object.type().is(Storage::type)) throw nb::type_error("expected a Storage");
  const Storage& storage = storage_of(object);
  View view{Layout{find_dtype(kDLUInt, 8)}, storage.address, storage.device, storage.readonly,
            nb::borrow(object)};
  view.axes.reset(1);
  view.axes[0].length = storage.size;
  view.settle(false);
  return view;
}

nb::object borrow_storage(uintptr_t address, int64_t size, std::pair<int, int> device, bool readonly,
                          nb::handle owner, nb::handle release) {
  const auto call_once = [](void* function) {
    if (!nb::steal(PyObject_CallNoArgs(static_cast<PyObject*>(function))))
      PyErr_WriteUnraisable(static_cast<PyObject*>(function));
    Py_DECREF(static_cast<PyObject*>(function));
  };
  return make_storage(address, size, {static_cast<DLDeviceType>(device.first), device.second}, readonly,
                      release.is_none() ? Claim(owner) : Claim(owner, call_once, release.inc_ref().ptr()));
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // views may rightly be alive at exit
  import_numpy();
  bind_storage(module);
  bind_types(module);
  bind_windows(module);
  bind_program(module);
  bind_fast_path(module);
  bind_replay(module);
  bind_entries(module);

  module.def("define_tensor", [](nb::type_object type) { View::tensor_type = type.release(); });
  module.def("define_dtype", [](nb::handle dtype, uint8_t code, uint8_t bits, nb::handle numpy) {
    index_numpy_dtype(define_dtype(dtype, code, bits, numpy));
  });
  // Tensor's own shape is the logical one.
  module.def("storage_shape", [](const View& view) { return shape_of(view.live()); });
  module.def("traits", [](const View& view) { return view.live().traits; });
  module.def("on_host", [](int kind) { return on_host({static_cast<DLDeviceType>(kind), 0}); });
  module.def("span", [](const View& view) {
    return std::pair(view.live().address + view.low, view.address + view.high);
  });
  module.def(
      "allocate",
      [](const Lengths& shape, nb::handle dtype, const Strides& stride, uint32_t encoding, bool zeroed) {
        return allocate_view(measured(shape, dtype, stride, encoding), zeroed);
      },
      "shape"_a, "dtype"_a, "stride"_a = nb::none(), "encoding"_a = 0, "zeroed"_a = false);
  module.def("allocate_storage", allocate_storage);
  module.def("borrow_storage", borrow_storage, "address"_a, "size"_a, "device"_a, "readonly"_a,
             "owner"_a.none(), "release"_a = nb::none());
  module.def("whole", whole);
  module.def("wrap", wrap, "keeper"_a, "address"_a, "shape"_a, "dtype"_a, "stride"_a = nb::none(),
             "encoding"_a = 0, "device"_a = std::pair(1, 0), "readonly"_a = false, "also"_a = nb::none());
  module.def("review", review, "base"_a, "shape"_a, "dtype"_a, "stride"_a = nb::none(), "encoding"_a = 0,
             "offset"_a = 0);
  module.def(
      "describe",
      [](View& view, nb::handle meaning, nb::handle info) {
        view.meaning = or_null(meaning), view.info = or_null(info);
      },
      "view"_a, "meaning"_a.none(), "info"_a = nb::none());
  // The old memory is released last, as its deleter may look at the tensor.
  module.def("become", [](View& view, View other) { std::swap(view, other); });
  module.def("close", [](View& view) { nb::object released = std::move(view.storage); });
  module.def("as_cpu", [](View view) {
    if (on_host(view.live().device)) view.device = {kDLCPU, 0};
    return view;
  });
  module.def("owner", [](const View& view) {
    nb::handle owner = view.live().storage;
    while (owner && owner.type().is(Storage::type)) owner = storage_of(owner).claim.owner;
    return or_none(nb::borrow(owner));
  });
  module.def("reown", [](View view, nb::handle owner) {
    const Storage& old = storage_of(view.live().storage);
    view.storage = make_storage(old.address, old.size, old.device, old.readonly, Claim(owner));
    return view;
  });
  module.def("is_allocated",
             [](const View& view) { return releases_block(storage_of(view.live().storage).claim.release); });
  module.def("from_ndarray", from_ndarray);
  module.def("to_ndarray", [](const View& view) { return to_ndarray(view.live()); });
  module.def(
      "from_capsule",
      [](nb::handle capsule, nb::handle keeper) { return from_capsule(capsule, or_null(keeper)); },
      "capsule"_a.none(), "keeper"_a = nb::none());
  module.def(
      "to_capsule",
      [](const View& view, bool versioned, bool copied) {
        return to_capsule(view.live(), versioned, copied);
      },
      "view"_a, "versioned"_a = false, "copied"_a = false);
}
