// What happens to each element: the steps from the source's dtype to the destination's.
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

// How one side holds its elements. Only a source may have the last four.
struct Elements {
  Kind kind;
  bool packed, high_bits, swapped, negated, conjugated;
};

struct Stage {
  Step step[2];  // by whether the terms change with each element
  int affine;    // whose terms it takes; 0 if it takes none
};

struct Pipeline {
  const Loops* loops;
  Elements source, destination;
  SmallVector<Affine, kMaxAffines> affines;
  SmallVector<Stage, 12> stages;
  Step from_channel[5] = {};    // the first step, for source bytes that far apart, if there is such a one
  bool streams_itself = false;  // whether the last step heeds Terms::streams

  // Copies the affines, but not their tables, which must outlive every run.
  // Throws std::invalid_argument if the kernel cannot cast between the two kinds.
  Pipeline(const Loops& loops, Elements source, Elements destination, const Affine* affines, int count);
};

}  // namespace tw::kernel
