#include "run.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>

#include "float_mode.h"
#include "threads.h"

namespace tw::kernel {
namespace {

// Waking a thread pays from about this many bytes, read and written. See benchmarks/scaling.py.
constexpr int64_t kBytesPerThread = 2 << 20;
// Elements between two stages. Shorter blocks keep streamed writes and arithmetic going at the same time.
constexpr int64_t kBlock = 512, kStreamedBlock = 256;

struct alignas(64) Scratch {
  uint8_t gathered[kBufferBytes], converted[kBufferBytes];
  uint8_t between[2][kBlock * 16];
  uint8_t shifts[kMaxAffines][kMaxTerms * 8], scales[kMaxAffines][kMaxTerms * 8];
};

// On the heap, since a thread's stack may be small.
Scratch* thread_scratch() {
  thread_local std::unique_ptr<Scratch> scratch;
  if (!scratch) scratch.reset(new (std::nothrow) Scratch);
  return scratch.get();
}

// Writes the shift and the scale of each element of a tile.
template <typename Float>
void expand_terms(const Affine& affine, int64_t first, const Plan& plan, int operand, const int64_t* length,
                  uint8_t* shift_bytes, uint8_t* scale_bytes) {
  auto *shifts = reinterpret_cast<Float*>(shift_bytes), *scales = reinterpret_cast<Float*>(scale_bytes);
  const int64_t plane = plan.axes[kPlanes].step[operand], row = plan.axes[kRows].step[operand];
  const int64_t column = plan.axes[kColumns].step[operand], columns = length[kColumns];
  for (int64_t p = 0; p < length[kPlanes]; ++p)
    for (int64_t r = 0; r < length[kRows]; ++r, shifts += columns, scales += columns) {
      const auto* shift = reinterpret_cast<const Float*>(affine.shifts) + first + p * plane + r * row;
      const auto* scale = reinterpret_cast<const Float*>(affine.scales) + first + p * plane + r * row;
      if (column == 0)
        std::fill_n(shifts, columns, *shift), std::fill_n(scales, columns, *scale);
      else
        for (int64_t c = 0; c < columns; ++c) shifts[c] = shift[c * column], scales[c] = scale[c * column];
    }
}

// Copies one thread's share of the tiles.
class Walker {
 public:
  Walker(const Pipeline& pipeline, const Plan& plan, const uint8_t* source, uint8_t* destination,
         Scratch& scratch)
      : pipeline_(pipeline), plan_(plan), source_(source), destination_(destination), scratch_(scratch) {
    for (auto& key : expanded_) key[0] = -1;
  }

  void walk(int64_t first, int64_t count) {
    const auto& outer = plan_.outer;
    int64_t index[64], at[kOperands], length[3];  // 64 loops of length 2 would overflow the size
    std::copy_n(plan_.start, kOperands, at);
    std::copy_n(plan_.tile, 3, length);
    // All cuts of an axis move back by its skew, which shortens the first tile and lengthens the last.
    int64_t skew[3] = {};
    if (plan_.aligns_tiles) {
      skew[kRows] = uintptr_t(source_ + at[kSource]) % 64 / plan_.axes[kRows].step[kSource];
      skew[kColumns] =
          uintptr_t(destination_ + at[kDestination]) % 64 / plan_.axes[kColumns].step[kDestination];
    }
    const auto advance = [&](size_t i, int64_t by) {
      const int64_t* step = outer[i].step;
      const int64_t before = index[i], after = index[i] += by;
      if (const int axis = outer[i].cuts; axis >= 0) {
        const auto cut = [&](int64_t n) {
          return n == outer[i].length ? plan_.axes[axis].length : n ? n * plan_.tile[axis] - skew[axis] : 0;
        };
        length[axis] = cut(after + 1) - cut(after);
        by = cut(after) - cut(before), step = plan_.axes[axis].step;
      }
      for (int o = 0; o < kOperands; ++o) at[o] += by * step[o];
    };
    for (size_t i = outer.size(); i-- > 0; first /= outer[i].length) {
      index[i] = 0;
      advance(i, first % outer[i].length);
    }
    for (tile(at, length); --count; tile(at, length)) {
      size_t i = outer.size() - 1;
      for (; index[i] + 1 == outer[i].length; --i) advance(i, -index[i]);
      advance(i, 1);
    }
#ifdef __x86_64__
    if (plan_.streams) _mm_sfence();  // streamed writes are not ordered otherwise
#endif
  }

 private:
  void tile(const int64_t* at, const int64_t* length) {
    const int64_t in_width = kWidth[pipeline_.source.kind], out_width = kWidth[pipeline_.destination.kind];
    Box box;
    for (int axis = kPlanes; axis <= kColumns; ++axis) {
      box.length[axis] = length[axis];
      box.from[axis] = plan_.axes[axis].step[kSource];
      box.to[axis] = plan_.axes[axis].step[kDestination];
    }
    box.streams = plan_.streams;
    box.offsets = plan_.offsets.empty() ? nullptr : plan_.offsets.data();
    if (plan_.direct) return plan_.direct(source_ + at[kSource], destination_ + at[kDestination], box);

    const auto make_dense = [length](int64_t* steps, int64_t width) {
      for (int axis = kColumns; axis >= kPlanes; width *= length[axis--]) steps[axis] = width;
    };
    Box gathering = box, scattering = box;
    const uint8_t* in = plan_.gathers ? scratch_.gathered : source_ + at[kSource];
    uint8_t* out = plan_.scatters ? scratch_.converted : destination_ + at[kDestination];
    if (plan_.gathers) {
      gathering.streams = false;
      make_dense(gathering.to, in_width);
      make_dense(box.from, in_width);
      if (plan_.gather)
        plan_.gather(source_ + at[kSource], scratch_.gathered, gathering);
      else
        pipeline_.loops->unpack[pipeline_.source.kind](source_, scratch_.gathered, gathering, at[kSource]);
    }
    if (plan_.scatters) make_dense(box.to, out_width);
    convert(in, out, box, at);
    if (!plan_.scatters) return;
    make_dense(scattering.from, out_width);
    if (plan_.scatter)
      plan_.scatter(out, destination_ + at[kDestination], scattering);
    else
      pipeline_.loops->pack[pipeline_.destination.kind](out, destination_, scattering, at[kDestination]);
  }

  // Runs the stages over a box whose rows are adjacent elements on both sides.
  void convert(const uint8_t* in, uint8_t* out, const Box& box, const int64_t* at) {
    const int64_t planes = box.length[kPlanes], rows = box.length[kRows], columns = box.length[kColumns];
    Terms terms[kMaxAffines];
    terms[0] = {};  // for the stages that take none
    if (!plan_.flat && !plan_.streams && pipeline_.affines.empty() && pipeline_.stages.size() == 1) {
      // A plain cast. On short rows, convert_run would take as long as the cast itself.
      const Converter cast = pipeline_.stages[0].convert[false];
      for (int64_t p = 0; p < planes; ++p)
        for (int64_t r = 0; r < rows; ++r)
          cast(in + p * box.from[kPlanes] + r * box.from[kRows],
               out + p * box.to[kPlanes] + r * box.to[kRows], columns, terms[0]);
      return;
    }
    const auto row_terms = [&](size_t m, int64_t p, int64_t r) {
      const int o = kFirstAffine + m;
      return find_terms(m, at[o] + p * plan_.axes[kPlanes].step[o] + r * plan_.axes[kRows].step[o],
                        box.length);
    };
    if (plan_.from_pixels && rows == 3 && columns >= 16) {
      for (int64_t p = 0; p < planes; ++p) {
        const Terms channels[] = {row_terms(0, p, 0), row_terms(0, p, 1), row_terms(0, p, 2)};
        plan_.from_pixels(in + p * box.from[kPlanes], out + p * box.to[kPlanes], columns, box.to[kRows],
                          channels);
      }
      return;
    }
    for (int64_t p = 0; p < planes; ++p)
      for (int64_t r = 0; r < rows; ++r) {
        for (size_t m = 0; m < pipeline_.affines.size(); ++m) terms[m] = row_terms(m, p, r);
        if (plan_.flat) return convert_run(in, out, planes * rows * columns, terms);
        convert_run(in + p * box.from[kPlanes] + r * box.from[kRows],
                    out + p * box.to[kPlanes] + r * box.to[kRows], columns, terms);
      }
  }

  Terms find_terms(size_t m, int64_t channel, const int64_t* length) {
    const Affine& affine = pipeline_.affines[m];
    if (!plan_.flat || !plan_.varies[m])
      return {&affine.shifts[channel * affine.width()], &affine.scales[channel * affine.width()],
              affine.factor, false};
    // Interleaved channels repeat from tile to tile, so their terms are expanded once.
    const int64_t key[4] = {channel, length[kPlanes], length[kRows], length[kColumns]};
    if (channel != expanded_[m][0] || !std::equal(key, key + 4, expanded_[m])) {
      const auto expand = affine.width() == 4 ? expand_terms<float> : expand_terms<double>;
      expand(affine, channel, plan_, kFirstAffine + m, length, scratch_.shifts[m], scratch_.scales[m]);
      std::copy_n(key, 4, expanded_[m]);
    }
    return {scratch_.shifts[m], scratch_.scales[m], affine.factor, false};
  }

  void convert_run(const uint8_t* in, uint8_t* out, int64_t count, Terms* terms) {
    const auto& stages = pipeline_.stages;
    if (stages.empty())
      return static_cast<void>(std::memcpy(out, in, count));  // sub-byte elements, as they are
    const int64_t width = kWidth[pipeline_.destination.kind];
    const int64_t apart =
        plan_.from_channel ? plan_.axes[kColumns].step[kSource] : kWidth[pipeline_.source.kind];
    const bool past_caches = plan_.streams && !plan_.scatters && count * width >= 512;
    // Either the stage streams its results, or they are streamed from a buffer.
    const bool in_stage = past_caches && pipeline_.stage_streams && !(uintptr_t(out) & (width - 1));
    const bool buffered = past_caches && !in_stage;
    // The elements before the first whole cache line are a block of their own.
    const int64_t head = past_caches ? (-uintptr_t(out) % 64) >> __builtin_ctzll(width) : 0;
    if (past_caches) __builtin_prefetch(out + count * width - 1);  // a line that is written only in part
    for (int64_t done = 0, size; done < count; done += size) {
      const int64_t left = count - done;
      terms[0].streams = in_stage && done >= head && left >= kStreamedGroup;
      size = done < head         ? head
             : terms[0].streams  ? left - left % kStreamedGroup
             : buffered          ? std::min(left, kStreamedBlock)
             : stages.size() > 1 ? std::min(left, kBlock)
                                 : left;
      const uint8_t* from = in + done * apart;
      for (size_t i = 0; i < stages.size(); ++i) {
        uint8_t* to = i + 1 < stages.size() || buffered ? scratch_.between[i % 2] : out + done * width;
        const Converter converter = i == 0 && plan_.from_channel
                                        ? plan_.from_channel
                                        : stages[i].convert[plan_.varies[stages[i].affine]];
        converter(from, to, size, terms[stages[i].affine]);
        from = to;
      }
      if (buffered) pipeline_.loops->stream(from, out + done * width, size * width);
      for (size_t m = 0; m < pipeline_.affines.size(); ++m) {
        const int64_t bytes = plan_.varies[m] ? size * pipeline_.affines[m].width() : 0;
        terms[m].shift = static_cast<const uint8_t*>(terms[m].shift) + bytes;
        terms[m].scale = static_cast<const uint8_t*>(terms[m].scale) + bytes;
      }
    }
  }

  const Pipeline& pipeline_;
  const Plan& plan_;
  const uint8_t* source_;
  uint8_t* destination_;
  Scratch& scratch_;
  int64_t expanded_[kMaxAffines][4];
};

}  // namespace

void run(const Pipeline& pipeline, const Plan& plan, const uint8_t* source, uint8_t* destination) {
  Scratch* own = thread_scratch();
  if (!own) throw std::bad_alloc();
  const int64_t worthwhile = plan.parallel ? std::min(plan.bytes / kBytesPerThread, plan.tiles) : 1;
  const int64_t threads = worthwhile > 1 ? std::min<int64_t>(worthwhile, thread_count()) : 1;
  if (threads == 1) {
    DefaultFloatMode float_mode;
    return Walker(pipeline, plan, source, destination, *own).walk(0, plan.tiles);
  }
  // Shares shrink as the work runs out: long ones keep threads on separate pages, and short ones keep
  // a thread that started late, or lost its core, from delaying the end.
  std::atomic<int64_t> next = 0;
  run_on_threads(static_cast<int>(threads) - 1, [&] {
    Scratch* scratch = thread_scratch();
    if (!scratch) return;
    DefaultFloatMode float_mode;
    Walker walker(pipeline, plan, source, destination, *scratch);
    for (int64_t first = next; first < plan.tiles;) {
      const int64_t count = std::max<int64_t>((plan.tiles - first) / (2 * threads), 1);
      if (!next.compare_exchange_weak(first, first + count)) continue;
      walker.walk(first, count);
      first = next;
    }
  });
}

}  // namespace tw::kernel
