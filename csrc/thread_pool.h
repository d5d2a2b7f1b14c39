// Threads that claim the tasks of one job at a time from a shared counter.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core_ledger.h"
#include "waiting.h"

namespace kvrelay {

// What one thread keeps between tasks.
struct alignas(64) Worker {
  std::byte* scratch = nullptr;  // 64-byte aligned, as large as the job asked for
};

// A job ends when its tasks are done, not when every thread has checked in, so a thread that has lost
// its core to another process delays nobody unless it is inside a task. One caller at a time.
//
// With a ledger, a thread asks it before each task, and rests while the pod's share leaves no core for it.
class ThreadPool {
 public:
  explicit ThreadPool(int num_threads, std::optional<CoreLedger> ledger = {});
  ~ThreadPool();

  // The threads that may work now.
  int width();

  // Memory for the caller to pass from one job to the next. It is 64-byte aligned, and valid until the next
  // call.
  std::byte* shared_scratch(size_t bytes);

  // Calls body(task, worker) for each task in [0, num_tasks). The caller works too. `body` must not throw.
  template <class Body>
  void run(int num_tasks, size_t scratch_bytes, const Body& body) {
    dispatch(num_tasks, scratch_bytes, &body, [](const void* erased, int task, Worker& worker) {
      (*static_cast<const Body*>(erased))(task, worker);
    });
  }

 private:
  using Call = void (*)(const void*, int, Worker&);
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };

  void dispatch(int num_tasks, size_t scratch_bytes, const void* body, Call call);
  void reserve_scratch(size_t bytes);
  void claim_tasks(int thread);
  bool wait_for_tasks();
  void wait_for_core(int thread);
  void stop();

  const std::optional<CoreLedger> ledger_;
  std::vector<Worker> workers_;
  std::vector<std::thread> threads_;
  std::unique_ptr<CacheLine[]> scratch_, shared_scratch_;
  size_t scratch_lines_ = 0, shared_lines_ = 0;

  // Read only by a thread that holds a task, which keeps the job from ending.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  int num_tasks_ = 0;

  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<bool> stopping_{false};
  Bell finished_;

  alignas(64) std::atomic<int> width_;  // as the ledger last gave it
  Bell widened_;
};

}  // namespace kvrelay
