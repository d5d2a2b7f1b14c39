// A set-associative cache of a table's rows, within a budget of bytes.
#pragma once

#include <cstring>

#include "lane/mapping.h"

namespace kvrelay {

// Each use of a row has a stamp, and a new row replaces the oldest of its set unless that one is newer.
// Decode rows are stamped with the time. A prompt's rows are all stamped kPrompt, older than any time, so
// however many there are, they push out only each other.
class RowCache {
 public:
  static constexpr uint64_t kPrompt = 1;  // an empty way has 0

  RowCache(size_t budget_bytes, size_t row_bytes, size_t table_rows)
      : row_bytes_(row_bytes),
        num_sets_(std::min<size_t>(
            {budget_bytes / (sizeof(Set) + kWays * row_bytes), table_rows / 2 + 1, UINT32_MAX})),
        sets_(resident_zeros<Set>(num_sets_)),
        rows_(resident_zeros<std::byte>(num_sets_ * kWays * row_bytes)) {}

  void prefetch(int64_t row) const { __builtin_prefetch(&sets_[set_of(row)]); }

  // Null on a miss. Valid until the next insert.
  const std::byte* find(int64_t row, uint64_t stamp) {
    const size_t index = set_of(row);
    Set& set = sets_[index];
    for (int way = 0; way < kWays; ++way) {
      if (set.keys[way] != row + 1) continue;
      set.stamps[way] = std::max(set.stamps[way], stamp);
      return bytes_of(index, way);
    }
    return nullptr;
  }

  // The row must not be there yet.
  void insert(int64_t row, uint64_t stamp, const std::byte* bytes) {
    if (num_sets_ == 0) return;
    const size_t index = set_of(row);
    Set& set = sets_[index];
    // Among equally old ways, each insert starts from another.
    int oldest = ++num_inserts_ % kWays;
    for (int way = 0; way < kWays; ++way) {
      if (set.stamps[way] < set.stamps[oldest]) oldest = way;
    }
    if (set.stamps[oldest] > stamp) return;
    set.keys[oldest] = row + 1;
    set.stamps[oldest] = stamp;
    std::memcpy(bytes_of(index, oldest), bytes, row_bytes_);
  }

 private:
  static constexpr int kWays = 8;
  struct Set {
    int64_t keys[kWays];  // the row id plus 1
    uint64_t stamps[kWays];
  };

  size_t set_of(int64_t row) const { return (uint64_t(row) * 0x9e3779b97f4a7c15 >> 32) * num_sets_ >> 32; }
  std::byte* bytes_of(size_t set, int way) const { return &rows_[(set * kWays + way) * row_bytes_]; }

  const size_t row_bytes_, num_sets_;
  Mapped<Set> sets_;  // has one empty set even if the budget is 0
  Mapped<std::byte> rows_;
  size_t num_inserts_ = 0;
};

}  // namespace kvrelay
