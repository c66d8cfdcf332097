#include "plan.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>

namespace tw::kernel {
namespace {

constexpr int64_t kShortRow = 128;  // elements; a shorter run spends most of its time in a loop's tail
constexpr int64_t kTileBytes = 256 << 10, kTransposedTileBytes = 1 << 20;
// From this size, little of a destination would still be in a cache when it is read.
constexpr int64_t kStreamFrom = 16 << 20;

void flip(Loop& loop, int64_t* start) {
  for (int o = 0; o < kOperands; ++o) {
    start[o] += (loop.length - 1) * loop.step[o];
    loop.step[o] = -loop.step[o];
  }
}

// Adds a loop to a list that is sorted by destination step, the largest first. Ties keep their order.
template <typename List, typename Item>
Item& insert_sorted(List& loops, const Item& loop) {
  size_t at = loops.size();
  loops.resize(at + 1);
  for (; at && std::abs(loops[at - 1].step[kDestination]) < std::abs(loop.step[kDestination]); --at)
    loops[at] = loops[at - 1];
  return loops[at] = loop;
}

// Moves out the loop with the smallest source step below `limit`, or else the innermost one.
void take_loop(LoopList& loops, Loop& into, int64_t limit = 0) {
  if (loops.empty()) return static_cast<void>(into = {1, {}});
  Loop* chosen = &loops.back();
  for (Loop& loop : loops) {
    const int64_t step = std::abs(loop.step[kSource]);
    if (step && step < limit) limit = step, chosen = &loop;
  }
  into = *chosen;
  for (; chosen != &loops.back(); ++chosen) chosen[0] = chosen[1];
  loops.pop_back();
}

int64_t source_step(const Loop& loop) { return std::abs(loop.step[kSource]); }

bool is_transposed(const Loop* axes) {
  return source_step(axes[kRows]) && source_step(axes[kRows]) < source_step(axes[kColumns]);
}

// The whole length if it fits in `room`, or else as many whole transposition blocks as fit.
int64_t tile_length(int64_t length, int64_t room) {
  if (length <= std::max<int64_t>(room, 16)) return length;
  return room >= 64 ? room / 64 * 64 : std::max<int64_t>(room / 16 * 16, 16);
}

// A tile of about `room` elements, which is at least 1024.
void choose_tile(const Loop* axes, int64_t room, bool buffered, int64_t* tile) {
  const int64_t planes = axes[kPlanes].length, rows = axes[kRows].length, columns = axes[kColumns].length;
  tile[kPlanes] = planes, tile[kRows] = rows, tile[kColumns] = columns;
  if (planes * rows * columns <= room) return;
  if (is_transposed(axes)) {
    tile[kColumns] = tile_length(
        columns, std::max(std::min(buffered ? kShortRow : 2 * kShortRow, room / 16), room / rows));
    tile[kRows] = tile_length(rows, room / tile[kColumns]);
  } else {
    tile[kColumns] = tile_length(columns, room);
    // If the source is contiguous along the planes, a tile takes enough planes to use each line it reads.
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
  bool whole = true;  // whether the tile spans all of each inner axis
  for (int axis = kColumns; axis >= kPlanes; --axis) {
    if (plan.tile[axis] > 1 && (!whole || plan.axes[axis].step[operand] != width)) return false;
    width *= plan.axes[axis].length;
    whole &= plan.tile[axis] == plan.axes[axis].length;
  }
  return true;
}

// Three very short loops would make a tile that is all overhead. So the innermost loops become one,
// with a list of its offsets in the source.
void list_short_loops(LoopList& loops, int64_t width, SmallVector<int64_t, kMaxOffsets>& offsets) {
  const auto inner = std::make_reverse_iterator(loops.end());
  if (loops.size() <= 3 || inner->length >= 16 || inner->step[kDestination] != width ||
      inner[0].length * inner[1].length * inner[2].length >= kMaxOffsets ||
      inner[1].step[kDestination] != inner->length * width)
    return;
  offsets.push_back(0);
  for (int64_t count = 1; !loops.empty(); count = offsets.size()) {
    const Loop loop = loops.back();
    if (loop.step[kDestination] != count * width || count * loop.length > kMaxOffsets) break;
    for (int64_t i = count; i < count * loop.length; ++i)
      offsets.push_back(offsets[i - count] + loop.step[kSource]);
    loops.pop_back();
  }
  loops.push_back({static_cast<int64_t>(offsets.size()), {0, width}});
}

// Short runs that are adjacent on both sides, such as RGBA pixels, move as one wider element.
int64_t widen_elements(LoopList& loops, int64_t width) {
  if (loops.size() < 2 || loops.back().step[kSource] != width || loops.back().step[kDestination] != width)
    return width;
  const int64_t wide = width * loops.back().length;
  if (wide != 2 && wide != 4 && wide != 8 && wide != 16) return width;
  loops.pop_back();
  return wide;
}

}  // namespace

Nest merged(const Nest& nest) {
  Nest result;
  LoopList& loops = result.loops;
  std::copy_n(nest.start, kOperands, result.start);
  for (const Loop& given : nest.loops) {
    if (given.length == 1) continue;
    Loop& loop = insert_sorted(loops, given);
    if (loop.step[kDestination] < 0) flip(loop, result.start);
  }
  if (loops.size() < 2) return result;
  Loop* last = loops.begin();
  for (const Loop* loop = last + 1; loop != loops.end(); ++loop) {
    bool continues = true;
    for (int o = 0; continues && o < kOperands; ++o)
      continues = last->step[o] == loop->step[o] * loop->length;
    const int64_t length = continues ? last->length * loop->length : loop->length;
    if (!continues) ++last;
    if (last != loop) *last = *loop, last->length = length;
  }
  loops.resize(last + 1 - loops.begin());
  return result;
}

Plan::Plan(const Pipeline& pipeline, const Nest& given) {
  int64_t in = kWidth[pipeline.source.kind], out = kWidth[pipeline.destination.kind];
  const int affines = static_cast<int>(pipeline.affines.size());
  Nest nest = merged(given);
  LoopList& loops = nest.loops;
  std::copy_n(nest.start, kOperands, start);
  int64_t elements = 1;
  for (const Loop& loop : loops) elements *= loop.length;
  bytes = elements * (in + out);
  streams = elements * out >= kStreamFrom;
  const bool packed = pipeline.source.packed || pipeline.destination.packed;
  const bool converts = packed || !pipeline.stages.empty();
  if (!converts) in = out = widen_elements(loops, in);
  if (!packed && !affines) list_short_loops(loops, out, offsets);

  // The columns run along the destination. The rows run along the source, if that is another axis.
  Loop &planes = axes[kPlanes], &rows = axes[kRows], &columns = axes[kColumns];
  take_loop(loops, columns);
  if (columns.length == 1) columns.step[kSource] = in, columns.step[kDestination] = out;
  take_loop(loops, rows, source_step(columns));
  take_loop(loops, planes, columns.length < kShortRow ? source_step(rows) : 0);
  if (rows.step[kSource] == -in && source_step(columns) > in) flip(rows, start);

  flat = columns.length < (columns.step[kSource] == in ? kShortRow / 2 : kShortRow);
  for (int m = 0; m < affines; ++m)
    flat |= columns.step[kFirstAffine + m] != 0 && columns.step[kFirstAffine + m] != 1;
  bool expands = false;
  for (int m = 0; m < affines; ++m) {
    const int o = kFirstAffine + m;
    varies[m] = columns.step[o] || (flat && (rows.step[o] || planes.step[o]));
    expands |= flat && varies[m];
  }
  gathers = pipeline.source.packed || columns.step[kSource] != in;
  scatters = pipeline.destination.packed || columns.step[kDestination] != out;
  if (const int64_t apart = columns.step[kSource]; !flat && !varies[0] && apart > 0 && apart < 5)
    from_channel = pipeline.from_channel[apart];
  if (from_channel) gathers = false;
  if (from_channel && pipeline.stages.size() == 1 && !streams && !scatters && rows.length == 3 &&
      rows.step[kSource] == 1)
    from_pixels = pipeline.loops->normalize_pixels[columns.step[kSource]];
  const bool buffered = converts && (flat || gathers || scatters);
  aligns_tiles = streams && !converts && !scatters && is_transposed(axes) && rows.step[kSource] == in &&
                 rows.step[kDestination] % 64 == 0;
  const int64_t tile_bytes = buffered              ? kBufferBytes
                             : is_transposed(axes) ? kTransposedTileBytes
                                                   : kTileBytes;
  const int64_t room = tile_bytes >> __builtin_ctzll(std::max(in, out));
  choose_tile(axes, expands ? kMaxTerms : room, buffered, tile);
  if (flat) {
    gathers = pipeline.source.packed || !is_run(*this, kSource, in);
    scatters = pipeline.destination.packed || !is_run(*this, kDestination, out);
  }

  // The move of a tile between two sides, either of which may be a dense buffer.
  const auto choose = [&](int64_t width, bool from_buffer, bool to_buffer) {
    Box box;
    box.streams = false;
    box.offsets = from_buffer || offsets.empty() ? nullptr : offsets.data();
    for (int64_t axis = kColumns, dense = width; axis >= kPlanes; dense *= tile[axis--]) {
      box.length[axis] = tile[axis];
      box.from[axis] = from_buffer ? dense : axes[axis].step[kSource];
      box.to[axis] = to_buffer ? dense : axes[axis].step[kDestination];
    }
    return pipeline.loops->choose_move(width, box);
  };
  if (!converts) direct = choose(in, false, false);
  if (converts && gathers && !pipeline.source.packed) gather = choose(in, false, true);
  if (converts && scatters && !pipeline.destination.packed) scatter = choose(out, true, false);

  for (const Loop& loop : loops) outer.push_back({loop, -1});
  for (int axis = kPlanes; axis <= kColumns; ++axis) {
    if (tile[axis] == axes[axis].length) continue;
    Outer loop{axes[axis], axis};
    loop.length = (loop.length + tile[axis] - 1) / tile[axis];
    for (int64_t& step : loop.step) step *= tile[axis];
    insert_sorted(outer, loop);
  }
  // Four packed elements are whole bytes. Every row of every tile must start on such a boundary.
  int64_t starts = start[kDestination] | planes.step[kDestination] | rows.step[kDestination];
  for (const Loop& loop : outer) {
    tiles *= loop.length;
    starts |= loop.step[kDestination];
  }
  parallel = !pipeline.destination.packed || (!(starts & 3) && columns.step[kDestination] == 1);
}

}  // namespace tw::kernel
