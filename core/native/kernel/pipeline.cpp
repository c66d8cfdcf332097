#include "pipeline.h"

#include <stdexcept>

namespace tw::kernel {
namespace {

bool is_integer(Kind kind) { return kind >= kInt8 && kind <= kUInt64; }
bool is_narrow_float(Kind kind) { return kind >= kFloat16 && kind <= kE2M1; }
bool is_sub_byte_integer(Kind kind) { return kind >= kInt4 && kind <= kUInt2; }
bool is_complex(Kind kind) { return kind >= kComplex64; }

class Builder {
 public:
  Builder(Pipeline& pipeline)
      : loops_(*pipeline.loops),
        stages_(pipeline.stages),
        from_channel_(pipeline.from_channel),
        kind_(pipeline.source.kind) {}

  void add(Converter converter, Kind result) {
    if (!converter) throw std::invalid_argument("the kernel cannot cast between these dtypes");
    stages_.push_back({{converter, converter}, 0});
    kind_ = result;
  }

  // Turns stored elements into plain values.
  void resolve(const Elements& source) {
    if (source.swapped) add(loops_.swap_bytes[kind_], kind_);
    if (source.high_bits) add(loops_.clear_high_bits[kind_], kind_);
    if (source.negated && is_narrow_float(kind_)) cast(kFloat32);
    if (source.negated) add(loops_.negate[kind_], kind_);
    if (source.conjugated && is_complex(kind_)) add(loops_.conjugate[kind_], kind_);
  }

  // Each intermediate kind holds the value exactly or rounded to odd, so the result is rounded only once.
  void cast(Kind to) {
    while (kind_ != to) {
      if (is_integer(kind_) && is_integer(to) && kWidth[kind_] == kWidth[to])
        kind_ = to;  // the same bits
      else if (Converter direct = loops_.cast[kind_][to])
        add(direct, to);
      else if (is_complex(kind_))
        add(nullptr, to);
      else if (is_narrow_float(kind_))
        cast(kFloat32);
      else if (is_sub_byte_integer(kind_))
        cast(kInt8);
      else if (is_complex(to))
        cast(to == kComplex64 ? kFloat32 : kFloat64);
      else if (is_narrow_float(to) && loops_.to_odd[kind_])
        add(loops_.to_odd[kind_], kind_ == kInt64 || kind_ == kUInt64 ? kFloat64 : kFloat32);
      else if (is_narrow_float(to))
        cast(kFloat32);
      else if (kind_ != kFloat32 && kind_ != kFloat64)
        cast(kInt8);
      else
        cast(kInt8), add(loops_.clamp[to], to);
    }
  }

  void compute(const Affine& affine, int index, Kind destination) {
    const auto& converters = loops_.affine[affine.operation];
    const Kind work = affine.operation == kNormalizeDouble ? kFloat64 : kFloat32;
    const bool quantizes = affine.operation == kQuantize || affine.operation == kQuantizeFloat;
    if (is_sub_byte_integer(kind_)) cast(kInt8);
    if (quantizes || !converters[kind_][0]) cast(work);
    const Kind stored = is_sub_byte_integer(destination) ? kInt8 : destination;
    const Kind end = !quantizes ? kind_ : converters[stored][0] ? stored : work;
    const bool from_bytes = affine.operation == kNormalize && end == kUInt8;
    for (int apart = 0; from_bytes && stages_.empty() && apart < 5; ++apart)
      from_channel_[apart] = loops_.normalize_channel[apart];
    stages_.push_back({{converters[end][0], converters[end][1]}, index});
    kind_ = quantizes ? end : work;
    if (quantizes && is_sub_byte_integer(destination)) add(loops_.clamp[destination], destination);
  }

 private:
  const Loops& loops_;
  decltype(Pipeline::stages)& stages_;
  Converter* from_channel_;
  Kind kind_;
};

}  // namespace

Pipeline::Pipeline(const Loops& loops, Elements source, Elements destination, const Affine* given, int count)
    : loops(&loops), source(source), destination(destination) {
  Builder builder(*this);
  builder.resolve(source);
  for (int i = 0; i < count; ++i) {
    affines.push_back(given[i]);
    builder.compute(given[i], i, destination.kind);
  }
  builder.cast(destination.kind);
  if (source.kind == kBool && stages.empty()) builder.add(loops.cast[kBool][kBool], kBool);  // to 0 or 1
  stage_streams = count == 1 && stages.size() == 1 && given->operation != kNormalizeDouble;
}

}  // namespace tw::kernel
