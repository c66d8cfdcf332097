// What happens to each element: the stages from the source's dtype to the destination's.
#pragma once

#include "loops.h"
#include "small_vector.h"

namespace tw::kernel {

constexpr int kMaxAffines = 3;  // dequantize, normalize, quantize

// One arithmetic operation, with a shift and a scale for each channel.
struct Affine {
  Operation operation;
  double factor;
  const uint8_t *shifts, *scales;  // floats, or doubles for kNormalizeDouble; not owned
  int64_t channels;

  int width() const { return operation == kNormalizeDouble ? 8 : 4; }
};

// How a tensor stores its elements. Only a source may have the flags from `high_bits` on.
struct Elements {
  Kind kind;
  bool packed, high_bits, swapped, negated, conjugated;
};

struct Stage {
  Converter convert[2];  // by whether each element has its own terms
  int affine;            // the index of the Affine that supplies the terms; 0 if the stage needs none
};

struct Pipeline {
  const Loops* loops;
  Elements source, destination;
  SmallVector<Affine, kMaxAffines> affines;
  SmallVector<Stage, 12> stages;
  Converter from_channel[5] = {};  // the first stage for source bytes that lie 3 or 4 apart, or null
  bool stage_streams = false;      // whether the only stage obeys Terms::streams

  // Copies the affines, but not their tables, which must outlive every run.
  // Throws std::invalid_argument if the kernel cannot cast between the two kinds.
  Pipeline(const Loops& loops, Elements source, Elements destination, const Affine* affines, int count);
};

}  // namespace tw::kernel
