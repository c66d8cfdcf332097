// The one route that every call takes:
//
//   value --Source--> view --decide(Request, Target)--> Decision --execute--> view --export_view--> value
//
// A caller only fills a Request in. Nothing is cached between calls.
#pragma once

#include "convert/copy_loops.h"
#include "exchange/importer.h"

namespace tw {

struct Request {
  const DType* dtype = nullptr;
  std::optional<DLDevice> device;
  nb::handle layout, shape;  // as the caller wrote them; at most one
  enum { kIfNeeded, kNever, kAlways } copy = kIfNeeded;
  nb::handle why;  // null, or a Reason that words a copy which was asked for

  enum {
    kUnknown,
    kReads,   // will_not_write=True: read-only memory may be shared
    kWrites,  // read-only memory is copied even for its own framework
  } use = kUnknown;
  bool for_one_call = false;  // a model's input: nothing keeps the result
  DTypeSet as_array;          // on the host, these dtypes come as NumPy arrays that the target could share

  // Set by the calls that always copy: normalize, and Tensor's astype, clone, copy_to and their kin.
  const Transform* transform = nullptr;
  const View* destination = nullptr;  // null for new, dense memory
  nb::handle metadata;                // of that new memory
};

// What a copy can be for, beside the source's traits. core/copy/reasons.py has the words.
enum Cause : uint32_t {
  kCast = 1 << 16,
  kLayout = 1 << 17,
  kReshape = 1 << 18,
  kPythonValues = 1 << 19,
  kCopyTrue = 1 << 20,
};

struct Decision {
  enum {
    kKeep,   // the value is its own result
    kAlias,  // its framework makes a view of it
    kShare,  // a new value on the source's memory
    kCopy,   // the kernel writes the result
    kMove,   // the elements go to another device as they are
  } action = kShare;
  uint32_t reasons = 0;  // Traits and Causes
  nb::object worded;     // null, or a list of further Reasons, which came in words
  int64_t nbytes = 0;    // written, by all copies together

  std::optional<StridedShape> rearranged;  // the source after a reshape or reordering that needs no copy
  nb::object rearranged_metadata;
  StridedShape result;    // for kCopy: the memory to allocate
  nb::object metadata;    // the result's
  AxisOrder order;        // for kCopy: the reordering left to the kernel
  bool overlaps = false;  // the source shares memory with the destination
  nb::object move;        // null, or a PlannedMove of core/devices/moves.py

  bool copies() const { return reasons || worded; }
};

// Changes nothing, and reads no tensor's data. It raises if the request cannot be met.
Decision decide(const Source& source, const Request& request, const Target& target);
// The source's view, as `decide` rearranged it.
View rearranged_view(const Source& source, const Decision& decision);
// The decision's reasons as a list of Reasons.
nb::object reasons_in_words(const Source& source, const Request& request, const Decision& decision);

// `decide`, on a source that holds its memory whenever the decision depends on that or will touch it.
// The only data that it reads are bools that would be shared.
Decision plan(Source& source, const Request& request, const Target& target);
// Gives the target's value, or None for a copy into a destination.
nb::object execute(Source& source, const Request& request, const Target& target, const Decision& decision);

inline nb::object hand_off(Source&& source, const Request& request, const Target& target) {
  return execute(source, request, target, plan(source, request, target));
}

// For a caller that reads the view itself: holds it and fills it, which counts as a copy.
void load(Source& source);
// The memory of any framework's tensor. It raises unless each element can be written on its own.
View writable(nb::handle value);
// False only if no element of one shares a byte with an element of the other.
bool overlap(const View& a, const View& b);
// The same stored elements and metadata on dense memory, beside the view. It is not traced.
View dense_copy(const View& view);
// New memory on the device that holds copies of `like`.
View allocate_like(const View& like, const StridedShape& shape, bool zeroed);

// The context variable with the open no_copies and trace_copies blocks, for core/copy/tracing.py.
inline nb::handle copy_scopes;

// Each of these adds the calls of one file to the module.
void bind_verbs(nb::module_& module);
void bind_tensor_calls(nb::module_& module);
void bind_normalize(nb::module_& module);
void bind_model_calls(nb::module_& module);
void bind_batch_calls(nb::module_& module);

}  // namespace tw
