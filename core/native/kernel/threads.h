// The kernel's threads. They start on first use, and sleep, never spin, between jobs.
#pragma once

#include <functional>

namespace tw::kernel {

// `wanted` is the user's choice, or 0 for the CPUs that the caller may run on, up to `quota`.
void set_thread_count(int wanted, int quota);
int thread_count();

// Calls `work` on this thread and on up to `helpers` others, and returns when all calls have.
// A helper that is busy or slow to wake is skipped, so one call must be able to do all the work.
void run_on_threads(int helpers, const std::function<void()>& work);

}  // namespace tw::kernel
