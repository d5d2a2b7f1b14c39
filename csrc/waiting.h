// Waiting for another thread: spin briefly, then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace kvrelay {

using Clock = std::chrono::steady_clock;

// Returns whether `done` came true in time.
template <class Condition>
bool spin_until(const Condition& done, Clock::duration limit) {
  const auto deadline = Clock::now() + limit;
  do {
    for (int i = 0; i < 32; ++i) {
      if (done()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  } while (Clock::now() < deadline);
  return false;
}

// The condition reads sequentially consistent atomics, and whoever changes one rings afterwards. While the
// waiter is still spinning, ringing costs one load.
class Bell {
 public:
  void ring() {
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

  template <class Condition>
  bool wait_until(const Condition& done, Clock::duration spin, Clock::duration timeout) {
    if (spin_until(done, spin)) return true;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    const bool in_time = wake_.wait_for(lock, timeout, done);
    --sleepers_;
    return in_time;
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace kvrelay
