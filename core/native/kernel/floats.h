#pragma once

#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tw::kernel {

// A thread may flush subnormals to zero, as after torch.set_flush_denormal. The results must not.
class StandardFloats {
#ifdef __x86_64__
  static constexpr unsigned kStandard = 0x1f80, kFlags = 0x3f;
  const unsigned saved_ = _mm_getcsr();

 public:
  StandardFloats() {
    if ((saved_ & ~kFlags) != kStandard) _mm_setcsr(kStandard);
  }
  ~StandardFloats() {
    if ((saved_ & ~kFlags) != kStandard) _mm_setcsr(saved_);
  }
#else
  std::fenv_t saved_;

 public:
  StandardFloats() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~StandardFloats() { std::fesetenv(&saved_); }
#endif
};

}  // namespace tw::kernel
