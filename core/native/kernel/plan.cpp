#include "plan.h"

#include <algorithm>
#include <cstdlib>

namespace tw::kernel {
namespace {

constexpr int64_t kShortRow = 128;  // elements; shorter runs are mostly the loops' tails
constexpr int64_t kTileBytes = 256 << 10, kTransposedTileBytes = 1 << 20;
// From this size, little of a destination would still be in a cache when it is read.
constexpr int64_t kStreamFrom = 16 << 20;

void flip(Loop& loop, int64_t* start) {
  for (int o = 0; o < kOperands; ++o) {
    start[o] += (loop.length - 1) * loop.step[o];
    loop.step[o] = -loop.step[o];
  }
}

// The fewest loops, in the order that writes the destination from its start to its end.
std::vector<Loop> merged(std::vector<Loop> given, int64_t* start) {
  for (Loop& loop : given)
    if (loop.step[kDestination] < 0) flip(loop, start);
  std::stable_sort(given.begin(), given.end(),
                   [](const Loop& a, const Loop& b) { return a.step[kDestination] > b.step[kDestination]; });
  std::vector<Loop> loops;
  for (Loop loop : given) {
    if (loop.length == 1) continue;
    bool continues = !loops.empty();
    for (int o = 0; continues && o < kOperands; ++o)
      continues = loops.back().step[o] == loop.step[o] * loop.length;
    if (continues) {
      loop.length *= loops.back().length;
      loops.pop_back();
    }
    loops.push_back(loop);
  }
  return loops;
}

// Removes the innermost loop or, if there is one, the loop with the smallest source step below `limit`.
Loop take(std::vector<Loop>& loops, int64_t limit = 0) {
  if (loops.empty()) return {};
  auto chosen = loops.end() - 1;
  for (auto loop = loops.begin(); loop != loops.end(); ++loop) {
    const int64_t step = std::abs(loop->step[kSource]);
    if (step && step < limit) limit = step, chosen = loop;
  }
  const Loop loop = *chosen;
  loops.erase(chosen);
  return loop;
}

int64_t source_step(const Loop& loop) { return std::abs(loop.step[kSource]); }

bool is_transposed(const Loop* axes) {
  return source_step(axes[kRows]) && source_step(axes[kRows]) < source_step(axes[kColumns]);
}

// At most about `room` of a length, in whole blocks of the widest transposition.
int64_t part(int64_t length, int64_t room) {
  if (length <= std::max<int64_t>(room, 16)) return length;
  return room >= 64 ? room / 64 * 64 : std::max<int64_t>(room / 16 * 16, 16);
}

// `room` is at least 1024 elements.
void cut(const Loop* axes, int64_t room, bool buffered, int64_t* tile) {
  const int64_t planes = axes[kPlanes].length, rows = axes[kRows].length, columns = axes[kColumns].length;
  if (is_transposed(axes)) {
    tile[kColumns] =
        part(columns, std::max(std::min(buffered ? kShortRow : 2 * kShortRow, room / 16), room / rows));
    tile[kRows] = part(rows, room / tile[kColumns]);
  } else {
    tile[kColumns] = part(columns, room);
    // Where the source runs on along the planes, a tile takes enough of them to use up what it reads.
    const bool crossed =
        planes > 1 && source_step(axes[kPlanes]) < source_step(axes[kRows]) && columns < kShortRow;
    const int64_t fit = room / tile[kColumns];
    tile[kRows] = std::min(
        rows,
        crossed ? std::max(std::min(fit, std::clamp<int64_t>(512 / columns, 16, 64)), fit / planes) : fit);
  }
  tile[kPlanes] = std::clamp<int64_t>(room / (tile[kRows] * tile[kColumns]), 1, planes);
}

// Whether the tile is one run of adjacent elements for this operand.
bool is_run(const Plan& plan, int operand, int64_t width) {
  bool whole = true;  // the axes further in
  for (int axis = kColumns; axis >= kPlanes; --axis) {
    if (plan.tile[axis] > 1 && (!whole || plan.axes[axis].step[operand] != width)) return false;
    width *= plan.axes[axis].length;
    whole &= plan.tile[axis] == plan.axes[axis].length;
  }
  return true;
}

// Three very short loops would make a tile that is all overhead. Then the innermost loops become one,
// whose places in the source are listed.
std::vector<int64_t> list_short_loops(std::vector<Loop>& loops, int64_t width) {
  const auto inner = loops.rbegin();
  if (loops.size() <= 3 || inner->length >= 16 || inner->step[kDestination] != width ||
      inner[0].length * inner[1].length * inner[2].length >= 1024 ||
      inner[1].step[kDestination] != inner->length * width)
    return {};
  std::vector<int64_t> offsets{0};
  for (int64_t count = 1; !loops.empty(); count = offsets.size()) {
    const Loop loop = loops.back();
    if (loop.step[kDestination] != count * width || count * loop.length > 1024) break;
    for (int64_t i = count; i < count * loop.length; ++i)
      offsets.push_back(offsets[i - count] + loop.step[kSource]);
    loops.pop_back();
  }
  loops.push_back({static_cast<int64_t>(offsets.size()), {0, width}});
  return offsets;
}

// Short runs that are adjacent on both sides, such as RGBA pixels, move as one wider element.
int64_t widen(std::vector<Loop>& loops, int64_t width) {
  if (loops.size() < 2 || loops.back().step[kSource] != width || loops.back().step[kDestination] != width)
    return width;
  const int64_t wide = width * loops.back().length;
  if (wide != 2 && wide != 4 && wide != 8 && wide != 16) return width;
  loops.pop_back();
  return wide;
}

}  // namespace

Plan::Plan(const Pipeline& pipeline, Nest nest) {
  int64_t in = kWidth[pipeline.source.kind], out = kWidth[pipeline.destination.kind];
  const int maths = static_cast<int>(pipeline.maths.size());
  std::copy_n(nest.start, kOperands, start);
  std::vector<Loop> loops = merged(std::move(nest.loops), start);
  bytes = in + out;
  for (const Loop& loop : loops) bytes *= loop.length;
  streams = bytes / (in + out) * out >= kStreamFrom;
  const bool packed = pipeline.source.packed || pipeline.destination.packed;
  const bool converts = packed || !pipeline.stages.empty();
  if (!converts) in = out = widen(loops, in);
  if (!packed && !maths) offsets = list_short_loops(loops, out);

  // The columns run along the destination. The rows run along the source, if that is another way.
  Loop &planes = axes[kPlanes], &rows = axes[kRows], &columns = axes[kColumns];
  columns = take(loops);
  if (columns.length == 1) columns.step[kSource] = in, columns.step[kDestination] = out;
  rows = take(loops, source_step(columns));
  planes = take(loops, columns.length < kShortRow ? source_step(rows) : 0);
  if (rows.step[kSource] == -in && source_step(columns) > in) flip(rows, start);

  flat = columns.length < (columns.step[kSource] == in ? kShortRow / 2 : kShortRow);
  for (int m = 0; m < maths; ++m)
    flat |= columns.step[kFirstMath + m] != 0 && columns.step[kFirstMath + m] != 1;
  bool spelled = false;
  for (int m = 0; m < maths; ++m) {
    const int o = kFirstMath + m;
    varies[m] = columns.step[o] || (flat && (rows.step[o] || planes.step[o]));
    spelled |= flat && varies[m];
  }
  gathers = pipeline.source.packed || columns.step[kSource] != in;
  scatters = pipeline.destination.packed || columns.step[kDestination] != out;
  const bool buffered = converts && (flat || gathers || scatters);
  const int64_t room = (buffered              ? kBufferBytes
                        : is_transposed(axes) ? kTransposedTileBytes
                                              : kTileBytes) /
                       std::max(in, out);
  cut(axes, spelled ? kMaxTerms : room, buffered, tile);
  if (flat) {
    gathers = pipeline.source.packed || !is_run(*this, kSource, in);
    scatters = pipeline.destination.packed || !is_run(*this, kDestination, out);
  }

  if (const int64_t apart = columns.step[kSource]; !flat && !varies[0] && apart > 0 && apart < 5)
    from_channel = pipeline.from_channel[apart];
  if (from_channel) gathers = false;

  Box whole{}, gathered{}, scattered{};
  if (!offsets.empty()) whole.offsets = gathered.offsets = offsets.data();
  for (int64_t axis = kColumns, dense = 1; axis >= kPlanes; dense *= tile[axis--]) {
    whole.length[axis] = gathered.length[axis] = scattered.length[axis] = tile[axis];
    whole.from[axis] = gathered.from[axis] = axes[axis].step[kSource];
    whole.to[axis] = scattered.to[axis] = axes[axis].step[kDestination];
    gathered.to[axis] = dense * in;
    scattered.from[axis] = dense * out;
  }
  const auto choose = pipeline.loops->choose_move;
  if (!converts) direct = choose(in, whole);
  if (converts && gathers && !pipeline.source.packed) gather = choose(in, gathered);
  if (converts && scatters && !pipeline.destination.packed) scatter = choose(out, scattered);

  for (const Loop& loop : loops) outer.push_back({loop});
  for (int axis = kPlanes; axis <= kColumns; ++axis) {
    if (tile[axis] == axes[axis].length) continue;
    Outer loop{axes[axis], axis};
    loop.length = (loop.length + tile[axis] - 1) / tile[axis];
    for (int64_t& step : loop.step) step *= tile[axis];
    outer.push_back(loop);
  }
  std::stable_sort(outer.begin(), outer.end(), [](const Loop& a, const Loop& b) {
    return std::abs(a.step[kDestination]) > std::abs(b.step[kDestination]);
  });
  // Four packed elements are whole bytes. Every row of every tile must start on such a boundary.
  int64_t starts = start[kDestination] | planes.step[kDestination] | rows.step[kDestination];
  for (const Loop& loop : outer) {
    tiles *= loop.length;
    starts |= loop.step[kDestination];
  }
  divisible = !pipeline.destination.packed || (!(starts & 3) && columns.step[kDestination] == 1);
}

}  // namespace tw::kernel
