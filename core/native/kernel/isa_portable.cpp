// The loops for any CPU. Compilers turn them into SSE2 or NEON.
#include "prelude.h"

#define TW_VECTOR_BYTES 16
#include "table.h"

namespace tw::kernel {

const Loops& portable_loops() {
  static const Loops loops = make_loops("portable");
  return loops;
}

std::vector<const Loops*> supported_loops() {
  std::vector<const Loops*> found{&portable_loops()};
#ifdef __x86_64__
  // Every CPU with AVX2 has F16C too.
  if (__builtin_cpu_supports("avx2")) found.push_back(&avx2_loops());
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    found.push_back(&avx512_loops());
#endif
  return found;
}

}  // namespace tw::kernel
