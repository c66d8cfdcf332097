#ifdef __x86_64__
#include "prelude.h"

#define TW_VECTOR_BYTES 32
TW_BEGIN_TARGET("avx2,f16c")
#include "table.h"
TW_END_TARGET

const tw::kernel::Loops& tw::kernel::avx2_loops() {
  static const Loops loops = make_loops("avx2");
  return loops;
}
#endif
