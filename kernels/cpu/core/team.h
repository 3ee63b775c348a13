// Keeps a host's threads at hand for many short loops: it takes microseconds to start one through the host.
#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>

#include "core/tensor.h"

namespace moe_fuse {

class Team {
 public:
  // Calls `work` once, which may call ParallelFor. No thread is waited for, so they need not all run at once.
  void Lead(Host& host, const std::function<void()>& work) {
    std::atomic<bool> has_leader = false, finished = false;
    host.ParallelFor(host.Threads(), [&](int64_t) {
      if (has_leader.exchange(true)) return HelpUntil([&] { return finished.load(std::memory_order_relaxed); });
      Attempt(work);
      finished = true;
    });
    if (failure_) std::rethrow_exception(failure_);
  }

  void ParallelFor(int64_t count, const std::function<void(int64_t)>& task) {
    if (count == 1) return task(0);
    task_ = &task;
    count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    untaken_.store(count, std::memory_order_release);
    HelpUntil([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  template <class Condition>
  void HelpUntil(Condition done) {
    // Longer than a decoded token's pauses. After that, the core may be wanted by the thread that is waited for.
    constexpr int kSpins = 1000;
    for (int idle = 0; !done();) {
      int64_t left = untaken_.load(std::memory_order_relaxed);
      if (left > 0 && untaken_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) {
        Attempt([&] { (*task_)(count_ - left); });
        unfinished_.fetch_sub(1, std::memory_order_release);
        idle = 0;
      } else if (idle < kSpins) {
        ++idle;
        Pause();
      } else {
        std::this_thread::yield();
      }
    }
  }

  template <class Work>
  void Attempt(const Work& work) {
    try {
      work();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
  }

  static void Pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  alignas(64) std::atomic<int64_t> untaken_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  alignas(64) std::mutex mutex_;
  std::exception_ptr failure_;
};

}  // namespace moe_fuse
