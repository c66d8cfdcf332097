// The hand-off without a Python frame. Adapters describe their framework with an Importer and an
// Exporter. The fast path only ever shares or declines: copies and errors belong to the planner.
#pragma once

#include <optional>

#include "view.h"

namespace tw {

// How values cross to or from a framework. Python names one by giving numpy.ndarray, a subclass of
// View, a DLPack exchange API capsule, a tuple of steps between a value and a DLPack capsule (each a
// function or an attribute's name), or a function between a value and a View that gives None to decline.
struct Route {
  enum { kNdarray, kView, kExchange, kCapsule, kFunction } kind;
  nb::object given;
  const DLPackExchangeAPI* api = nullptr;

  explicit Route(nb::handle given);
  nb::object pipe(nb::object value) const;
};

struct Exporter {
  Route route;
  uint64_t dtypes = 0;  // a bit for each DType::index
  uint32_t refuses;
  nb::object keeper;  // value -> the object that owns its memory; None: the value itself
  // None, or a Python class and its instances' attributes. An instance is made without running
  // __init__: the first attribute holds what the route gave, and the others None.
  nb::object wrapper;
  // None, or what tells the framework's current CUDA stream: its exchange API, or a function of the
  // device's index.
  nb::object stream;

  Exporter(nb::handle route, nb::iterable dtypes, uint32_t refuses, nb::handle keeper, nb::handle wrapper,
           nb::handle stream);
  bool holds(const DType& dtype) const { return dtypes >> dtype.index & 1; }
  bool fits(const View& view, bool will_not_write) const {
    return holds(*view.dtype) && !(view.traits & refuses & ~(will_not_write ? kReadOnly : 0u));
  }
  bool takes(const View& view, bool will_not_write) const {
    return view.device.device_type == kDLCPU && fits(view, will_not_write);
  }
};

struct Importer {
  Route route;
  nb::object home;                // the same framework's Exporter
  nb::object dtypes[kMaxDTypes];  // what value.dtype must be; None: anything; null: decline
  nb::tuple vetoes;               // value -> true to decline
  nb::tuple complex_vetoes;       // asked of complex values only
  nb::object is_tracked;          // value -> true if even its own framework gets a fresh alias
  nb::object backing;             // the attribute that may name an array whose memory it borrows
  nb::object bounds;              // keeper -> size and keeper -> address, to check the view against
  // keeper -> true if its memory may move, and two functions of the value that end that: a quick one
  // for untracked values of NumPy's own dtypes, and one for any.
  nb::object pin;
  // None, or (value, stream handle) -> whether the framework will keep its CUDA memory for that stream.
  nb::object keeps;

  Importer(nb::handle route, nb::handle home, nb::dict dtypes, nb::tuple vetoes, nb::tuple complex_vetoes,
           nb::handle is_tracked, nb::handle backing, nb::handle bounds, nb::handle pin, nb::handle keeps);
};

// Each of these two gives nothing to decline.
std::optional<View> try_import(nb::handle value);
nb::object share_with(nb::handle value, nb::handle target_name, bool will_not_write);

// `mark` lets the value remember its Storage. Gives null if the route declines.
nb::object export_view(const Exporter& exporter, View&& view, bool mark);

void bind_fast_path(nb::module_& module);

}  // namespace tw
