// The loops for any CPU. Compilers turn them into SSE2 or NEON.
#include "prelude.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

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
  // Not __builtin_cpu_supports, which needs a library that clang does not link on Windows.
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_F16C)) return found;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return found;
  // The registers that the system saves when it switches threads.
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (has(saved, kYmm) && has(b, bit_AVX2)) found.push_back(&avx2_loops());
  if (has(saved, kZmm) && has(b, bit_AVX2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
    found.push_back(&avx512_loops());
#endif
  return found;
}

}  // namespace tw::kernel
