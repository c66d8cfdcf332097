// What happens to each element: the steps from the source's dtype to the destination's.
#pragma once

#include "loops.h"

namespace tw::kernel {

constexpr int kMaxMaths = 3;  // dequantize, normalize, quantize

// One arithmetic operation, with a shift and a scale for each channel.
struct Math {
  Operation operation;
  double factor;
  std::vector<uint8_t> shifts, scales;  // floats, or doubles for kNormalizeDouble

  int width() const { return operation == kNormalizeDouble ? 8 : 4; }
  int64_t channels() const { return static_cast<int64_t>(scales.size()) / width(); }
};

// How one side holds its elements. Only a source may have the last four.
struct Elements {
  Kind kind;
  bool packed, high_bits, swapped, negated, conjugated;
};

struct Stage {
  Step step[2];  // by whether the terms change with each element
  int math;      // whose terms it takes; 0 if it takes none
};

struct Pipeline {
  const Loops* loops;
  Elements source, destination;
  std::vector<Math> maths;
  std::vector<Stage> stages;
  Step from_channel[5] = {};    // the first step, for source bytes that far apart, if there is such a one
  bool streams_itself = false;  // whether the last step heeds Terms::streams

  // Throws std::invalid_argument if no steps lead there.
  Pipeline(const Loops& loops, Elements source, Elements destination, std::vector<Math> maths);
};

}  // namespace tw::kernel
