// Executes a plan.
#pragma once

#include "plan.h"

namespace tw::kernel {

// Source and destination must not overlap.
// Throws std::bad_alloc, before any write, if the thread has no scratch memory.
void run(const Pipeline& pipeline, const Plan& plan, const uint8_t* source, uint8_t* destination);

}  // namespace tw::kernel
