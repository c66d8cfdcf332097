// A Model's inputs and outputs on their way through the planner.
#include <vector>

#include "convert/planner.h"
#include "exchange/ndarray.h"

using namespace nb::literals;

namespace tw {
namespace {

nb::handle name_field, dtype_field, shape_field;  // of a ValueInfo

// What is wrong with this shape, if anything. `symbols` holds each symbolic dimension's length and the
// input that set it, and gains those that are new.
nb::object misfit(nb::handle info, const Integers& shape, nb::dict symbols, bool check_dims) {
  const nb::object given = nb::getattr(info, shape_field);
  // ONNX Runtime reports a scalar and an unknown rank alike, and runs any shape for both.
  if (!is_true(given)) return {};
  const nb::tuple declared(given);
  if (declared.size() != shape.size())
    return format("has rank {} (shape {}), but the model needs rank {}: {}", shape.size(), to_tuple(shape),
                  declared.size(), info);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const nb::handle wanted = declared[axis];
    if (!PyUnicode_Check(wanted.ptr())) {
      if (!wanted.is_none() && nb::cast<int64_t>(wanted) != shape[axis])
        return format("has shape {}, but axis {} must have length {}: {}", to_tuple(shape), axis, wanted,
                      info);
    } else if (const nb::handle first = lookup(symbols, wanted); !first) {
      symbols[wanted] = nb::make_tuple(shape[axis], nb::getattr(info, name_field));
    } else if (check_dims && nb::cast<int64_t>(first[0]) != shape[axis]) {
      return format(
          "has {0}={1} on axis {2}, but {3!r} has {0}={4}. If the model uses one name for different "
          "lengths, pass check_dims=False to Model.",
          wanted, shape[axis], axis, first[1], first[0]);
    }
  }
  return {};
}

template <typename Step>
auto at_input(nb::handle name, Step step) {
  try {
    return step();
  } catch (nb::python_error& error) {
    rethrow_at(error, format("input {!r}", name));
  }
}

// Hands inputs that declare a dtype to one runner. _native.pyi describes the settings.
struct Feeder {
  Backend receiver;
  DTypeSet as_array;
  bool casts, writes, takes_host_inputs;
  DLDevice device;

  Source checked(nb::handle value, const DType& dtype) const {
    Source source(value, &dtype, casts);
    if (source.view.dtype == &dtype || casts) return source;
    if (!source.importer->builds)
      fail("InputError", "expected {}, got {}. Cast it, or pass cast_inputs=True to Model.", dtype.object,
           source.view.dtype->object);
    // Python numbers have no dtype of their own, so they take the model's if it can hold them.
    if (!is_true(callback("fits", to_ndarray(source.view), dtype.object)))
      fail("InputError", "the Python numbers given do not fit {}", dtype.object);
    return source;
  }

  nb::object feed(Source&& source, const DType& dtype) const {
    Request request;
    request.dtype = &dtype, request.as_array = as_array, request.for_one_call = true;
    request.use = writes ? Request::kWrites : Request::kReads;
    const DLDevice here = source.view.device;
    if (device.device_type == kDLCPU && !on_host(here))
      fail("InputError", "it is on {}, and the model takes this input on the CPU. Move it first.",
           device_object(here));
    if (!on_host(here) || !takes_host_inputs) request.device = device;
    return hand_off(std::move(source), request, *receiver.target);
  }

  // Checks every input before it copies any. `signature.prepare` takes those that declare no dtype, and None.
  nb::dict feed_all(nb::dict values, nb::dict infos, nb::dict symbols, bool check_dims,
                    nb::handle signature) const {
    struct Typed {
      nb::object name, value;
      const DType& dtype;
      Source source;
    };
    std::vector<Typed> typed;
    typed.reserve(values.size());
    nb::dict feeds;
    for (auto [name, value] : values) {
      const nb::handle info = lookup(infos, name);
      const nb::object declared = info ? nb::getattr(info, dtype_field) : nb::none();
      if (declared.is_none() || value.is_none()) {
        signature.attr("prepare")(name, value, feeds, symbols);
        continue;
      }
      const DType& dtype = read_dtype(declared);
      typed.push_back({nb::borrow(name), nb::borrow(value), dtype,
                       at_input(name, [&, value = value] { return checked(value, dtype); })});
      if (const nb::object problem = misfit(info, typed.back().source.view.lengths(), symbols, check_dims))
        fail("InputError", "input {!r} {}", name, problem);
    }
    for (Typed& each : typed)
      feeds[each.name] = at_input(each.name, [&] { return feed(std::move(each.source), each.dtype); });
    return feeds;
  }
};

// A result stays where it is, unless the caller's framework holds nothing there.
nb::object deliver(nb::handle value, nb::handle backend, bool is_implied) {
  Source source(value);
  Backend to(backend);
  const View& view = source.view;
  if (is_implied && to.target->immutable &&
      !is_true(to.target->backend.attr("holds")(view.dtype->object, shape_of(view))))
    to = Backend(nb::str("numpy"));
  Request request;
  if (!on_host(view.device) && !is_true(to.target->backend.attr("reaches")(device_object(view.device))))
    request.device = kCpu;
  return hand_off(std::move(source), request, *to.target);
}

}  // namespace

void bind_model_calls(nb::module_& module) {
  name_field = interned("name"), dtype_field = interned("dtype"), shape_field = interned("shape");
  nb::class_<Feeder>(module, "Feeder")
      .def(
          "__init__",
          [](Feeder* self, nb::handle receiver, nb::handle as_array, bool casts, bool writes,
             bool takes_host_inputs, nb::handle device) {
            new (self) Feeder{Backend(receiver), DTypeSet(as_array), casts, writes,
                              takes_host_inputs, read_device(device)};
          },
          "receiver"_a, "as_array"_a, "casts"_a, "writes"_a = false, "takes_host_inputs"_a = false,
          "device"_a = "cpu")
      .def(
          "feed",
          [](const Feeder& self, nb::handle value, nb::handle dtype) {
            return self.feed(self.checked(value, read_dtype(dtype)), read_dtype(dtype));
          },
          nb::arg().none(), nb::arg())
      .def("feed_all", &Feeder::feed_all);
  module.def("misfit", [](nb::handle info, nb::handle shape, nb::dict symbols, bool check_dims) {
    return or_none(misfit(info, read_integers(shape, "shape"), symbols, check_dims));
  });
  module.def("deliver", deliver, nb::arg().none(), nb::arg(), nb::arg());
}

}  // namespace tw
