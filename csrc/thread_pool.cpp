#include "thread_pool.h"

#include <stdexcept>

namespace kvrelay {
namespace {

// Long enough to bridge the gaps inside a step, short enough to leave the core to the router after it.
constexpr auto kSpinTime = std::chrono::microseconds(100);

}  // namespace

ThreadPool::ThreadPool(int num_threads, std::optional<CoreLedger> ledger)
    : ledger_(ledger), width_(num_threads) {
  if (num_threads < 1) throw std::invalid_argument("a thread pool needs at least one thread");
  workers_.resize(num_threads);
  try {
    for (int i = 1; i < num_threads; ++i) {
      threads_.emplace_back([this, i] {
        while (wait_for_tasks()) {
          claim_tasks(i);
          wait_for_core(i);
        }
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  widened_.ring();
  for (auto& thread : threads_) thread.join();
}

int ThreadPool::width() {
  if (!ledger_) return width_;
  const int share = std::min<int>(ledger_->claim(), workers_.size());
  if (share != width_ && width_.exchange(share) < share) widened_.ring();
  return share;
}

void ThreadPool::reserve_scratch(size_t bytes) {
  const size_t lines = (bytes + sizeof(CacheLine) - 1) / sizeof(CacheLine);
  if (lines <= scratch_lines_) return;
  scratch_.reset(new CacheLine[lines * workers_.size()]);
  scratch_lines_ = lines;
  for (size_t i = 0; i < workers_.size(); ++i) workers_[i].scratch = scratch_[i * lines].bytes;
}

std::byte* ThreadPool::shared_scratch(size_t bytes) {
  if (const size_t lines = bytes / sizeof(CacheLine) + 1; lines > shared_lines_) {
    shared_scratch_.reset(new CacheLine[lines]);
    shared_lines_ = lines;
  }
  return shared_scratch_[0].bytes;
}

void ThreadPool::dispatch(int num_tasks, size_t scratch_bytes, const void* body, Call call) {
  reserve_scratch(scratch_bytes);
  if (num_tasks <= 1 || threads_.empty()) {
    for (int task = 0; task < num_tasks; ++task) {
      width();  // for the claim that it makes
      call(body, task, workers_[0]);
    }
    return;
  }
  body_ = body;
  call_ = call;
  num_tasks_ = num_tasks;
  unfinished_ = num_tasks;
  unclaimed_ = num_tasks;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  claim_tasks(0);
  // A late worker may have lost its core to another process. Sleeping frees this one for it. A task may
  // take any time, so a timeout only starts another wait.
  while (!finished_.wait_until([this] { return unfinished_ == 0; }, kSpinTime, std::chrono::seconds(1))) {
  }
}

void ThreadPool::claim_tasks(int thread) {
  for (int left = unclaimed_; left > 0 && thread < width();) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    call_(body_, num_tasks_ - left, workers_[thread]);
    if (--unfinished_ == 0) finished_.ring();
    left = unclaimed_;
  }
}

bool ThreadPool::wait_for_tasks() {
  if (spin_until([this] { return unclaimed_ > 0; }, kSpinTime)) return true;
  std::unique_lock lock(mutex_);
  ++sleepers_;
  // One wake-up is enough to go back to spinning, even if the job that caused it is over by now.
  if (!stopping_ && unclaimed_ == 0) wake_.wait(lock);
  --sleepers_;
  return !stopping_;
}

// Apart from the threads that wait for tasks, since every job wakes those.
void ThreadPool::wait_for_core(int thread) {
  while (!widened_.wait_until([&] { return thread < width_ || stopping_; }, {}, std::chrono::hours(1))) {
  }
}

}  // namespace kvrelay
