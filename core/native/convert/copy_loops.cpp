#include "convert/copy_loops.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <numeric>

#include "kernel/run.h"
#include "kernel/threads.h"

namespace tw {
namespace {

using namespace kernel;

// Below this many elements, taking the GIL back can cost more than the copy.
constexpr int64_t kReleaseGilFrom = 1 << 16;

const Loops* current_loops = nullptr;

// One axis of a region. Steps count bytes, or elements where those are bit-packed.
struct Extent {
  int64_t start, stop;
  int64_t outer, block = 1, inner = 0;

  int64_t at(int64_t index) const {
    return block == 1 ? index * outer : index / block * outer + index % block * inner;
  }
};

// Where a tensor's elements lie: see core/types/formats/regions.py. A strided tensor is one region.
struct Regions {
  SmallVector<Extent, 6> extents;  // region after region
  Integers offsets;

  size_t rank() const { return extents.size() / offsets.size(); }

  void add_strided(const View& view) {
    const bool paired = view.traits & kPaired;
    for (const Axis& axis : view.axes) extents.push_back({0, axis.length, axis.stride * (paired ? 2 : 1)});
    if (paired) extents.back().block = 2, extents.back().inner = 1;
    offsets.push_back(0);
  }

  void add(nb::handle regions) {
    for (nb::handle region : regions) {
      const Integers start = read_integers(region[0], "start"), stop = read_integers(region[1], "stop");
      for (size_t i = 0; i < start.size(); ++i) {
        const Integers axis = read_integers(region[2][i], "step");
        extents.push_back({start[i], stop[i], axis[0], axis[1], axis[2]});
      }
      offsets.push_back(nb::cast<int64_t>(region[3]));
    }
  }
};

// The steps of a view's axes, as a format takes them.
nb::object steps_of(const View& view) {
  Integers steps;
  for (const Axis& axis : view.axes) steps.push_back(axis.stride);
  return to_tuple(steps);
}

using NestFunction = std::function<void(const Nest& nest, bool writes_zeros)>;

class CopyLoops {
 public:
  SmallVector<Affine, kMaxAffines> affines;

  CopyLoops(const View& source, const View& destination, const Transform& transform)
      : source_(source), destination_(destination), transform_(transform) {
    const bool formats = transform.mode != Transform::kStorage;
    const nb::handle from = formats ? source.field(kFormat) : nullptr;
    const nb::handle to = formats ? destination.field(kFormat) : nullptr;
    if ((!from && (source.traits & kScattered)) || (!to && (destination.traits & kScattered)))
      fail("UnsupportedError", "the frames' planes lie apart, so they have no storage to copy as a whole");
    to ? to_.add(to.attr("regions")(steps_of(destination))) : to_.add_strided(destination);
    if (to) padding_.add(to.attr("padding")(steps_of(destination)));
    if (transform.mode == Transform::kZeros) return;
    check_cast(*source.dtype, *destination.dtype);
    if (to) callback("check_holds_chroma", or_none(from), to);
    from ? from_.add(from.attr("regions")(steps_of(source))) : from_.add_strided(source);
    if (from_.rank() != to_.rank() || (!transform.order.empty() && transform.order.size() != to_.rank()))
      fail("ArgumentError", "a tensor changed its rank while it was being copied");
    if (transform.mode == Transform::kValues) find_affines();
  }

  // Needs no GIL, and may be called once.
  void each_nest(const NestFunction& function) {
    function_ = &function;
    for (size_t to = 0; to < to_.offsets.size(); ++to) {
      if (transform_.mode == Transform::kZeros) pair(nullptr, 0, to_, to);
      for (size_t from = 0; from < from_.offsets.size(); ++from) pair(&from_, from, to_, to);
    }
    std::fill_n(affine_axes_, kMaxAffines, -1);  // padding has axes of its own, and takes no terms
    for (size_t to = 0; to < padding_.offsets.size(); ++to) pair(nullptr, 0, padding_, to);
  }

 private:
  size_t source_axis(size_t axis) const { return transform_.order.empty() ? axis : transform_.order[axis]; }

  void add_affine(const Affine& affine, int axis) {
    affine_axes_[affines.size()] = axis;
    affines.push_back(affine);
  }

  // The Quant keeps its tables alive, and the view its Quant.
  void add_quant(nb::handle quant, Operation operation, bool of_source) {
    const nb::object tables = quant.attr("_tables"), given = quant.attr("axis");
    const nb::bytes zero_points = tables[0], scales = tables[1];
    int axis = given.is_none() ? -1 : nb::cast<int>(given);
    if (of_source && axis >= 0 && !transform_.order.empty())
      axis = std::find(transform_.order.begin(), transform_.order.end(), axis) - transform_.order.begin();
    add_affine(
        {operation, 1, static_cast<const uint8_t*>(zero_points.data()),
         static_cast<const uint8_t*>(scales.data()), static_cast<int64_t>(scales.size() / sizeof(float))},
        axis);
  }

  void find_affines() {
    const nb::handle before = source_.field(kQuant), after = destination_.field(kQuant);
    if (before) add_quant(before, kDequantize, true), dequantizes_ = true;
    if (const auto& step = transform_.normalization) {
      Affine affine{step->operation, step->factor, step->means.data(), step->stds.data()};
      affine.channels = step->stds.size() / affine.width();
      add_affine(affine, step->axis);
    }
    if (after) add_quant(after, destination_.dtype->is_integer() ? kQuantize : kQuantizeFloat, false);
    const bool same_codes = before && after && affines.size() == 2 && source_.dtype == destination_.dtype &&
                            affine_axes_[0] == affine_axes_[1] &&
                            nb::object(before.attr("_tables")).equal(after.attr("_tables"));
    if (same_codes) affines.clear(), std::fill_n(affine_axes_, kMaxAffines, -1);
  }

  // The nests for the elements that lie in both regions. With no source, they write zeros.
  void pair(const Regions* from, size_t from_index, const Regions& to, size_t to_index) {
    rank_ = to.rank();
    from_extents_ = from ? from->extents.data() + from_index * rank_ : nullptr;
    to_extents_ = to.extents.data() + to_index * rank_;
    writes_zeros_ = !from;
    Nest nest;
    nest.start[kSource] = from ? from->offsets[from_index] : 0;
    nest.start[kDestination] = to.offsets[to_index];
    cut(0, nest);
  }

  // Adds this axis's loops and goes on to the next. A loop has constant steps, so the axis is cut into
  // runs wherever a block ends, and each run makes nests of its own.
  void cut(size_t axis, Nest& nest) {
    if (axis == rank_) return emit(nest);
    const Extent& to = to_extents_[axis];
    Extent from = writes_zeros_ ? Extent{to.start, to.stop} : from_extents_[source_axis(axis)];
    const int64_t start = std::max(from.start, to.start), stop = std::min(from.stop, to.stop);
    if (start >= stop) return;
    // An affine's channel is the index itself, on its own axis. A flipped axis is read from its end, and so
    // is the source's quantization.
    const bool flips = static_cast<int>(axis) == transform_.flip && !writes_zeros_;
    const auto places = [&](int64_t index, int64_t* place) {
      const int64_t source_index = flips ? from.stop - 1 - index : index;
      place[kSource] = from.at(source_index), place[kDestination] = to.at(index);
      for (int i = 0; i < kMaxAffines; ++i)
        place[kFirstAffine + i] = affine_axes_[i] != static_cast<int>(axis) ? 0
                                  : i == 0 && dequantizes_                  ? source_index
                                                                            : index;
    };
    const auto add_run = [&](int64_t first, int64_t length, int64_t repeats, int64_t period) {
      const size_t depth = nest.loops.size();
      int64_t here[kOperands];
      places(first, here);
      for (const auto& [count, by] : {std::pair(repeats, period), {length, 1}}) {
        if (count == 1) continue;
        Loop loop{count};
        places(first + by, loop.step);
        for (int o = 0; o < kOperands; ++o) loop.step[o] -= here[o];
        if (loop.step[kDestination])
          nest.loops.push_back(loop);  // pixels that share a chroma sample write it once
      }
      for (int o = 0; o < kOperands; ++o) nest.start[o] += here[o];
      cut(axis + 1, nest);
      for (int o = 0; o < kOperands; ++o) nest.start[o] -= here[o];
      nest.loops.resize(depth);
    };
    if (from.block == 1 && to.block == 1) return add_run(start, stop - start, 1, 1);

    const int64_t period = std::lcm(from.block, to.block);
    const auto add_runs = [&](int64_t low, int64_t high, int64_t repeats) {
      for (int64_t left = low, right; repeats && left < high; left = right) {
        right = high;
        for (int64_t block : {from.block, to.block})
          if (block > 1) right = std::min(right, left - left % block + block);
        add_run(left, right - left, repeats, period);
      }
    };
    // Whole periods repeat. What lies before the first and after the last does not.
    const int64_t first = std::min(stop, (start + period - 1) / period * period);
    const int64_t last = std::max(first, stop / period * period);
    add_runs(start, first, 1);
    add_runs(first, first + period, (last - first) / period);
    add_runs(last, stop, 1);
  }

  // Formats and quantization come from Python. A mistake there must be an error, never a stray access.
  void emit(const Nest& nest) {
    if (source_.metadata || destination_.metadata) {
      check_reach(nest, kDestination, destination_);
      if (!writes_zeros_) check_reach(nest, kSource, source_);
      for (size_t i = 0; !writes_zeros_ && i < affines.size(); ++i)
        check_reach(nest, kFirstAffine + i, 0, affines[i].channels - 1);
    }
    (*function_)(nest, writes_zeros_);
  }

  static void check_reach(const Nest& nest, int operand, int64_t first, int64_t last) {
    __int128 low = nest.start[operand], high = low;
    for (const Loop& loop : nest.loops)
      (loop.step[operand] < 0 ? low : high) += __int128{loop.length - 1} * loop.step[operand];
    if (low < first || high > last) throw std::invalid_argument("a loop reaches outside its operand");
  }

  static void check_reach(const Nest& nest, int operand, const StridedShape& shape) {
    const int64_t each = shape.traits & kBitPacked ? 8 / shape.dtype->bits : 1;
    check_reach(nest, operand, shape.low * each, shape.high * each - shape.dtype->itemsize());
  }

  const View &source_, &destination_;
  const Transform& transform_;
  Regions from_, to_, padding_;
  int affine_axes_[kMaxAffines] = {-1, -1, -1};
  bool dequantizes_ = false;  // whether the first affine is the source's

  // The state of each_nest.
  const NestFunction* function_;
  const Extent *from_extents_, *to_extents_;
  size_t rank_;
  bool writes_zeros_;
};

Elements elements_of(const StridedShape& shape) {
  const auto has = [&](Trait trait) { return (shape.traits & trait) != 0; };
  return {shape.dtype->kind, has(kBitPacked), has(kUnpacked),
          has(kByteSwapped), has(kNegated),   has(kConjugated)};
}

class WithoutGil {
 public:
  explicit WithoutGil(bool worthwhile) : state_(worthwhile ? PyEval_SaveThread() : nullptr) {}
  ~WithoutGil() {
    if (state_) survive_shutdown([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

// For a device's driver, in the shape of Loops in core/devices/drivers.py.
nb::object loops_for_python(const Transform& transform, const View& source, const View& destination) {
  CopyLoops loops(source.live(), destination.live(), transform);
  const auto each_operand = [](const int64_t* values) {
    nb::list found;
    for (int o = 0; o < kOperands; ++o) found.append(values[o]);
    return found;
  };
  nb::list nests, blanks, affines;
  if (destination.size)
    loops.each_nest([&](const Nest& given, bool writes_zeros) {
      const Nest nest = merged(given);
      nb::list listed;
      for (const Loop& loop : nest.loops) listed.append(nb::make_tuple(loop.length, each_operand(loop.step)));
      (writes_zeros ? blanks : nests).append(nb::make_tuple(each_operand(nest.start), listed));
    });
  for (const Affine& each : loops.affines) {
    const size_t bytes = each.channels * each.width();
    affines.append(nb::make_tuple(each.operation, each.factor, nb::bytes(each.shifts, bytes),
                                  nb::bytes(each.scales, bytes)));
  }
  return nb::make_tuple(nests, blanks, nb::tuple(affines));
}

}  // namespace

void check_cast(const DType& from, const DType& to) {
  if (from.is_complex() && !to.is_complex() && to.code != kDLBool)
    fail("UnsupportedError",
         "cannot cast {} to {}: the imaginary part would be lost. Take the real part first.", from.object,
         to.object);
}

void copy_on_host(const View& source, const View& destination, const Transform& transform) {
  CopyLoops loops(source, destination, transform);
  if (!destination.size) return;
  const Pipeline converting(*current_loops, elements_of(source), elements_of(destination),
                            loops.affines.data(), loops.affines.size());
  const auto run_nest = [&](const Nest& nest, bool writes_zeros) {
    auto* to = reinterpret_cast<uint8_t*>(destination.address);
    if (!writes_zeros)
      return run(converting, Plan(converting, nest), reinterpret_cast<const uint8_t*>(source.address), to);
    static constexpr uint8_t kZero[16] = {};
    const Pipeline zeroing(*current_loops, {destination.dtype->kind}, elements_of(destination), nullptr, 0);
    run(zeroing, Plan(zeroing, nest), kZero, to);
  };
  try {
    const WithoutGil released(destination.size >= kReleaseGilFrom);
    loops.each_nest(std::cref(run_nest));
  } catch (const std::bad_alloc&) {
    fail("OutOfMemoryError", "cannot allocate the kernel's scratch memory");
  }
}

void bind_copy_loops(nb::module_& module) {
  current_loops = supported_loops().back();
  nb::enum_<Operation>(module, "Operation")
      .value("NORMALIZE", kNormalize)
      .value("NORMALIZE_DOUBLE", kNormalizeDouble)
      .value("DEQUANTIZE", kDequantize)
      .value("QUANTIZE", kQuantize)
      .value("QUANTIZE_FLOAT", kQuantizeFloat);
  nb::enum_<Transform::Mode>(module, "Mode")
      .value("VALUES", Transform::kValues)
      .value("CODES", Transform::kCodes)
      .value("STORAGE", Transform::kStorage)
      .value("ZEROS", Transform::kZeros);
  nb::class_<Transform>(module, "Transform")
      .def(
          "__init__",
          [](Transform* self, Transform::Mode mode, nb::handle order) {
            new (self) Transform{mode, read_integers(order, "list of axes")};
          },
          nb::arg("mode"), nb::arg("order") = nb::tuple())
      .def_ro("mode", &Transform::mode)
      .def("loops", loops_for_python)
      .def("run_on_host", [](const Transform& self, View source, View destination) {
        copy_on_host(source.live(), destination.live(), self);
      });
  module.def("check_cast",
             [](nb::handle from, nb::handle to) { check_cast(read_dtype(from), read_dtype(to)); });
  module.def("set_thread_count", set_thread_count);
  module.def("thread_count", thread_count);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Loops* loops : supported_loops()) names.push_back(loops->name);
    return names;
  });
  module.def("use_instruction_set", [](const std::string& name) {
    for (const Loops* loops : supported_loops())
      if (name == loops->name) return void(current_loops = loops);
    fail("ArgumentError", "this CPU has no {}", name);
  });
}

}  // namespace tw
