#include "kernel.h"

#include <algorithm>
#include <cstring>

#include "elements.h"

namespace tw {
namespace {

// Steps count bytes, or elements on a side that is packed.
struct Loop {
  int64_t length, source, destination;
};

std::vector<int64_t> steps_of(const View& view) {
  std::vector<int64_t> steps(view.axes.size());
  int64_t dense = 1;
  for (size_t i = steps.size(); i-- > 0;) {
    const Axis axis = view.axes[i];
    if (axis.length > 1) steps[i] = view.bit_dense() ? dense : axis.stride;
    dense *= axis.length;
  }
  return steps;
}

// The fewest nested loops that visit every element, outermost first.
std::vector<Loop> plan_loops(const View& source, const View& destination, const std::vector<size_t>& order) {
  const std::vector<int64_t> from = steps_of(source), to = steps_of(destination);
  std::vector<Loop> loops;
  const auto add = [&loops](Loop loop) {
    if (loop.length == 1) return;
    if (!loops.empty() && loops.back().source == loop.source * loop.length &&
        loops.back().destination == loop.destination * loop.length) {
      loop.length *= loops.back().length;
      loops.pop_back();
    }
    loops.push_back(loop);
  };
  for (size_t i = 0; i < order.size(); ++i) {
    const int64_t length = destination.axes[i].length, step = from[order[i]];
    if (!(source.traits & kPaired)) {
      add({length, step, to[i]});
    } else if (order[i] + 1 < order.size()) {
      add({length, 2 * step, to[i]});
    } else {
      add({length / 2, length > 2 ? 2 * step : 0, 2 * to[i]});
      add({2, 1, to[i]});
    }
  }
  if (loops.empty()) loops.push_back({1, 0, 0});
  // A short inner loop, such as an image's channels, would be all overhead.
  const size_t last = loops.size() - 1;
  if (last && loops[last].length < 8 && loops[last - 1].length > loops[last].length)
    std::swap(loops[last], loops[last - 1]);
  return loops;
}

template <size_t kWidth>
void move_each(const uint8_t* from, int64_t from_step, uint8_t* to, int64_t to_step, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, kWidth);
}

void move(int64_t width, const uint8_t* from, int64_t from_step, uint8_t* to, int64_t to_step, int64_t count) {
  if (from_step == width && to_step == width) {
    std::memcpy(to, from, count * width);
    return;
  }
  switch (width) {
    case 1: return move_each<1>(from, from_step, to, to_step, count);
    case 2: return move_each<2>(from, from_step, to, to_step, count);
    case 4: return move_each<4>(from, from_step, to, to_step, count);
    case 8: return move_each<8>(from, from_step, to, to_step, count);
    default: return move_each<16>(from, from_step, to, to_step, count);
  }
}

uint8_t* memory(const View& view) { return reinterpret_cast<uint8_t*>(view.address); }

void gather(const View& view, int64_t at, int64_t step, int count, uint8_t* raw) {
  const int64_t width = view.dtype->itemsize(), bits = view.dtype->bits;
  if (!(view.traits & kPacked)) return move(width, memory(view) + at, step, raw, width, count);
  for (int i = 0; i < count; ++i) {
    const int64_t bit = (at + i * step) * bits;
    raw[i] = memory(view)[bit >> 3] >> (bit & 7) & ((1 << bits) - 1);
  }
}

void scatter(const View& view, int64_t at, int64_t step, int count, const uint8_t* raw) {
  const int64_t width = view.dtype->itemsize(), bits = view.dtype->bits;
  if (!(view.traits & kPacked)) return move(width, raw, width, memory(view) + at, step, count);
  for (int i = 0; i < count; ++i) {
    const int64_t bit = (at + i * step) * bits;
    uint8_t& byte = memory(view)[bit >> 3];
    byte = (byte & ~(((1 << bits) - 1) << (bit & 7))) | raw[i] << (bit & 7);
  }
}

void copy_row(const View& source, int64_t from, const View& destination, int64_t to, Loop row) {
  const bool cast = source.dtype != destination.dtype;
  if (!cast && !source.dtype->sub_byte() && !(source.traits & (kByteSwapped | kNegated | kConjugated)))
    return move(source.dtype->itemsize(), memory(source) + from, row.source, memory(destination) + to,
                row.destination, row.length);
  alignas(16) uint8_t raw[kBlock * 16];
  Values values;
  for (int64_t done = 0; done < row.length; done += kBlock) {
    const int count = static_cast<int>(std::min<int64_t>(kBlock, row.length - done));
    gather(source, from + done * row.source, row.source, count, raw);
    resolve_encodings(*source.dtype, source.traits, raw, count);
    if (cast) {
      decode(*source.dtype, raw, count, values);
      encode(*destination.dtype, values, count, raw);
    }
    scatter(destination, to + done * row.destination, row.destination, count, raw);
  }
}

void run(const View& source, int64_t from, const View& destination, int64_t to, const Loop* loop, const Loop* last) {
  if (loop == last) return copy_row(source, from, destination, to, *loop);
  for (int64_t i = 0; i < loop->length; ++i)
    run(source, from + i * loop->source, destination, to + i * loop->destination, loop + 1, last);
}

// Below this many elements, taking the GIL back can cost more than the copy.
constexpr int64_t kReleaseGilFrom = 1 << 14;

}  // namespace

void copy_values(const View& source, const View& destination, const std::vector<size_t>& order) {
  bool fits = order.size() == source.axes.size() && order.size() == destination.axes.size();
  uint64_t seen = 0;
  for (size_t i = 0; fits && i < order.size(); ++i) {
    fits = order[i] < order.size() && !(seen >> order[i] & 1) &&
           source.axes[order[i]].length == destination.axes[i].length;
    if (fits) seen |= uint64_t{1} << order[i];
  }
  if (!fits) fail("ArgumentError", "cannot copy between tensors of different shapes");
  if (!on_host(source.device) || !on_host(destination.device))
    fail("DeviceError", "device memory cannot be read or written on the host");
  if (destination.traits & (kReadOnly | kByteSwapped | kNegated | kConjugated | kPaired))
    fail("ArgumentError", "the destination is read-only or not plain memory");
  if (source.size == 0) return;
  const std::vector<Loop> loops = plan_loops(source, destination, order);
  PyThreadState* state = source.size >= kReleaseGilFrom ? PyEval_SaveThread() : nullptr;
  run(source, 0, destination, 0, &loops.front(), &loops.back());
  if (state) survive_shutdown([state] { PyEval_RestoreThread(state); });
}

}  // namespace tw
