// The order in which elements are visited: loops merged and sorted, and the innermost three cut into tiles.
#pragma once

#include "pipeline.h"

namespace tw::kernel {

// What a loop advances: bytes (elements, if packed) of the two tensors, and each Affine's channel.
enum { kSource, kDestination, kFirstAffine, kOperands = kFirstAffine + kMaxAffines };

struct Loop {
  int64_t length;
  int64_t step[kOperands];
};
using LoopList = SmallVector<Loop, 6>;

// Nested loops in any order, each of length 1 or more, and where they start.
struct Nest {
  int64_t start[kOperands] = {};
  LoopList loops;
};

// The same elements in the fewest loops, outermost first. No loop has length 1 or a negative destination
// step, so the destination is written from its start to its end.
Nest merged(const Nest& nest);

constexpr int64_t kBufferBytes = 32 << 10;  // the most that a tile holds if it passes through a buffer
constexpr int64_t kMaxOffsets = 1024;       // the most columns that Plan::offsets lists
constexpr int64_t kMaxTerms = 2048;  // the most elements in a tile whose terms are expanded, one for each

struct Plan {
  struct Outer : Loop {
    int cuts;  // the axis that this loop cuts into tiles, or -1
  };

  int64_t start[kOperands];
  SmallVector<Outer, 6> outer;  // outermost first
  Loop axes[3];                 // the planes, rows and columns, at their full lengths
  int64_t tile[3];
  int64_t tiles = 1, bytes;  // in all; bytes read and written
  bool parallel;             // whether threads may share the tiles: no byte lies in two of them

  // With no stages, `direct` copies each tile. Stages need runs of adjacent elements, so a source that has
  // none is gathered into a buffer, and such a destination is scattered from one.
  Move direct = nullptr, gather = nullptr, scatter = nullptr;
  bool gathers = false, scatters = false;
  Converter from_channel = nullptr;      // replaces the gathering and the first stage
  PixelConverter from_pixels = nullptr;  // converts all three rows of a tile at once
  bool streams;                          // whether to write with non-temporal stores
  bool aligns_tiles = false;      // whether tiles start at cache lines, in the source and the destination
  bool flat = false;              // whether a whole tile is one run, rather than each of its rows
  bool varies[kMaxAffines] = {};  // whether the terms change within a run
  // Where each column lies in the source, if the columns stand for several short loops.
  SmallVector<int64_t, kMaxOffsets> offsets;

  Plan(const Pipeline& pipeline, const Nest& nest);
};

}  // namespace tw::kernel
