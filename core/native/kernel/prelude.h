// What each isa_*.cpp includes before it enables its instruction set. Library code compiled after that
// point could be shared by the linker with a CPU that lacks them.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "loops.h"

#ifndef __clang__
// GCC 12 warns of its own AVX-512 header's undefined vectors.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#define TW_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TW_BEGIN_TARGET(features) \
  TW_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TW_END_TARGET TW_PRAGMA(clang attribute pop)
#define TW_INDEPENDENT TW_PRAGMA(clang loop vectorize(assume_safety))
#else
#define TW_BEGIN_TARGET(features) TW_PRAGMA(GCC push_options) TW_PRAGMA(GCC target(features))
#define TW_END_TARGET TW_PRAGMA(GCC pop_options)
#define TW_INDEPENDENT TW_PRAGMA(GCC ivdep)  // the next loop's reads and writes do not overlap
#endif

#define TW_INLINE [[gnu::always_inline]] inline
