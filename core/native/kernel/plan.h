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

constexpr int64_t kBufferBytes = 32 << 10;  // a tile that passes through a buffer
constexpr int64_t kMaxOffsets = 1024;       // columns whose places in the source are listed
constexpr int64_t kMaxTerms = 2048;         // a tile whose terms are spelled out for each element

struct Plan {
  struct Outer : Loop {
    int cuts;  // the tile axis that it steps along, or -1
  };

  int64_t start[kOperands];
  SmallVector<Outer, 6> outer;  // outermost first
  Loop axes[3];                 // the planes, rows and columns, at their full lengths
  int64_t tile[3];
  int64_t tiles = 1, bytes;  // in all; bytes read and written
  bool divisible;            // whether threads may share it: no byte lies in two tiles

  // With no stages, `direct` does it all. Otherwise a side that is not in runs goes through a buffer.
  Move direct = nullptr, gather = nullptr, scatter = nullptr;
  bool gathers = false, scatters = false;
  Step from_channel = nullptr;      // stands for the first stage and the gathering
  PixelStep from_pixels = nullptr;  // converts all three rows of a tile at once
  bool streams;                     // whether the destination is written past the caches
  bool aligns = false;  // whether tiles are cut at cache lines: the source's for rows, else the destination's
  bool flat = false;    // a tile is one run; otherwise each of its rows is
  bool varies[kMaxAffines] = {};  // whether the terms change within a run
  // Where each column lies in the source, if the columns stand for several short loops.
  SmallVector<int64_t, kMaxOffsets> offsets;

  Plan(const Pipeline& pipeline, const Nest& nest);
};

}  // namespace tw::kernel
