#ifdef __x86_64__
#include "prelude.h"

#define TW_VECTOR_BYTES 64
#if defined(__clang__) && __clang_major__ >= 18 && __clang_major__ <= 21
// These count the 512-bit registers as a feature of their own, which Zig turns off.
TW_BEGIN_TARGET("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl,evex512")
#else
TW_BEGIN_TARGET("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif
#include "table.h"
TW_END_TARGET

const tw::kernel::Loops& tw::kernel::avx512_loops() {
  static const Loops loops = make_loops("avx512");
  return loops;
}
#endif
