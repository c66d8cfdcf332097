// Whether a call shares or copies, and why.
#include "convert/planner.h"
#include "exchange/ndarray.h"

namespace tw {
namespace {

void add_worded(Decision& decision, nb::handle reason, int64_t nbytes = 0) {
  if (!decision.worded) decision.worded = nb::list();
  nb::borrow<nb::list>(decision.worded).append(reason);
  decision.nbytes += nbytes;
}

uint32_t encoding_for(const DType& dtype, uint32_t refuses) {
  return dtype.sub_byte() && (refuses & kBitPacked) ? uint32_t{kUnpacked} : 0;
}

void require(const Target& target, const DType& dtype, const Integers& shape) {
  if (!target.certain.has(dtype)) target.backend.attr("require")(dtype.object, to_tuple(shape));
}

// Each of these two returns the result's shape, which is a view's if one exists.
Integers reorder(const View& view, nb::handle layout, Decision& decision) {
  if (view.field(kFormat)) view.metadata.attr("require_strided")("reordering the axes");
  const AxisOrder order = axis_order(layout, view.axes.size(), view.field(kLabels));
  if (view.metadata) decision.metadata = or_null(view.metadata.attr("permuted")(to_tuple(order)));
  decision.rearranged = permuted_if_dense(view, order);
  if (!decision.rearranged) decision.reasons |= kLayout, decision.order = order;
  return permuted(view.lengths(), order);
}

Integers reshape(const View& view, nb::handle wanted, Decision& decision) {
  if (view.field(kFormat)) view.metadata.attr("require_strided")("reshaping");
  const Integers shape = resolve_shape(wanted, view.size);
  if (shape == view.lengths()) return shape;
  if (view.metadata)
    decision.metadata = or_null(view.metadata.attr("reshaped")(shape_of(view), to_tuple(shape)));
  decision.rearranged = reshaped(view, shape);
  if (!decision.rearranged) decision.reasons |= kReshape;
  return shape;
}

// Whether the value's own framework can make the result, if that needs no copy.
bool aliases(const Source& source, const Request& request, const Target& target) {
  return source.belongs_to(target) && source.has_alias() && !request.layout;
}

// Only a Tensor can describe planes that lie apart, and a copy of them is dense.
bool stays_a_tensor(const View& view, const Request& request, const Target& target) {
  const DLDevice there = request.device.value_or(view.device);
  return &target == &tensor_target() && request.copy != Request::kAlways &&
         there.device_type == view.device.device_type && there.device_id == view.device.device_id;
}

// The reasons for which the target cannot share the view.
void add_obstacles(const Source& source, const Request& request, const Target& target, Decision& decision) {
  const bool at_home =
      source.belongs_to(target) && (!decision.rearranged || aliases(source, request, target));
  // Handing a value back to its own framework gives nobody a new way to write to it.
  const bool trusted = request.use == Request::kReads || (at_home && request.use != Request::kWrites);
  uint32_t traits = source.view.traits;
  if (decision.rearranged) traits = decision.rearranged->traits | (traits & kOfMemory);
  decision.reasons |= traits & target.refuses & ~(trusted ? kReadOnly : 0u);
  if (source.importer->builds) decision.reasons |= kPythonValues;
  if (!target.has_obstacles) return;
  for (nb::handle reason : target.backend.attr("more_obstacles")(rearranged_view(source, decision)))
    if (!trusted || !nb::object(reason.attr("kind")).equal(nb::str("read_only")))
      add_worded(decision, reason);
}

// For a call that always copies, all that is left to decide is the result's shape, or the overlap.
Decision decide_copy(const View& view, const Request& request, const Target& target) {
  Decision decision;
  decision.action = Decision::kCopy;
  if (request.destination) {
    decision.overlaps = request.transform->mode != Transform::kZeros && overlap(view, *request.destination);
    decision.nbytes = request.destination->nbytes();
    return decision;
  }
  const nb::handle format = field_of(request.metadata, kFormat);
  const Integers shape = format ? read_integers(format.attr("storage_shape"), "shape")
                                : permuted(view.logical_shape(), request.transform->order);
  require(target, *request.dtype, shape);
  decision.result = StridedShape(*request.dtype, shape, encoding_for(*request.dtype, target.refuses));
  decision.metadata = nb::borrow(request.metadata);
  decision.nbytes = decision.result.nbytes();
  return decision;
}

}  // namespace

Decision decide(const Source& source, const Request& request, const Target& target) {
  const View& view = source.view;
  if (request.transform) return decide_copy(view, request, target);

  // What the caller asked for.
  Decision decision;
  decision.metadata = view.metadata;
  Integers shape = request.layout  ? reorder(view, request.layout, decision)
                   : request.shape ? reshape(view, request.shape, decision)
                                   : view.lengths();
  if (decision.rearranged) decision.rearranged_metadata = decision.metadata;
  const DType& dtype = request.dtype ? *request.dtype : *view.dtype;
  if (&dtype != view.dtype) {
    check_cast(*view.dtype, dtype);
    decision.reasons |= kCast;
  }
  if ((view.traits & kScattered) && !stays_a_tensor(view, request, target)) decision.reasons |= kScattered;
  if (decision.metadata && (decision.reasons & (kCast | kScattered))) {
    decision.metadata = or_null(decision.metadata.attr("retyped")(view.dtype->object, dtype.object));
    if (const nb::handle format = field_of(decision.metadata, kFormat))
      shape = read_integers(format.attr("storage_shape"), "shape");
  }
  require(target, dtype, shape);
  if (!on_host(view.device) || !target.holds_host ||
      (request.device && request.device->device_type != kDLCPU))
    decision.move =
        or_null(callback("plan_move", rearranged_view(source, decision),
                         request.device ? device_object(*request.device) : nb::none(),
                         or_none(source.importer->backend), target.backend, dtype.object, to_tuple(shape)));
  const nb::handle move = decision.move;
  const bool forced = request.copy == Request::kAlways;
  const bool may_keep = source.belongs_to(target) && !decision.rearranged && !decision.reasons && !move &&
                        !forced && source.is_plain();
  // Such a value is fit for its own framework, however it lies.
  if (may_keep && (source.copied || target.immutable)) return decision.action = Decision::kKeep, decision;

  // What the target, or the way to another device, cannot take.
  if (move)
    decision.reasons |= rearranged_view(source, decision).traits & nb::cast<uint32_t>(move.attr("refuses"));
  else
    add_obstacles(source, request, target, decision);
  const nb::handle rebuilt =
      view.size && target.rebuilt.size() ? lookup(target.rebuilt, dtype.object) : nullptr;
  // The kernel need not run for copy=True if another step makes new memory already.
  const bool rewrites = decision.copies() || (forced && !move && !rebuilt && !source.needs_filling()) ||
                        (move && is_true(move.attr("by_kernel")));
  if (rewrites || move)
    decision.action = rewrites ? Decision::kCopy : Decision::kMove;
  else if (may_keep || aliases(source, request, target))
    decision.action = may_keep ? Decision::kKeep : Decision::kAlias;

  // Every copy, with the bytes that it writes.
  if (rewrites || move) {
    const uint32_t refuses = move ? nb::cast<uint32_t>(move.attr("holder").attr("refuses")) : target.refuses;
    decision.result = StridedShape(dtype, shape, encoding_for(dtype, refuses));
    if (rewrites) decision.nbytes += decision.result.high;
  }
  if (source.copied) add_worded(decision, source.copied.attr("reason"), storage_of(view.storage).size);
  if (rebuilt) add_worded(decision, rebuilt, view.size * dtype.itemsize());
  if (forced && !(move && is_true(move.attr("reason").attr("asked"))))
    request.why ? add_worded(decision, request.why) : void(decision.reasons |= kCopyTrue);
  if (move) {
    const int64_t carried = is_true(move.attr("comes_first")) ? view.nbytes() : decision.result.high;
    add_worded(decision, move.attr("reason"), is_true(move.attr("by_kernel")) ? 0 : carried);
  }
  if (view.traits & kProducerCopy) decision.reasons |= kProducerCopy, decision.nbytes += view.nbytes();
  if (rewrites && !on_host(view.device))
    callback("require_kernel", device_object(view.device), or_none(move),
             reasons_in_words(source, request, decision));
  return decision;
}

View rearranged_view(const Source& source, const Decision& decision) {
  if (!decision.rearranged) return source.view;
  View view = source.view.with_shape(*decision.rearranged);
  view.metadata = decision.rearranged_metadata;
  return view;
}

nb::object reasons_in_words(const Source& source, const Request& request, const Decision& decision) {
  if (request.transform) return nb::make_tuple(request.why);
  const nb::object reasons = callback("reasons_for", rearranged_view(source, decision), decision.reasons,
                                      or_none(request.dtype ? request.dtype->object : nullptr),
                                      or_none(request.layout), shape_of(decision.result));
  return decision.worded ? reasons + decision.worded : reasons;
}

bool overlap(const View& a, const View& b) {
  if (std::max(a.address + a.low, b.address + b.low) >= std::min(a.address + a.high, b.address + b.high))
    return false;
  if (!on_host(a.device) || !on_host(b.device))
    return a.device.device_type == b.device.device_type && a.device.device_id == b.device.device_id;
  if ((a.traits | b.traits) & (kBitPacked | kScattered)) return true;
  const nb::object numpy = nb::module_::import_("numpy");
  try {
    return is_true(numpy.attr("shares_memory")(to_ndarray(a), to_ndarray(b), nb::arg("max_work") = 10'000));
  } catch (nb::python_error& error) {
    if (!error.matches(numpy.attr("exceptions").attr("TooHardError"))) throw;
    return true;
  }
}

}  // namespace tw
