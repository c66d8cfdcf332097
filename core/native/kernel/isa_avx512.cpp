#ifdef __x86_64__
#include "prelude.h"

#define TW_VECTOR_BYTES 64
TW_BEGIN_TARGET("avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "table.h"
TW_END_TARGET

const tw::kernel::Loops& tw::kernel::avx512_loops() {
  static const Loops loops = make_loops("avx512");
  return loops;
}
#endif
