#include "program.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <exception>

#include "kernel/run.h"
#include "kernel/threads.h"

namespace tw {
namespace {

using namespace kernel;

// Below this many elements, taking the GIL back can cost more than the copy.
constexpr int64_t kReleaseGilFrom = 1 << 16;
constexpr uint32_t kForm = kPacked | kEncodings;

const Loops* current_loops = nullptr;

Kind kind_of(const DType& dtype) {
  const int order = __builtin_ctz(dtype.bits) - 3;  // 0 for one byte
  switch (dtype.code) {
    case kDLInt:
      return order >= 0 ? Kind(kInt8 + order) : dtype.bits == 4 ? kInt4 : kInt2;
    case kDLUInt:
      return order >= 0 ? Kind(kUInt8 + order) : dtype.bits == 4 ? kUInt4 : kUInt2;
    case kDLFloat:
      return dtype.bits == 16 ? kFloat16 : dtype.bits == 32 ? kFloat32 : kFloat64;
    case kDLComplex:
      return dtype.bits == 64 ? kComplex64 : kComplex128;
    case kDLBool:
      return kBool;
    case kDLBfloat:
      return kBFloat16;
    case kDLFloat8_e4m3fn:
      return kE4M3FN;
    case kDLFloat8_e4m3fnuz:
      return kE4M3FNUZ;
    case kDLFloat8_e5m2:
      return kE5M2;
    case kDLFloat8_e5m2fnuz:
      return kE5M2FNUZ;
    case kDLFloat8_e8m0fnu:
      return kE8M0;
    case kDLFloat4_e2m1fn:
      return kE2M1;
  }
  throw std::invalid_argument("the kernel does not know this dtype");
}

Elements elements_of(const Layout& layout) {
  const auto has = [&](Trait trait) { return (layout.traits & trait) != 0; };
  return {kind_of(*layout.dtype), has(kPacked),  has(kUnpacked),
          has(kByteSwapped),      has(kNegated), has(kConjugated)};
}

// Python works the loops out. A mistake there must be an error, never a stray access.
void check_reach(const Nest& nest, int operand, int64_t first, int64_t last) {
  __int128 low = nest.start[operand], high = low;
  for (const Loop& loop : nest.loops) {
    if (loop.length < 1) throw std::invalid_argument("a loop is empty");
    (loop.step[operand] < 0 ? low : high) += __int128{loop.length - 1} * loop.step[operand];
  }
  if (low < first || high > last) throw std::invalid_argument("a loop reaches outside its operand");
}

void check_reach(const Nest& nest, int operand, const Layout& layout) {
  const int64_t each = layout.traits & kPacked ? 8 / layout.dtype->bits : 1;
  check_reach(nest, operand, layout.low * each, layout.high * each - layout.dtype->itemsize());
}

bool spans_alike(const View& view, const Layout& layout) {
  return view.storage && on_host(view.device) && view.dtype == layout.dtype && view.low == layout.low &&
         view.high == layout.high && (view.traits & kForm) == (layout.traits & kForm);
}

using Steps = std::array<int64_t, kOperands>;
using GivenNests = std::vector<std::pair<Steps, std::vector<std::pair<int64_t, Steps>>>>;
using GivenAffines = std::vector<std::tuple<Operation, double, nb::bytes, nb::bytes>>;

std::vector<Nest> to_nests(const GivenNests& given) {
  std::vector<Nest> nests;
  for (const auto& [start, loops] : given) {
    Nest& nest = nests.emplace_back();
    std::copy(start.begin(), start.end(), nest.start);
    for (const auto& [length, steps] : loops) {
      nest.loops.push_back({length});
      std::copy(steps.begin(), steps.end(), nest.loops.back().step);
    }
  }
  return nests;
}

std::vector<Affine> to_affines(const GivenAffines& given) {
  std::vector<Affine> affines;
  for (const auto& [operation, factor, shifts, scales] : given) {
    if (shifts.size() != scales.size() || affines.size() == kMaxAffines)
      throw std::invalid_argument("malformed affines");
    affines.push_back({operation, factor, static_cast<const uint8_t*>(shifts.data()),
                       static_cast<const uint8_t*>(scales.data())});
    affines.back().channels = scales.size() / affines.back().width();
  }
  return affines;
}

}  // namespace

Program::Program(const Layout& source, const Layout& destination, const std::vector<Nest>& nests,
                 const std::vector<Nest>& blanks, const std::vector<Affine>& affines)
    : source_(source),
      destination_(destination),
      converting_(*current_loops, elements_of(source), elements_of(destination), affines.data(),
                  affines.size()),
      blanking_(*current_loops, {kind_of(*destination.dtype)}, elements_of(destination), nullptr, 0) {
  for (Affine& affine : converting_.affines)
    for (const uint8_t** table : {&affine.shifts, &affine.scales})
      *table = tables_.emplace_back(*table, *table + affine.channels * affine.width()).data();
  for (const Nest& nest : nests) {
    check_reach(nest, kSource, source);
    check_reach(nest, kDestination, destination);
    for (size_t m = 0; m < converting_.affines.size(); ++m)
      check_reach(nest, kFirstAffine + m, 0, converting_.affines[m].channels - 1);
    plans_.emplace_back(converting_, nest);
  }
  for (const Nest& nest : blanks) {
    check_reach(nest, kSource, 0, 0);
    check_reach(nest, kDestination, destination);
    blanks_.emplace_back(blanking_, nest);
  }
}

bool Program::fits(const View& source, const View& destination) const {
  return spans_alike(source, source_) && spans_alike(destination, destination_) &&
         !(destination.traits & (kReadOnly | (kEncodings & ~kUnpacked)));
}

void Program::run(const View& source, const View& destination) const {
  static constexpr uint8_t kZero[16] = {};
  // Another thread may close either tensor meanwhile.
  const nb::object held[] = {source.storage, destination.storage};
  const auto* from = reinterpret_cast<const uint8_t*>(source.address);
  auto* to = reinterpret_cast<uint8_t*>(destination.address);
  PyThreadState* state = destination.size >= kReleaseGilFrom ? PyEval_SaveThread() : nullptr;
  bool failed = false;
  try {
    for (const Plan& plan : plans_) kernel::run(converting_, plan, from, to);
    for (const Plan& plan : blanks_) kernel::run(blanking_, plan, kZero, to);
  } catch (const std::bad_alloc&) {
    failed = true;
  }
  if (state) survive_shutdown([state] { PyEval_RestoreThread(state); });
  if (failed) fail("OutOfMemoryError", "cannot allocate the kernel's scratch memory");
}

void bind_program(nb::module_& module) {
  current_loops = supported_loops().back();
  nb::enum_<Operation>(module, "Operation")
      .value("NORMALIZE", kNormalize)
      .value("NORMALIZE_DOUBLE", kNormalizeDouble)
      .value("DEQUANTIZE", kDequantize)
      .value("QUANTIZE", kQuantize)
      .value("QUANTIZE_FLOAT", kQuantizeFloat);
  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* self, const Layout& source, const Layout& destination, const GivenNests& nests,
              const GivenNests& blanks, const GivenAffines& affines) {
             new (self) Program(source, destination, to_nests(nests), to_nests(blanks), to_affines(affines));
           })
      .def("run", [](const Program& self, const View& source, const View& destination) {
        if (!self.fits(source.live(), destination.live()))
          fail("ArgumentError", "a tensor changed while it was being copied, or is not plain host memory");
        self.run(source, destination);
      });
  module.def("set_thread_count", set_thread_count);
  module.def("thread_count", thread_count);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Loops* loops : supported_loops()) names.push_back(loops->name);
    return names;
  });
  module.def("use_instruction_set", [](size_t index) { current_loops = supported_loops().at(index); });
}

}  // namespace tw
