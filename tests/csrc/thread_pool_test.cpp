// The thread pool and the ledger of cores. It prints "all passed", or else the first check that failed.
#include "thread_pool.h"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <latch>
#include <set>

#define CHECK(condition)                                \
  if (!(condition)) {                                   \
    std::printf("line %d: %s\n", __LINE__, #condition); \
    std::exit(1);                                       \
  }

namespace kvrelay {
namespace {

constexpr Clock::rep kForEver = std::numeric_limits<Clock::rep>::max();

void busy_pods_divide_every_core_and_none_gets_less_than_one() {
  for (int num_cores = 1; num_cores < 12; ++num_cores) {
    for (unsigned busy = 1; busy < 16; ++busy) {
      std::array<CoreLedger::Entry, 4> entries{};
      const auto now = Clock::now();
      std::vector<int> shares;
      for (int turn = 0; turn < 2; ++turn) {
        shares.clear();
        for (int pod = 0; pod < 4; ++pod) {
          if (busy >> pod & 1) shares.push_back(CoreLedger(entries, pod, num_cores).claim(now));
        }
      }
      int sum = 0;
      for (const int share : shares) sum += share;
      CHECK(sum == std::max<int>(num_cores, shares.size()));
      CHECK(std::ranges::is_sorted(shares) && shares.front() >= std::max(1, shares.back() - 1));
    }
  }
}

void the_cores_of_a_pod_that_says_no_more_come_back() {
  std::array<CoreLedger::Entry, 2> entries{};
  const CoreLedger frozen(entries, 0, 8), other(entries, 1, 8);
  const auto start = Clock::now();
  CHECK(frozen.claim(start) == 8);
  CHECK(other.claim(start + CoreLedger::kClaimTime / 2) == 4);
  CHECK(other.claim(start + CoreLedger::kClaimTime) == 8);
  CHECK(frozen.claim(start + CoreLedger::kClaimTime) == 4);
}

void threads_give_way_after_their_task_and_return_within_the_job() {
  constexpr int kThreads = 4, kShared = 200;
  std::array<CoreLedger::Entry, 2> entries{};
  ThreadPool pool(kThreads, CoreLedger(entries, 0, kThreads));
  for (int job = 0; job < 20; ++job) {
    // Each latch opens only once all four threads are in a task.
    std::latch alone(kThreads), rival_has_come(kThreads), alone_again(kThreads), shared_are_done(kShared);
    std::array<const Worker*, kShared> workers{};
    pool.run(kThreads + kShared + 2 + 2 * kThreads, 0, [&](int task, Worker& worker) {
      if (task < kThreads) {
        alone.arrive_and_wait();
        entries[1].busy_until = kForEver;
        rival_has_come.arrive_and_wait();
      } else if ((task -= kThreads) < kShared) {
        workers[task] = &worker;
        std::this_thread::yield();
        shared_are_done.count_down();
      } else if ((task -= kShared) < 2) {
        shared_are_done.wait();
        entries[1].busy_until = 0;
      } else if (task - 2 < kThreads) {
        alone_again.arrive_and_wait();
      }
    });
    CHECK(std::set(workers.begin(), workers.end()).size() <= kThreads / 2);
  }
  entries[1].busy_until = kForEver;  // so that the pool ends with threads at rest
  pool.run(100, 0, [](int, Worker&) { std::this_thread::yield(); });
}

}  // namespace
}  // namespace kvrelay

int main() {
  using namespace kvrelay;
  busy_pods_divide_every_core_and_none_gets_less_than_one();
  the_cores_of_a_pod_that_says_no_more_come_back();
  threads_give_way_after_their_task_and_return_within_the_job();
  std::puts("all passed");
}
