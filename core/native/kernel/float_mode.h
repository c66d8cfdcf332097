#pragma once

#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tw::kernel {

// Sets the default rounding and subnormal handling for a scope. A thread may have changed them, as
// torch.set_flush_denormal does, and results must not depend on that.
class DefaultFloatMode {
#ifdef __x86_64__
  static constexpr unsigned kStandard = 0x1f80, kFlags = 0x3f;
  const unsigned saved_ = _mm_getcsr();

 public:
  DefaultFloatMode() {
    if ((saved_ & ~kFlags) != kStandard) _mm_setcsr(kStandard);
  }
  ~DefaultFloatMode() {
    if ((saved_ & ~kFlags) != kStandard) _mm_setcsr(saved_);
  }
#else
  std::fenv_t saved_;

 public:
  DefaultFloatMode() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }
#endif
};

}  // namespace tw::kernel
