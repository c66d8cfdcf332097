// What Tensor's methods ask of the planner, and Tensor's DLPack exchange API.
#include "convert/planner.h"
#include "exchange/dlpack.h"

namespace tw {
namespace {

// `destination` is a copy, since another thread may close its Tensor while the kernel runs.
void copy_into(nb::handle source, View destination, const Transform& transform, nb::handle why) {
  Request request;
  request.transform = &transform;
  request.destination = &destination.live();
  if (!why.is_none()) request.why = why;
  hand_off(Source(source), request, tensor_target());
}

nb::object copy_as(nb::handle source, nb::handle dtype, nb::handle metadata, const Transform& transform,
                   nb::handle why) {
  Request request;
  request.transform = &transform;
  request.dtype = &read_dtype(dtype);
  if (!metadata.is_none()) request.metadata = metadata;
  if (!why.is_none()) request.why = why;
  return hand_off(Source(source), request, tensor_target());
}

// For memory that is given out unwritten. No stale bytes may leave in gaps, nor pass for loose bools.
bool must_start_zeroed(const StridedShape& shape) {
  return shape.mem_size() != static_cast<uint64_t>(shape.nbytes()) || shape.dtype->kind == kernel::kBool;
}

nb::object empty_like(View like) {
  // A broadcast's strides could not be written to, and an import may have any stride on an axis of length 1.
  const bool senseless =
      like.live().may_overlap() || (!(like.traits & kNotDense) && !like.info &&
                                    like.mem_size() > static_cast<uint64_t>(storage_of(like.storage).size));
  StridedShape shape = senseless ? StridedShape(*like.dtype, like.lengths()) : StridedShape(like);
  shape.traits &= ~(kReadOnly | kUnaligned);
  View view = allocate_like(like, shape, like.field(kFormat) || must_start_zeroed(shape));
  view.metadata = like.metadata;
  if (!senseless) view.info = like.info;
  return to_tensor(std::move(view));
}

nb::object empty(nb::handle lengths, nb::handle dtype, nb::handle device, bool zeroed) {
  const Integers given = read_integers(lengths, "shape");
  const StridedShape shape(read_dtype(dtype), given);
  const DLDevice where = read_device(device);
  zeroed |= must_start_zeroed(shape);
  if (where.device_type == kDLCPU) return to_tensor(allocate_view(shape, zeroed));
  return to_tensor(nb::cast<const View&>(
      callback("allocate", shape, nb::none(), device_object(where), nb::none(), zeroed)[1]));
}

// The exchange API. Tensors have no current stream, so it names the default one, and orders that one.

int export_tensor(void* tensor, DLManagedTensorVersioned** out) {
  const auto body = [&] {
    Source source(static_cast<PyObject*>(tensor));
    const nb::object original = source.view.storage;
    const View view = nb::cast<const View&>(
        hand_off(std::move(source), {}, *Backend(callbacks.attr("DLPACK_CONSUMER")).target));
    if (!on_host(view.device)) callback("lend_to_consumer", view, nb::none());
    *out = to_managed(view, dlpack_flags(view, !view.storage.is(original)));
  };
  return succeeds(body) ? 0 : -1;
}

int import_tensor(DLManagedTensorVersioned* managed, void** out) {
  const auto body = [&] {
    nb::object view = box<View>(View::type, from_managed(managed, {}));
    if (!on_host(nb::cast<const View&>(view).device)) view = callback("on_stream", view, nb::none());
    *out = hand_off(Source(view), {}, tensor_target()).release().ptr();
  };
  return succeeds(body) ? 0 : -1;
}

// This one may be called without the GIL.
int allocate_tensor(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                    void (*set_error)(void*, const char*, const char*)) {
  const nb::gil_scoped_acquire locked;
  const auto body = [&] {
    const DType* dtype = find_dtype(prototype->dtype.code, prototype->dtype.bits);
    if (!dtype || prototype->dtype.lanes != 1) fail("UnsupportedError", "tensorway has no such DLPack dtype");
    nb::list shape;
    for (int i = 0; i < prototype->ndim; ++i) shape.append(prototype->shape[i]);
    if (export_tensor(empty(shape, dtype->object, device_object(prototype->device), false).ptr(), out))
      throw nb::python_error();
  };
  if (succeeds(body)) return 0;
  const nb::python_error error;
  set_error(context, error.matches(PyExc_MemoryError) ? "MemoryError" : "ValueError",
            nb::str(error.value()).c_str());
  return -1;
}

int default_stream(DLDeviceType, int32_t, void** stream) { return *stream = nullptr, 0; }

// It offers no borrowed DLTensor, whose strides would have to count elements.
DLPackExchangeAPI exchange_table = {{{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, nullptr},
                                    allocate_tensor,
                                    export_tensor,
                                    import_tensor,
                                    nullptr,
                                    default_stream};

}  // namespace

void bind_tensor_calls(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("copy_into", copy_into, any, any, any, any);
  module.def("copy_as", copy_as, any, any, any, any, any);
  module.def("empty", empty, any, any, any, any);
  module.def("empty_like", empty_like);
  module.def("dense_copy", [](View view) { return dense_copy(view.live()); });
  module.def("writable", writable, any);
  module.def("overlap", [](const View& a, const View& b) { return overlap(a.live(), b.live()); });
  module.attr("EXCHANGE_API") = own(PyCapsule_New(&exchange_table, kExchangeApiName, nullptr));
}

}  // namespace tw
