// Joins requests into a padded batch, and cuts a batch's outputs into each request's part.
#include <cstring>
#include <vector>

#include "convert/planner.h"
#include "exchange/ndarray.h"

using namespace nb::literals;

namespace tw {
namespace {

// Up to these bytes, filling a whole batch first is quicker than filling each request's padding.
constexpr int64_t kFillWhole = 1 << 18;

nb::handle name_field, numpy_name;

using Counts = SmallVector<int64_t, 32>;

nb::object tuple_of(const int64_t* first, size_t count) {
  nb::object tuple = own(PyTuple_New(count));
  for (size_t i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(first[i]).release().ptr());
  return tuple;
}

// Raises an InputError about one request. The caller knows the input's name, and words the place.
template <typename... Arguments>
[[noreturn, gnu::cold]] void refuse(size_t index, const char* pattern, Arguments... arguments) {
  const nb::object error = error_class("InputError")(format(pattern, arguments...));
  error.attr("index") = index;
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

// Dense memory as NumPy holds it, from `allocate(shape, dtype)` unless that is None.
View new_view(const DType& dtype, const Integers& shape, nb::handle allocate) {
  const StridedShape dense(dtype, shape, dtype.sub_byte() ? kUnpacked : 0);
  if (allocate.is_none()) return allocate_view(dense, false);
  if (dtype.sub_byte())
    fail("ArgumentError", "a batch of sub-byte elements cannot be built in a pool. Call pool.put on it.");
  return nb::cast<const View&>(allocate(to_tuple(shape), dtype.object)).live();
}

// Writes the one element of `filler`, or zero bytes if that is null, all over the view.
void fill(const View& view, const View* filler) {
  if (!view.size) return;
  if (!filler && !(view.traits & kNotDense))
    return void(std::memset(reinterpret_cast<void*>(view.address), 0, view.high));
  alignas(16) static constexpr uint8_t kZero[16] = {};
  View repeated = view;
  repeated.address = filler ? filler->address : reinterpret_cast<uintptr_t>(kZero);
  for (Axis& axis : repeated.axes) axis.stride = 0;
  repeated.settle(true);
  copy_on_host(repeated, view, {Transform::kStorage});
}

// Where each request lies in a batch. _native.pyi describes the fields.
struct Placement {
  Counts rows, lengths;  // the lengths of request 0 on each of `axes`, then those of request 1, and so on
  Integers padded, axes;
  bool left, stacked;
  nb::object frameworks;
  int64_t total = 0;  // of the rows

  void count_rows() {
    for (const int64_t each : rows)
      if (each < 0 || each > kMaxBytes || (total += each) > kMaxBytes)
        fail("ArgumentError", "a batch has from 0 to 2**59 rows");
  }
  int64_t length(size_t request, size_t at) const { return lengths[request * axes.size() + at]; }
  int64_t start(size_t request, size_t at) const { return left ? padded[at] - length(request, at) : 0; }

  // Calls visit(request, part) with each request's view of the batch, which is not yet measured.
  template <typename Visit>
  void each_part(const View& batch, bool trim, Visit visit) const {
    View part = batch;
    part.axes.resize(batch.axes.size() - stacked);
    std::copy(batch.axes.begin() + stacked, batch.axes.end(), part.axes.begin());
    int64_t row = 0;
    for (size_t request = 0; request < rows.size(); row += rows[request++]) {
      part.address = batch.address + row * batch.axes[0].stride;
      part.traits = batch.traits & kEncodings;
      if (!stacked) part.axes[0].length = rows[request];
      for (size_t at = 0; trim && at < axes.size(); ++at) {
        part.axes[axes[at] - stacked].length = length(request, at);
        part.address += start(request, at) * batch.axes[axes[at]].stride;
      }
      visit(request, part);
    }
  }

  void check_output(const Integers& shape, bool trim) const {
    if (shape.empty() || shape[0] != total)
      fail("InputError", "it has shape {}, but the batch has {} rows", to_tuple(shape), total);
    for (size_t at = 0; trim && at < axes.size(); ++at)
      if (static_cast<size_t>(axes[at]) >= shape.size() || shape[axes[at]] != padded[at])
        fail("InputError",
             "cannot trim the shape {}: the batch has the lengths {} on the axes {}. Pass trim= the names of "
             "the outputs that do.",
             to_tuple(shape), to_tuple(padded), to_tuple(axes));
  }

  nb::list cut(nb::handle array, bool trim) const {
    const View batch = from_ndarray(array);
    if (batch.traits & kByteSwapped) fail("ArgumentError", "the array must have this machine's byte order");
    check_output(batch.lengths(), trim);
    nb::list parts;
    each_part(batch, trim, [&](size_t, const View& part) { parts.append(to_ndarray(part)); });
    return parts;
  }

  nb::list indices(nb::handle shape, bool trim) const {
    check_output(read_integers(shape, "shape"), trim);
    nb::list found;
    int64_t row = 0;
    for (size_t request = 0; request < rows.size(); row += rows[request++]) {
      nb::list index;
      index.append(stacked ? nb::object(nb::int_(row)) : nb::slice(row, row + rows[request]));
      for (size_t at = 0; trim && at < axes.size(); ++at) {
        while (index.size() < static_cast<size_t>(axes[at])) index.append(nb::slice());
        index.append(nb::slice(start(request, at), start(request, at) + length(request, at)));
      }
      found.append(nb::tuple(index));
    }
    return found;
  }

  void mark(uint8_t* first, const Axis* axis, size_t request, size_t at) const {
    if (at == axes.size()) return void(*first = 1);
    first += start(request, at) * axis->stride;
    if (at + 1 == axes.size()) return void(std::memset(first, 1, length(request, at)));
    for (int64_t i = 0; i < length(request, at); ++i)
      mark(first + i * axis->stride, axis + 1, request, at + 1);
  }

  nb::object mask(nb::handle spelling, nb::handle allocate) const {
    Integers shape;
    shape.push_back(total);
    for (const int64_t each : padded) shape.push_back(each);
    const DType &dtype = read_dtype(spelling), &bools = *find_dtype(kDLBool, 8);
    const View result = new_view(dtype, shape, allocate);
    if (!result.size) return to_ndarray(result);
    const View flags = &dtype == &bools ? result : new_view(bools, shape, nb::none());
    fill(flags, nullptr);
    auto* row = reinterpret_cast<uint8_t*>(flags.address);
    for (size_t request = 0; request < rows.size(); ++request)
      for (int64_t i = 0; i < rows[request]; ++i, row += flags.axes[0].stride)
        mark(row, flags.axes.begin() + 1, request, 0);
    if (&dtype != &bools) copy_on_host(flags, result, {});
    return to_ndarray(result);
  }
};

void init_placement(Placement* self, nb::handle rows, nb::handle lengths, nb::handle padded, nb::handle axes,
                    bool left, bool stacked, nb::object frameworks) {
  Placement where{{},   {},      read_integers(padded, "shape"), read_integers(axes, "list of axes"),
                  left, stacked, std::move(frameworks)};
  for (nb::handle each : rows) where.rows.push_back(nb::cast<int64_t>(each));
  for (nb::handle own : lengths)
    for (nb::handle each : own) where.lengths.push_back(nb::cast<int64_t>(each));
  where.count_rows();
  const size_t count = where.axes.size();
  bool fits = where.padded.size() == count && where.lengths.size() == count * where.rows.size();
  for (size_t at = 0; fits && at < count; ++at) fits = where.axes[at] > (at ? where.axes[at - 1] : 0);
  for (size_t i = 0; fits && i < where.lengths.size(); ++i)
    fits = where.lengths[i] >= 0 && where.lengths[i] <= where.padded[i % count];
  for (const int64_t each : where.rows) fits &= !stacked || each == 1;
  if (!fits) fail("ArgumentError", "the rows, lengths and axes describe no batch");
  new (self) Placement(std::move(where));
}

// One input's tensor in each request. All are on the host, and have one dtype.
struct Column {
  std::vector<View> parts;
  nb::object strings = nb::none();

  // A request's length on an axis of the batch.
  int64_t length(size_t request, size_t axis, bool stacked) const {
    return stacked && !axis ? 1 : parts[request].axes[axis - stacked].length;
  }

  Placement measure(const Integers& axes, bool stacked) const {
    const size_t rank = parts[0].axes.size();
    for (size_t request = 0; request < parts.size(); ++request)
      if (parts[request].axes.size() != rank)
        refuse(request, "has rank {}, but request 0 has {}", parts[request].axes.size(), rank);
    if (const size_t last = axes.empty() ? 0 : axes.back(); last >= rank + stacked)
      refuse(0, "has no axis {} in the batch: its shape is {}", last, shape_of(parts[0]));
    Placement where;
    for (size_t request = 0; request < parts.size(); ++request) {
      where.rows.push_back(length(request, 0, stacked));
      size_t at = 0;
      for (size_t axis = 1; axis < rank + stacked; ++axis) {
        if (at < axes.size() && static_cast<size_t>(axes[at]) == axis)
          ++at, where.lengths.push_back(length(request, axis, stacked));
        else if (length(request, axis, stacked) != length(0, axis, stacked))
          refuse(
              request,
              "has shape {} and request 0 has {}, but the batch's axis {} is not padded. axis= and ragged= "
              "say what is; stack=True is for requests without an axis of rows.",
              shape_of(parts[request]), shape_of(parts[0]), axis);
      }
      if (at < axes.size()) fail("ArgumentError", "the axes must rise from 1");
    }
    where.axes = axes, where.stacked = stacked;
    return where;
  }

  static bool same(const Counts& a, const Counts& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

  nb::object place(nb::handle axes, bool stacked, bool left, int64_t step, nb::object frameworks,
                   nb::list known) const {
    Placement where = measure(read_integers(axes, "list of axes"), stacked);
    for (nb::handle each : known) {
      const Placement& other = nb::cast<const Placement&>(each);
      for (size_t request = 0; request < std::min(parts.size(), other.rows.size()); ++request)
        if (where.rows[request] != other.rows[request])
          refuse(request, "has {} rows, but another of its inputs has {}", where.rows[request],
                 other.rows[request]);
      if (where.axes == other.axes && same(where.lengths, other.lengths)) return nb::borrow(each);
    }
    if (step < 1) fail("ArgumentError", "multiple_of must be 1 or more");
    where.count_rows();
    where.left = left, where.frameworks = std::move(frameworks);
    for (size_t at = 0; at < where.axes.size(); ++at) {
      int64_t longest = 0;
      for (size_t request = 0; request < parts.size(); ++request)
        longest = std::max(longest, where.length(request, at));
      where.padded.push_back(longest ? ((longest - 1) / step + 1) * step : 0);
    }
    nb::object made = nb::cast(std::move(where));
    known.append(made);
    return made;
  }

  nb::object join(const Placement& where, nb::handle given_filler, nb::handle allocate) const {
    const Placement own = measure(where.axes, where.stacked);
    std::optional<View> filler;
    if (!given_filler.is_none()) filler = from_ndarray(given_filler);
    if (!same(own.rows, where.rows) || !same(own.lengths, where.lengths) ||
        (filler && (filler->dtype != parts[0].dtype || filler->size != 1)))
      fail("ArgumentError", "the placement or the filler is another column's");
    Integers shape;
    shape.push_back(where.total);
    for (size_t axis = !where.stacked; axis < parts[0].axes.size(); ++axis)
      shape.push_back(parts[0].axes[axis].length);
    for (size_t at = 0; at < where.axes.size(); ++at) shape[where.axes[at]] = where.padded[at];
    const View batch = new_view(*parts[0].dtype, shape, allocate);
    const View* const padding = filler ? &*filler : nullptr;
    if (batch.high > kFillWhole)
      pad_each(where, batch, padding);
    else if (!where.axes.empty())
      fill(batch, padding);
    where.each_part(batch, true, [&](size_t request, View& part) {
      part.measure(true);
      if (part.size) copy_on_host(parts[request], part, {Transform::kStorage});
    });
    return to_ndarray(batch);
  }

  static void pad_each(const Placement& where, const View& batch, const View* filler) {
    where.each_part(batch, false, [&](size_t request, View rest) {
      for (size_t at = 0; at < where.axes.size(); ++at) {
        const size_t axis = where.axes[at] - where.stacked;
        const int64_t length = where.length(request, at), stride = rest.axes[axis].stride;
        View border = rest;
        border.axes[axis].length -= length;
        border.address += where.left ? 0 : length * stride;
        border.measure(true);
        fill(border, filler);
        rest.axes[axis].length = length;
        rest.address += where.start(request, at) * stride;
      }
    });
  }
};

nb::object read_column(nb::list values) {
  Column column;
  column.parts.reserve(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const nb::object value = values[i];
    HeldImporter importer(value);
    if (!importer->target) return nb::none();
    try {
      Source source(value, std::move(importer), nullptr);
      const View& view = source.view;
      if (source.copied || view.metadata || (view.traits & kProducerCopy) || !on_host(view.device) ||
          (i && view.dtype != column.parts[0].dtype))
        return nb::none();
      source.hold();
      column.parts.push_back(std::move(source.view));
    } catch (nb::python_error& error) {
      if (!error.matches(error_class("TensorwayError"))) throw;
      return nb::none();
    }
  }
  return column.parts.empty() ? nb::none() : nb::cast(std::move(column));
}

nb::list frameworks_of(nb::dict columns, size_t count) {
  nb::list names;
  nb::object last, name;
  for (size_t request = 0; request < count; ++request) {
    nb::object backend;
    for (auto [path, values] : columns)
      if ((backend = HeldImporter(nb::object(values[request]))->backend)) break;
    if (!name || !backend.is(last))
      name = backend ? nb::getattr(backend, name_field) : nb::borrow(numpy_name);
    last = std::move(backend);
    names.append(name);
  }
  return names;
}

}  // namespace

void bind_batch_calls(nb::module_& module) {
  name_field = interned("name"), numpy_name = interned("numpy");
  nb::class_<Placement>(module, "Placement")
      .def("__init__", init_placement, "rows"_a, "lengths"_a, "padded"_a, "axes"_a, "left"_a, "stacked"_a,
           "frameworks"_a)
      .def_prop_ro("rows", [](const Placement& self) { return tuple_of(self.rows.data(), self.rows.size()); })
      .def_prop_ro("lengths",
                   [](const Placement& self) {
                     nb::list each;
                     for (size_t i = 0; i < self.rows.size(); ++i)
                       each.append(tuple_of(self.lengths.data() + i * self.axes.size(), self.axes.size()));
                     return nb::tuple(each);
                   })
      .def_prop_ro("padded", [](const Placement& self) { return to_tuple(self.padded); })
      .def_prop_ro("axes", [](const Placement& self) { return to_tuple(self.axes); })
      .def_ro("left", &Placement::left)
      .def_ro("stacked", &Placement::stacked)
      .def_ro("frameworks", &Placement::frameworks)
      .def("cut", &Placement::cut)
      .def("indices", &Placement::indices)
      .def("mask", &Placement::mask, nb::arg(), nb::arg().none());
  nb::class_<Column>(module, "Column")
      .def_prop_ro("rank", [](const Column& self) { return self.parts[0].axes.size(); })
      .def_prop_ro("dtype", [](const Column& self) { return self.parts[0].dtype->object; })
      .def_rw("strings", &Column::strings)
      .def("place", &Column::place)
      .def("join", &Column::join, nb::arg(), nb::arg().none(), nb::arg().none());
  module.def("read_column", read_column);
  module.def("frameworks_of", frameworks_of);
}

}  // namespace tw
