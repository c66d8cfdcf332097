// The order in which elements are visited: loops merged and sorted, and the innermost three cut into tiles.
#pragma once

#include "pipeline.h"

namespace tw::kernel {

// What a loop advances: bytes (elements, if packed) of the two tensors, and each Math's channel.
enum { kSource, kDestination, kFirstMath, kOperands = kFirstMath + kMaxMaths };

struct Loop {
  int64_t length = 1;
  int64_t step[kOperands] = {};
};

// Nested loops in any order, and where they start.
struct Nest {
  int64_t start[kOperands] = {};
  std::vector<Loop> loops;
};

constexpr int64_t kBufferBytes = 32 << 10;  // a tile that passes through a buffer
constexpr int64_t kMaxTerms = 2048;         // a tile whose terms are spelled out for each element

struct Plan {
  struct Outer : Loop {
    int cuts = -1;  // the tile axis that it steps along, if any
  };

  int64_t start[kOperands];
  std::vector<Outer> outer;      // outermost first
  Loop axes[3];                  // the planes, rows and columns, at their full lengths
  std::vector<int64_t> offsets;  // of the columns in the source, if they stand for several short loops
  int64_t tile[3];
  int64_t tiles = 1, bytes;  // in all; bytes read and written
  bool divisible;            // whether threads may share it: no byte lies in two tiles

  // With no stages, `direct` does it all. Otherwise a side that is not in runs goes through a buffer.
  Move direct = nullptr, gather = nullptr, scatter = nullptr;
  bool gathers = false, scatters = false;
  Step from_channel = nullptr;  // stands for the first stage and the gathering
  bool streams;                 // whether the destination is written past the caches
  bool flat = false;            // a tile is one run; otherwise each of its rows is
  bool varies[kMaxMaths] = {};  // whether the terms change within a run

  Plan(const Pipeline& pipeline, Nest nest);
};

}  // namespace tw::kernel
