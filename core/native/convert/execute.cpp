// Carries a decision out. Whatever lies on a device is left to core/devices/.
#include "convert/planner.h"
#include "exchange/ndarray.h"

namespace tw {
namespace {

bool is_watched() {
  PyObject* scopes = nullptr;
  if (PyContextVar_Get(copy_scopes.ptr(), nullptr, &scopes) < 0) throw nb::python_error();
  return scopes && is_true(nb::steal(scopes));
}

// A result's memory, and the target's value if the target allocated it.
struct Result {
  View view;
  nb::object value;

  static Result of(nb::handle pair) { return {nb::cast<const View&>(pair[1]), or_null(nb::object(pair[0]))}; }
};

// `allocator` may allocate it itself. `where` is null for the device that holds copies of `like`.
Result allocate(const View& like, const StridedShape& shape, bool zeroed, const Target* allocator,
                nb::handle where) {
  if (on_host(like.device) && !where && !(allocator && allocator->allocates_on_host))
    return {allocate_view(shape, zeroed)};
  return Result::of(callback("allocate", shape, like, or_none(where),
                             or_none(allocator ? allocator->backend : nullptr), zeroed));
}

void run_kernel(const View& source, const View& destination, const Transform& transform) {
  if (on_host(source.device) && on_host(destination.device))
    copy_on_host(source, destination, transform);
  else
    callback("copy_on_device", source, destination, transform);
}

void copy_into(View source, const Request& request, const Decision& decision) {
  if (decision.overlaps) {
    source = dense_copy(source);
    if (is_watched()) callback("record_overlap", source.nbytes());
  }
  mark_written(*request.destination);
  run_kernel(source, *request.destination, *request.transform);
}

// New memory with the source's elements, as the decision says.
Result copy(const View& source, const Request& request, const Decision& decision, const Target* allocator,
            nb::handle where) {
  Result result = allocate(source, decision.result, false, allocator, where);
  result.view.metadata = decision.metadata;
  if (request.transform) {
    run_kernel(source, result.view, *request.transform);
  } else if (decision.reasons & kReshape) {  // the same dense memory, seen in the source's shape
    const StridedShape& shape = decision.result;
    run_kernel(source, result.view.with_shape({*shape.dtype, source.lengths(), shape.traits & kEncodings}),
               {Transform::kStorage});
  } else {
    run_kernel(
        source, result.view,
        {decision.reasons & (kCast | kScattered) ? Transform::kValues : Transform::kStorage, decision.order});
  }
  return result;
}

// The kernel runs before the move, after it, or in its place.
Result copy_and_move(const Source& source, View view, const Request& request, const Target& target,
                     const Decision& decision) {
  const nb::handle move = decision.move;
  const bool rewrites = decision.action == Decision::kCopy;
  if (is_true(move.attr("by_kernel")))
    return copy(view, request, decision, &target, nb::object(move.attr("route").attr("device")));
  if (is_true(move.attr("comes_first"))) {
    const bool untouched = !decision.rearranged && !source.copied;
    Result moved =
        Result::of(move.attr("route").attr("carry")(view, or_none(untouched ? source.value : nullptr)));
    return rewrites ? copy(moved.view, request, decision, &target, {}) : moved;
  }
  if (rewrites) view = copy(view, request, decision, nullptr, {}).view;
  return Result::of(move.attr("route").attr("carry")(view, nb::none(), target.backend));
}

nb::object make_result(Source& source, const Request& request, const Target& target,
                       const Decision& decision) {
  const bool writes = request.use != Request::kReads;
  if (decision.action == Decision::kKeep) {
    if (!on_host(source.view.device)) target.backend.attr("admit")(source.view, writes);
    return nb::borrow(source.value);
  }
  if (decision.action == Decision::kAlias) return source.alias(decision.rearranged);
  source.fill();
  if (request.destination) return copy_into(source.view, request, decision), nb::none();
  if (decision.action == Decision::kShare && !request.for_one_call) source.freeze_storage();
  if (decision.action == Decision::kShare && target.exporter && target.exporter->route.kind == Route::kView)
    source.remember_origin();
  if (decision.rearranged) source.view = rearranged_view(source, decision);
  const bool as_array = request.as_array.has(request.dtype ? *request.dtype : *source.view.dtype);
  const auto to_value = [&](View& view) {
    return as_array && on_host(view.device) ? to_ndarray(view) : export_view(target, std::move(view), writes);
  };
  if (decision.action == Decision::kShare) return to_value(source.view);
  Result result = decision.move ? copy_and_move(source, source.view, request, target, decision)
                                : copy(source.view, request, decision, as_array ? nullptr : &target, {});
  if (target.has_obstacles && !result.value) target.backend.attr("check_copy")(result.view);
  return result.value ? result.value : to_value(result.view);
}

// Whether bools may reach, as they are, a consumer that relies on bytes of 0 or 1.
bool may_share_bools(const Source& source, const Request& request, const Target& target) {
  const DType& dtype = *source.view.dtype;
  if (dtype.kind != kernel::kBool || (request.dtype && request.dtype != &dtype) || request.transform)
    return false;
  if (source.needs_filling()) return false;
  if (request.device && request.device->device_type != kDLCPU) return true;
  return (target.refuses & kLooseBools) && (request.for_one_call || !source.belongs_to(target));
}

}  // namespace

Decision plan(Source& source, const Request& request, const Target& target) {
  // Only a held view knows whether it came from read-only memory of ours, and only that can go to Python.
  const bool stays_on_host = request.device.value_or(kCpu).device_type == kDLCPU;
  if (!source.belongs_to(target) || !source.has_alias() || request.layout || !stays_on_host ||
      request.use == Request::kWrites)
    source.hold();
  if (may_share_bools(source, request, target)) {
    source.hold();
    if (has_loose_bools(source.view)) source.view.traits |= kLooseBools;
  }
  Decision decision = decide(source, request, target);
  // Memory that is still to be filled can as well be dense, which may save the second copy.
  if (decision.action == Decision::kCopy && (source.view.traits & kNotDense) && source.needs_filling()) {
    const View& view = source.view;
    source.view = view.with_shape({*view.dtype, view.lengths(), view.traits & kEncodings});
    decision = decide(source, request, target);
  }
  if (decision.action != Decision::kKeep && decision.action != Decision::kAlias)
    source.hold();
  else if (request.shape || (request.dtype && !request.for_one_call))
    source.refuse_if_traced();
  return decision;
}

nb::object execute(Source& source, const Request& request, const Target& target, const Decision& decision) {
  const bool copies = request.transform ? request.why.is_valid() : decision.copies();
  if (!copies || (request.copy != Request::kNever && !is_watched()))
    return make_result(source, request, target, decision);
  const nb::object reasons = reasons_in_words(source, request, decision);
  if (!request.transform)
    callback("check", target.backend.attr("name"), reasons, decision.nbytes, request.copy == Request::kNever,
             request.use == Request::kUnknown);
  nb::object result = make_result(source, request, target, decision);
  callback("record", reasons, decision.nbytes);
  return result;
}

void load(Source& source) {
  source.hold();
  if (!source.copied) return;
  const nb::object reasons = nb::make_tuple(source.copied.attr("reason"));
  const int64_t nbytes = storage_of(source.view.storage).size;
  callback("check", "tensorway", reasons, nbytes);
  source.fill();
  source.copied.reset();
  callback("record", reasons, nbytes);
}

View writable(nb::handle value) {
  if (is_numpy_scalar(value) || !(PyBytes_Check(value.ptr()) || PyByteArray_Check(value.ptr()) ||
                                  is_tensor(value, *HeldImporter(value))))
    fail("ArgumentError", "a {} is not a tensor that can be written to", callback("type_name", value));
  Source source(value);
  source.hold();
  const View& view = source.view;
  const auto refuse = [](auto cause) { fail("ArgumentError", "cannot write to the tensor: {}", cause); };
  if (source.copied) refuse(nb::object(source.copied.attr("reason")));
  if (view.traits & kReadOnly) refuse("it is read-only");
  if (const uint32_t unwritable = view.traits & (kProducerCopy | (kEncodings & ~kUnpacked)))
    refuse(nb::str("; ").attr("join")(callback("reasons_for", view, unwritable)));
  if (view.may_overlap()) refuse("its elements may overlap in memory, as in a broadcast view");
  if (source.importer->target && source.importer->target->hears_writes)
    source.view.origin = nb::borrow(value);
  return std::move(source.view);
}

View dense_copy(const View& view) {
  const bool scattered = view.traits & kScattered;
  const nb::handle dtype = view.dtype->object;
  const nb::object metadata = scattered ? view.metadata.attr("retyped")(dtype, dtype) : view.metadata;
  const Integers shape =
      scattered ? read_integers(field_of(metadata, kFormat).attr("storage_shape"), "shape") : view.lengths();
  View dense = allocate_like(view, StridedShape(*view.dtype, shape), false);
  dense.metadata = metadata;
  run_kernel(view, dense, {scattered ? Transform::kCodes : Transform::kStorage});
  return dense;
}

View allocate_like(const View& like, const StridedShape& shape, bool zeroed) {
  return allocate(like, shape, zeroed, nullptr, {}).view;
}

}  // namespace tw
