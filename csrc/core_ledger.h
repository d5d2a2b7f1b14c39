// How the pods of one machine divide its cores, from moment to moment.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>

#include "waiting.h"

namespace kvrelay {

// One pod's view of the ledger, which lies in memory that they all map. The pods that are at work have equal
// shares of the cores, and the later pods get those left over.
//
// Nobody owns a core or holds a lock. A pod only keeps saying that it is at work, so one that is idle, dead
// or frozen drops out by itself.
class CoreLedger {
 public:
  // One for each pod: the time until which it counts as at work.
  struct alignas(64) Entry {
    std::atomic<Clock::rep> busy_until;
  };
  static_assert(std::atomic<Clock::rep>::is_always_lock_free);

  // It bridges a long task, and the Python between two forwards.
  static constexpr Clock::duration kClaimTime = std::chrono::milliseconds(20);

  CoreLedger(std::span<Entry> entries, int pod, int num_cores)
      : entries_(entries), pod_(pod), num_cores_(num_cores) {}

  // Says that this pod is at work, and returns how many cores it may use: at least one.
  int claim(Clock::time_point time = Clock::now()) const {
    const Clock::rep now = time.time_since_epoch().count(), until = now + kClaimTime.count();
    // Every thread of every pod reads the entry, so it is written seldom.
    if (until - entries_[pod_].busy_until > kClaimTime.count() / 16) entries_[pod_].busy_until = until;
    int num_busy = 1, num_later = 0;
    for (int other = 0; other < int(entries_.size()); ++other) {
      const bool is_busy = other != pod_ && entries_[other].busy_until > now;
      num_busy += is_busy;
      num_later += is_busy && other > pod_;
    }
    return std::max(1, num_cores_ / num_busy + (num_later < num_cores_ % num_busy));
  }

 private:
  std::span<Entry> entries_;
  int pod_, num_cores_;
};

}  // namespace kvrelay
