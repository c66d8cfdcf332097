#include "threads.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace tw::kernel {
namespace {

std::atomic<int> wanted_threads = 0, cpu_quota = 1;

// A thread that starts in this scope leaves the program's signals to the program's threads.
class BlockedSignals {
#ifndef _WIN32  // where a signal has a thread of its own
  sigset_t before_;

 public:
  BlockedSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before_);
  }
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }
#endif
};

class Pool {
 public:
  void run_on_threads(int helpers, const std::function<void()>& work) {
    std::unique_lock lock(mutex_);
    if (work_) {  // another caller has the pool
      lock.unlock();
      return work();
    }
    grow(helpers);
    work_ = &work;
    openings_ = helpers;
    lock.unlock();
    for (int i = 0; i < helpers; ++i) opened_.notify_one();
    work();
    lock.lock();
    openings_ = 0;
    lock.unlock();
    // The helpers are on their last tiles, which take less time than it would to sleep and be woken.
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (active_ && std::chrono::steady_clock::now() < patience) std::this_thread::yield();
    lock.lock();
    finished_.wait(lock, [this] { return active_ == 0; });
    work_ = nullptr;
  }

 private:
  void grow(int size) {
    if (size_ >= size) return;
    [[maybe_unused]] BlockedSignals blocked;
    try {
      for (; size_ < size; ++size_) std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      // The system has no more threads to give; the work gets done with fewer.
    }
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      opened_.wait(lock, [this] { return openings_ > 0; });
      --openings_, ++active_;
      const std::function<void()>& work = *work_;
      lock.unlock();
      work();
      lock.lock();
      if (--active_ == 0) finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable opened_, finished_;
  const std::function<void()>* work_ = nullptr;
  int size_ = 0, openings_ = 0;
  std::atomic<int> active_ = 0;
};

// Never destroyed, since its threads outlive main.
Pool* pool = new Pool;
#ifndef _WIN32
// A forked child has none of the threads, and starts anew.
[[maybe_unused]] const int at_fork = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif

int usable_cpus() {
#ifdef __linux__
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#elif defined(_WIN32)
  // A mask has room for 64 CPUs, so it counts only if it leaves some out.
  DWORD_PTR allowed, all;
  if (GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed != all)
    return __builtin_popcountll(allowed);
#endif
  return std::max<int>(std::thread::hardware_concurrency(), 1);
}

}  // namespace

void set_thread_count(int wanted, int quota) { wanted_threads = wanted, cpu_quota = quota; }

int thread_count() {
  const int wanted = wanted_threads;
  return wanted ? wanted : std::min<int>(usable_cpus(), cpu_quota);
}

void run_on_threads(int helpers, const std::function<void()>& work) { pool->run_on_threads(helpers, work); }

}  // namespace tw::kernel
