// The native module, and the functions through which Python makes and changes views.
// core/_native.pyi documents it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "convert/planner.h"
#include "exchange/dlpack.h"
#include "exchange/ndarray.h"
#include "tensor/blocks.h"
#include "tensor/slicing.h"

using namespace nb::literals;
using namespace tw;

namespace {

using DevicePair = std::pair<int, int>;

DLDevice to_device(DevicePair pair) { return {static_cast<DLDeviceType>(pair.first), pair.second}; }

// Not yet measured. With None for `stride`, it will be dense.
StridedShape read_shape(nb::handle lengths, nb::handle dtype, nb::handle stride, uint32_t encoding) {
  StridedShape shape;
  shape.dtype = &read_dtype(dtype);
  shape.traits = encoding;
  for (int64_t length : read_integers(lengths, "shape")) shape.axes.push_back({length, 0});
  if (stride.is_none()) return shape;
  const Integers strides = read_integers(stride, "stride");
  if (strides.size() != shape.axes.size())
    fail("ArgumentError", "got {} strides for {} axes", strides.size(), shape.axes.size());
  for (size_t i = 0; i < strides.size(); ++i) shape.axes[i].stride = strides[i];
  return shape;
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
    if (!view.live().dtype->numpy_own())
      fail("ExchangeError",
           "the buffer protocol has no format for {}; use .numpy() for the values or .buffer for the bytes",
           view.dtype->object);
    return PyObject_GetBuffer(to_ndarray(view).ptr(), buffer, flags);
  });
}

PyType_Slot view_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(view_buffer)}, {0, nullptr}};

struct Traits {};

void bind_types(nb::module_& module) {
  // Plain integers: each operation on an enum.Flag costs as much as a whole hand-off.
  nb::object traits = nb::class_<Traits>(module, "Trait");
  // clang-format off
  const std::pair<const char*, uint32_t> bits[] = {
      {"READ_ONLY", kReadOnly}, {"NEGATIVE_STRIDE", kNegativeStride}, {"NOT_DENSE", kNotDense},
      {"FRACTIONAL_STRIDE", kFractionalStride}, {"UNALIGNED", kUnaligned}, {"BIT_PACKED", kBitPacked},
      {"BYTE_SWAPPED", kByteSwapped}, {"NEGATED", kNegated}, {"CONJUGATED", kConjugated},
      {"UNPACKED", kUnpacked}, {"PAIRED", kPaired}, {"LOOSE_BOOLS", kLooseBools},
      {"PRODUCER_COPY", kProducerCopy}, {"SCATTERED", kScattered},
      {"ENCODINGS", kEncodings}, {"CAST", kCast}, {"LAYOUT", kLayout}, {"RESHAPE", kReshape},
      {"PYTHON_VALUES", kPythonValues}, {"COPY_TRUE", kCopyTrue}};
  // clang-format on
  for (auto [name, bit] : bits) traits.attr(name) = bit;
  module.attr("MAX_BYTES") = kMaxBytes;

  nb::class_<StridedShape>(module, "StridedShape")
      .def(
          "__init__",
          [](StridedShape* self, nb::handle lengths, nb::handle dtype, nb::handle stride, uint32_t encoding) {
            StridedShape shape = read_shape(lengths, dtype, stride, encoding);
            shape.measure(!stride.is_none());
            new (self) StridedShape(std::move(shape));
          },
          "shape"_a, "dtype"_a, "stride"_a = nb::none(), "encoding"_a = 0)
      .def_prop_ro("shape", shape_of)
      .def_prop_ro("stride", stride_of)
      .def_prop_ro("dtype", [](const StridedShape& self) { return self.dtype->object; })
      .def_prop_ro("nbytes", &StridedShape::nbytes)
      .def_prop_ro("mem_size", &StridedShape::mem_size)
      .def_prop_ro("may_overlap", &StridedShape::may_overlap)
      .def_ro("traits", &StridedShape::traits)
      .def_ro("low", &StridedShape::low)
      .def_ro("high", &StridedShape::high);

  View::type = nb::class_<View>(module, "View", nb::type_slots(view_slots))
                   .def("__init__", [](View* self, const View& other) { new (self) View(other.live()); })
                   .def_prop_ro("shape", [](const View& self) { return shape_of(self.live()); })
                   .def_prop_ro(
                       "stride", [](const View& self) { return stride_of(self.live()); },
                       "Bytes between neighbours on each axis; None for packed sub-byte elements.")
                   .def_prop_ro("dtype", [](const View& self) { return self.live().dtype->object; })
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
                   .def_prop_ro("_metadata", [](const View& self) { return or_none(self.live().metadata); })
                   .def_prop_ro("_info", [](const View& self) { return or_none(self.live().info); })
                   .release();

  module.def("define_tensor",
             [module](nb::type_object type) { module.attr("Tensor") = View::tensor_type = type.release(); });
  module.def("define_dtype", [](nb::handle dtype, uint8_t code, uint8_t bits, nb::handle numpy) {
    index_numpy_dtype(define_dtype(dtype, code, bits, numpy));
  });
  module.attr("dtype_spellings") = dtype_spellings = PyDict_New();
}

View wrap(nb::handle owner, uintptr_t address, nb::handle shape, nb::handle dtype, nb::handle stride,
          uint32_t encoding, DevicePair device, bool readonly, nb::handle also) {
  View view{read_shape(shape, dtype, stride, encoding), address, to_device(device), readonly};
  view.settle(!stride.is_none());
  const auto drop = [](void* object) { Py_DECREF(static_cast<PyObject*>(object)); };
  view.attach(owner, Claim(owner, drop, also.inc_ref().ptr()));
  return view;
}

View as_strided(View base, nb::handle shape, nb::handle dtype, nb::handle stride, uint32_t encoding,
                int64_t offset) {
  View view{read_shape(shape, dtype, stride, encoding), base.live().address + offset, base.device,
            base.readonly};
  view.settle(!stride.is_none());
  if (!view.reuse(base.storage)) fail("OutOfRangeError", "the view would reach outside its storage");
  view.origin = base.origin;
  return view;
}

View whole(nb::handle object) {
  if (!object.type().is(Storage::type)) throw nb::type_error("expected a Storage");
  const Storage& storage = storage_of(object);
  View view{{}, storage.address, storage.device, storage.readonly, nb::borrow(object)};
  view.dtype = find_dtype(kDLUInt, 8);
  view.axes.push_back({storage.size, 1});
  view.settle(false);
  return view;
}

nb::object borrow_storage(uintptr_t address, int64_t size, DevicePair device, bool readonly, nb::handle owner,
                          nb::handle release) {
  const auto call_once = [](void* function) {
    if (!nb::steal(PyObject_CallNoArgs(static_cast<PyObject*>(function))))
      PyErr_WriteUnraisable(static_cast<PyObject*>(function));
    Py_DECREF(static_cast<PyObject*>(function));
  };
  return make_storage(address, size, to_device(device), readonly,
                      release.is_none() ? Claim(owner) : Claim(owner, call_once, release.inc_ref().ptr()));
}

void bind_new_views(nb::module_& module) {
  module.def(
      "allocate", [](const StridedShape& shape, bool zeroed) { return allocate_view(shape, zeroed); },
      "shape"_a, "zeroed"_a = false);
  module.def("allocate_storage", allocate_storage);
  module.def("borrow_storage", borrow_storage, "address"_a, "size"_a, "device"_a, "readonly"_a,
             "owner"_a.none(), "release"_a = nb::none());
  module.def("whole", whole);
  module.def("wrap", wrap, "owner"_a, "address"_a, "shape"_a, "dtype"_a, "stride"_a = nb::none(),
             "encoding"_a = 0, "device"_a = DevicePair(kDLCPU, 0), "readonly"_a = false,
             "also"_a = nb::none());
  module.def(
      "borrow",
      [](nb::handle owner, uintptr_t address, nb::handle shape, nb::handle dtype, nb::handle stride,
         nb::handle device, bool readonly, nb::handle also) {
        const DLDevice where = device.is_none() ? kCpu : read_device(device);
        return to_tensor(wrap(owner, address, shape, dtype, stride, 0, {where.device_type, where.device_id},
                              readonly, also));
      },
      "owner"_a, "address"_a, "shape"_a, "dtype"_a, "stride"_a = nb::none(), "device"_a = nb::none(),
      "readonly"_a = false, "also"_a = nb::none(),
      "A Tensor at an address, which is trusted. It holds `owner` and `also`. Strides count bytes.\n\n"
      "If `owner` is a Storage, or a value that was marked, the Tensor lies on that Storage.");
  module.def("as_strided", as_strided, "base"_a, "shape"_a, "dtype"_a, "stride"_a = nb::none(),
             "encoding"_a = 0, "offset"_a = 0);
  module.def("as_cpu", [](View view) {
    if (on_host(view.live().device)) view.device = kCpu;
    return view;
  });
  module.def(
      "with_owner",
      [](View view, nb::handle owner, std::optional<int64_t> size) {
        const Storage& old = storage_of(view.live().storage);
        view.storage = make_storage(size ? view.address : old.address, size.value_or(old.size), old.device,
                                    old.readonly, Claim(owner));
        return view;
      },
      "view"_a, "owner"_a, "size"_a = nb::none());
  module.def("to_tensor", [](const View& view) { return to_tensor(view.live()); });
  module.def("from_ndarray", from_ndarray);
  module.def("is_new_memory", [](nb::list box) { return is_new_memory(PyList_GetItem(box.ptr(), 0)); });
  module.def("to_ndarray", [](const View& view) { return to_ndarray(view.live()); });
  module.def(
      "from_capsule",
      [](nb::handle capsule, nb::handle owner) { return from_capsule(capsule, or_null(owner)); },
      "capsule"_a.none(), "owner"_a = nb::none());
  module.def(
      "to_capsule",
      [](const View& view, bool versioned, bool copied) {
        return to_capsule(view.live(), versioned, copied);
      },
      "view"_a, "versioned"_a = false, "copied"_a = false);
}

void bind_view_functions(nb::module_& module) {
  // Tensor's own shape is the logical one.
  module.def("storage_shape", [](const View& view) { return shape_of(view.live()); });
  module.def("logical_shape", [](const View& view) { return to_tuple(view.live().logical_shape()); });
  module.def("traits", [](const View& view) { return view.live().traits; });
  module.def("with_bools_checked", [](View view) {
    if (has_loose_bools(view.live())) view.traits |= kLooseBools;
    return view;
  });
  module.def("on_host", [](int kind) { return on_host(to_device({kind, 0})); });
  module.def("is_on_host", [](const View& view) { return on_host(view.live().device); });
  module.def("is_on_cpu", [](const View& view) { return view.live().device.device_type == kDLCPU; });
  module.def("span", [](const View& view) {
    return std::pair(view.live().address + view.low, view.address + view.high);
  });
  module.def("owner", [](const View& view) {
    nb::handle owner = view.live().storage;
    while (owner && owner.type().is(Storage::type)) owner = storage_of(owner).claim.owner;
    return or_none(owner);
  });
  module.def("is_allocated",
             [](const View& view) { return releases_block(storage_of(view.live().storage).claim.release); });
  module.def(
      "set_metadata",
      [](View& view, nb::handle metadata, nb::handle info) {
        view.set_metadata(or_null(metadata)), view.info = or_null(info);
      },
      "view"_a, "metadata"_a.none(), "info"_a = nb::none());
  // The old memory is released last, as its deleter may look at the tensor.
  module.def("become", [](View& view, View other) { std::swap(view, other); });
  module.def("close",
             [](View& view) { nb::object released[] = {std::move(view.storage), std::move(view.origin)}; });
}

// These take a copy of the view: reading a shape may run Python code, which may change the tensor.
void bind_rearranging(nb::module_& module) {
  const auto any = nb::arg().none();
  const auto view_or_none = [](const View& base, const std::optional<StridedShape>& shape, nb::handle type) {
    return shape ? box<View>(type, base.with_shape(*shape)) : nb::none();
  };
  module.def(
      "reshape_view",
      [=](nb::pointer_and_handle<View> given, nb::handle wanted) {
        View base = given.p->live();
        const nb::handle type = given.h.type().is(View::type) ? View::type : View::tensor_type;
        const Integers shape = resolve_shape(wanted, base.size);
        return shape == base.lengths() ? box<View>(type, std::move(base))
                                       : view_or_none(base, reshaped(base, shape), type);
      },
      nb::arg(), any);
  module.def("permuted_if_dense", [=](View base, nb::handle order) {
    return view_or_none(base, permuted_if_dense(base.live(), read_integers(order, "list of axes")),
                        View::type);
  });
  module.def(
      "resolve_shape", [](nb::handle wanted, int64_t size) { return to_tuple(resolve_shape(wanted, size)); },
      any, nb::arg());
  module.def(
      "axis_order",
      [](nb::handle layout, size_t rank, nb::handle labels) {
        return to_tuple(axis_order(layout, rank, or_null(labels)));
      },
      any, nb::arg(), any);
  module.def(
      "labels_conflict",
      [](nb::handle a, nb::handle b) { return labels_conflict(or_null(a), LayoutSides(b, false).after); },
      any, any);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // views may rightly be alive at exit
  import_numpy();
  module.def("connect", [](nb::handle functions) { callbacks = functions.inc_ref(); });
  for (auto bind : {bind_storage, bind_types, bind_new_views, bind_view_functions, bind_rearranging,
                    bind_slicing, bind_target, bind_importer, bind_copy_loops, bind_verbs, bind_tensor_calls,
                    bind_normalize, bind_model_calls, bind_batch_calls})
    bind(module);
}
