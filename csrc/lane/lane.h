// The n-gram lane: one thread that turns a forward's tokens into their table rows while the model computes.
//
// The two sides share buffers, and hand them over with numbers. The model's side writes a request and raises
// `requested`. The lane copies it and raises `accepted`, waits until every rank has `released` the last
// result, fills each rank's buffer and raises its `ready`. No wait is longer than the timeout.
//
// Those buffers and numbers lie in one block of memory, which a GPU or another rank's process can map.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <span>
#include <thread>

#include "lane/row_cache.h"
#include "lane/table.h"
#include "waiting.h"

namespace kvrelay {

struct LaneSettings {
  int32_t eos, vocab_size;
  int max_tokens, max_sequences;  // in one request
  int max_decode_tokens;          // a sequence with more in one request is a prompt, to the row cache
  int num_ranks;
  size_t cache_bytes;  // over all tables
  Clock::duration spin, timeout;
};

// A whole request failed. The lane serves on.
struct LaneError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One token's rows are bad, and zeros stand in their place.
struct TokenFault {
  enum Kind { kBadToken, kUnsoundRow, kUnreadableRow } kind;
  int token;
  int64_t row;

  std::string message() const;
};

class Lane {
 public:
  using Tokens = std::span<const int32_t>;
  static constexpr std::array kCounterNames = {
      "requests", "rows",    "hits",       "misses",    "cold_pages", "prefetched_pages",
      "errors",   "hash_ns", "release_ns", "gather_ns", "publish_ns", "worst_ns"};
  static constexpr int kMaxWindow = 64;  // tokens in a draft window, with their context
  enum Outcome : uint64_t { kServed, kMalformed, kNotReleased, kNumOutcomes };

  Lane(std::vector<TableSpec> tables, const LaneSettings& settings);
  ~Lane();

  const Table& table(int index) const { return sources_.at(index).table; }
  int context_length() const { return table(0).ngram_size() - 1; }
  int max_tokens() const { return settings_.max_tokens; }

  // The shared block, and where each part that one rank uses starts and ends in it.
  std::span<std::byte> shared_memory() const { return shared_->bytes(); }
  int shared_descriptor() const { return shared_->descriptor(); }
  std::map<std::string, std::pair<size_t, size_t>> layout(int rank) const;

  // These three are for one thread. `context` has the tokens just before each sequence's first, oldest first,
  // with EOS where there are none.
  void submit(Tokens token_ids, Tokens query_starts, Tokens context);
  // In place of `submit`: a device is about to write a request. It can't wake the lane, so the lane polls.
  void expect();
  // Starts reading the rows of `window`'s tokens, after its context. It never waits, and may do nothing.
  void prefetch(Tokens window);

  // These are for each rank's own thread. `wait` is for the latest request. Its result and faults last until
  // `release`, or until a `wait` for a later one.
  void wait(int rank);
  const std::byte* result(int rank, int table) const;  // [tokens, heads, one raw row]
  const std::vector<TokenFault>& faults(int rank) const { return ranks_.at(rank).faults; }
  void release(int rank);

  // From any thread.
  std::map<std::string, uint64_t> counters() const;

 private:
  enum Counter {
    kRequests,
    kRows,
    kHits,
    kMisses,
    kColdPages,
    kPrefetchedPages,
    kErrors,
    kHashNs,
    kReleaseNs,
    kGatherNs,
    kPublishNs,
    kWorstNs,
    kNumCounters
  };

  struct Source {
    Source(TableSpec spec, size_t cache_bytes)
        : table(std::move(spec)), cache(cache_bytes, table.row_bytes(), table.num_rows()) {}
    Table table;
    RowCache cache;
    size_t result_offset = 0;
    std::vector<int64_t> row_ids;  // of the request in hand: [tokens, heads]; -1 for a bad token
  };

  struct Rank {
    std::atomic<uint64_t>* ready;  // a request's number times kNumOutcomes, plus its outcome
    std::byte* rows;
    std::vector<TokenFault> faults;
    uint64_t awaited = 0;  // the request that it last waited for
    alignas(64) std::atomic<uint64_t> released{0};
  };

  struct Mailbox {
    alignas(64) std::atomic<uint64_t> requested{0};
    alignas(64) std::atomic<uint64_t> accepted{0};
    alignas(64) int32_t sizes[2] = {};  // tokens and sequences
  };

  struct Window {
    int length;
    int32_t tokens[kMaxWindow];
  };

  void share_buffers(size_t result_bytes);
  void run();
  void serve(uint64_t number);
  bool hash_request(uint64_t stamp);
  void gather(Source& source, std::byte* out);
  void read_misses(Source& source, std::byte* out);
  void read_ahead(Window window);
  void count(Counter counter, uint64_t amount);

  const LaneSettings settings_;
  std::deque<Source> sources_;
  std::deque<Rank> ranks_;

  // The request buffer.
  std::optional<SharedZeros> shared_;
  Mailbox* mail_;
  std::span<int32_t> token_ids_, query_starts_, context_;
  std::atomic<Clock::time_point> submitted_at_;
  std::atomic<uint64_t> expected_{0};  // the number of a request to poll for

  // The draft ring.
  std::array<Window, 64> windows_;
  alignas(64) std::atomic<uint64_t> windows_pushed_{0};
  alignas(64) std::atomic<uint64_t> windows_taken_{0};

  // The lane's own.
  std::vector<int32_t> history_;                    // one sequence's context and tokens
  std::vector<uint64_t> stamps_;                    // for the row cache, by token
  std::vector<std::pair<int64_t, size_t>> misses_;  // a row id, and its place in the result
  std::vector<TokenFault> faults_;
  std::array<std::atomic<uint64_t>, kNumCounters> counters_{};

  std::atomic<bool> stopping_{false};
  Bell lane_bell_, model_bell_;
  std::thread thread_;
};

}  // namespace kvrelay
