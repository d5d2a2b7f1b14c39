#include "lane/lane.h"

#include <sys/resource.h>

#include <utility>

namespace kvrelay {
namespace {

constexpr auto kModelSpin = std::chrono::microseconds(20);

// The pages that this thread has had read from a disk.
uint64_t pages_from_disk() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_inblock * 512 / kPageBytes;
}

size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

}  // namespace

std::string TokenFault::message() const {
  if (kind == kBadToken) return "the n-gram lane was sent a token id outside the vocabulary";
  return "row " + std::to_string(row) + " of the n-gram table " +
         (kind == kUnsoundRow ? "is damaged: a value is NaN, infinite or too large"
                              : "cannot be read from its file");
}

Lane::Lane(std::vector<TableSpec> tables, const LaneSettings& settings) : settings_(settings) {
  if (tables.empty() || std::min({settings.max_tokens, settings.max_sequences, settings.num_ranks}) < 1) {
    throw std::invalid_argument("a lane needs a table, a rank, and room for a token");
  }
  size_t result_bytes = 0;
  for (TableSpec& spec : tables) {
    Source& source = sources_.emplace_back(std::move(spec), settings.cache_bytes / tables.size());
    if (source.table.ngram_size() != table(0).ngram_size()) {
      throw std::invalid_argument("a lane's tables must have one n-gram size");
    }
    source.result_offset = result_bytes;
    result_bytes += whole_lines(source.table.row_bytes() * source.table.num_heads() * settings.max_tokens);
  }
  share_buffers(result_bytes);
  thread_ = std::thread([this] { run(); });
}

void Lane::share_buffers(size_t result_bytes) {
  const size_t num_sequences = settings_.max_sequences;
  const std::pair<std::span<int32_t>*, size_t> lists[] = {{&token_ids_, settings_.max_tokens},
                                                          {&query_starts_, num_sequences + 1},
                                                          {&context_, num_sequences * context_length()}};
  size_t bytes = sizeof(Mailbox) + settings_.num_ranks * (64 + result_bytes);
  for (const auto& [list, length] : lists) bytes += whole_lines(length * sizeof(int32_t));

  std::byte* next = shared_.emplace(bytes).bytes().data();
  const auto take = [&](size_t size) { return std::exchange(next, next + whole_lines(size)); };
  mail_ = new (take(sizeof(Mailbox))) Mailbox;
  for (const auto& [list, length] : lists) {
    *list = {reinterpret_cast<int32_t*>(take(length * sizeof(int32_t))), length};
  }
  for (int index = 0; index < settings_.num_ranks; ++index) {
    Rank& rank = ranks_.emplace_back();
    rank.ready = new (take(sizeof *rank.ready)) std::atomic<uint64_t>{0};
    rank.rows = take(result_bytes);
  }
}

std::map<std::string, std::pair<size_t, size_t>> Lane::layout(int rank) const {
  std::map<std::string, std::pair<size_t, size_t>> parts;
  const auto add = [&](const std::string& name, const void* start, size_t bytes) {
    const size_t offset = static_cast<const std::byte*>(start) - shared_memory().data();
    parts[name] = {offset, offset + bytes};
  };
  add("requested", &mail_->requested, sizeof(uint64_t));
  add("accepted", &mail_->accepted, sizeof(uint64_t));
  add("ready", ranks_.at(rank).ready, sizeof(uint64_t));
  add("sizes", mail_->sizes, sizeof mail_->sizes);
  add("token_ids", token_ids_.data(), token_ids_.size_bytes());
  add("query_starts", query_starts_.data(), query_starts_.size_bytes());
  add("context", context_.data(), context_.size_bytes());
  for (size_t i = 0; i < sources_.size(); ++i) {
    add("rows " + std::to_string(i), result(rank, i),
        table(i).row_bytes() * table(i).num_heads() * max_tokens());
  }
  return parts;
}

Lane::~Lane() {
  stopping_ = true;
  lane_bell_.ring();
  thread_.join();
}

void Lane::submit(Tokens token_ids, Tokens query_starts, Tokens context) {
  if (token_ids.size() > token_ids_.size() || query_starts.size() > query_starts_.size() ||
      query_starts.empty() || context.size() != (query_starts.size() - 1) * context_length()) {
    throw LaneError("a request does not fit the n-gram lane's buffer");
  }
  if (!model_bell_.wait_until([this] { return mail_->accepted == mail_->requested; }, kModelSpin,
                              settings_.timeout)) {
    throw LaneError("the n-gram lane is still busy with an earlier request; its disk may have stalled");
  }
  mail_->sizes[0] = token_ids.size();
  mail_->sizes[1] = query_starts.size() - 1;
  std::copy(token_ids.begin(), token_ids.end(), token_ids_.begin());
  std::copy(query_starts.begin(), query_starts.end(), query_starts_.begin());
  std::copy(context.begin(), context.end(), context_.begin());
  submitted_at_ = Clock::now();
  ++mail_->requested;
  lane_bell_.ring();
}

void Lane::expect() {
  for (Rank& rank : ranks_) rank.released = rank.awaited = mail_->requested;
  submitted_at_ = Clock::now();
  expected_ = mail_->requested + 1;
  lane_bell_.ring();
}

void Lane::prefetch(Tokens window) {
  if (windows_pushed_ - windows_taken_ == windows_.size()) return;
  Window& slot = windows_[windows_pushed_ % windows_.size()];
  slot.length = std::min<size_t>(window.size(), kMaxWindow);
  // A drafter may pad with negative ids. Reading the wrong rows ahead does no harm.
  for (int i = 0; i < slot.length; ++i) slot.tokens[i] = std::max(window[i], 0);
  ++windows_pushed_;
  lane_bell_.ring();
}

void Lane::wait(int rank) {
  Rank& own = ranks_.at(rank);
  own.awaited = mail_->requested;
  if (own.released + 1 < own.awaited) {
    own.released = own.awaited - 1;
    lane_bell_.ring();
  }
  const auto& ready = *own.ready;
  const uint64_t first = own.awaited * kNumOutcomes;
  // Twice the timeout, so that the lane's own wait for a rank ends first, and gives the better message.
  if (!model_bell_.wait_until([&] { return ready >= first; }, kModelSpin, 2 * settings_.timeout)) {
    throw LaneError("the n-gram lane did not answer in time; its disk may have stalled");
  }
  switch (ready % kNumOutcomes) {
    case kMalformed:
      throw LaneError(
          "the n-gram lane was sent a malformed request: its query offsets don't span its tokens");
    case kNotReleased:
      throw LaneError("the n-gram lane could not answer, because a rank has not released its last result");
  }
}

const std::byte* Lane::result(int rank, int table) const {
  return ranks_.at(rank).rows + sources_.at(table).result_offset;
}

void Lane::release(int rank) {
  ranks_.at(rank).released = ranks_[rank].awaited;
  lane_bell_.ring();
}

std::map<std::string, uint64_t> Lane::counters() const {
  static_assert(kCounterNames.size() == kNumCounters);
  std::map<std::string, uint64_t> values;
  for (int i = 0; i < kNumCounters; ++i) values[kCounterNames[i]] = counters_[i];
  return values;
}

// Only the lane's thread counts, so this needs no locked instruction.
void Lane::count(Counter counter, uint64_t amount) {
  counters_[counter].store(counters_[counter] + amount, std::memory_order_relaxed);
}

void Lane::run() {
  const auto has_work = [this] {
    return stopping_ || mail_->requested != mail_->accepted || windows_pushed_ != windows_taken_;
  };
  while (!stopping_) {
    if (mail_->requested != mail_->accepted) {
      serve(mail_->requested);
    } else if (windows_pushed_ != windows_taken_) {
      read_ahead(windows_[windows_taken_ % windows_.size()]);
      ++windows_taken_;
    } else if (uint64_t expected = expected_; expected > mail_->accepted) {
      if (!spin_until(has_work, settings_.timeout)) expected_.compare_exchange_strong(expected, 0);
    } else {
      lane_bell_.wait_until([&] { return has_work() || expected_ > mail_->accepted; }, settings_.spin,
                            std::chrono::hours(1));
    }
  }
}

void Lane::serve(uint64_t number) {
  const Clock::time_point submitted_at = submitted_at_;
  Clock::time_point now = Clock::now();
  const auto end_phase = [&](Counter phase) {
    const auto start = std::exchange(now, Clock::now());
    count(phase, std::chrono::nanoseconds(now - start).count());
  };

  windows_taken_ = windows_pushed_.load();  // this request reads their rows, or has made them stale
  Outcome outcome = hash_request(RowCache::kPrompt + number) ? kServed : kMalformed;
  mail_->accepted = number;
  model_bell_.ring();
  end_phase(kHashNs);

  const auto released = [&] {
    return std::all_of(ranks_.begin(), ranks_.end(),
                       [&](const Rank& rank) { return rank.released >= number - 1; });
  };
  lane_bell_.wait_until([&] { return stopping_ || released(); }, settings_.spin, settings_.timeout);
  if (!released()) outcome = kNotReleased;
  end_phase(kReleaseNs);

  if (outcome == kServed) {
    for (Source& source : sources_) gather(source, ranks_[0].rows + source.result_offset);
    end_phase(kGatherNs);
    for (Rank& rank : ranks_) rank.faults = faults_;
    for (size_t rank = 1; rank < ranks_.size(); ++rank) {
      for (const Source& source : sources_) {
        std::memcpy(&ranks_[rank].rows[source.result_offset], &ranks_[0].rows[source.result_offset],
                    source.row_ids.size() * source.table.row_bytes());
      }
    }
    end_phase(kPublishNs);
  }
  count(kRequests, 1);
  count(kErrors, outcome != kServed || !faults_.empty());
  const uint64_t latency = std::chrono::nanoseconds(now - submitted_at).count();
  if (latency > counters_[kWorstNs]) counters_[kWorstNs] = latency;
  for (Rank& rank : ranks_) *rank.ready = number * kNumOutcomes + outcome;
  model_bell_.ring();
}

// Takes all that the lane needs out of the request buffer. Returns false if the request is malformed.
bool Lane::hash_request(uint64_t stamp) {
  const auto [num_tokens, num_sequences] = mail_->sizes;
  const int32_t* starts = query_starts_.data();
  if (size_t(num_tokens) > token_ids_.size() || size_t(num_sequences) >= query_starts_.size() ||
      starts[0] != 0 || starts[num_sequences] != num_tokens ||
      !std::is_sorted(starts, starts + num_sequences + 1)) {
    return false;
  }
  faults_.clear();
  stamps_.resize(num_tokens);
  for (Source& source : sources_) source.row_ids.assign(size_t(num_tokens) * source.table.num_heads(), -1);
  const int reach = context_length();
  for (int sequence = 0; sequence < num_sequences; ++sequence) {
    const int start = starts[sequence], end = starts[sequence + 1];
    history_.assign(context_.begin() + sequence * reach, context_.begin() + (sequence + 1) * reach);
    history_.insert(history_.end(), token_ids_.begin() + start, token_ids_.begin() + end);
    for (int token = start; token < end; ++token) {
      const int32_t* own = &history_[reach + token - start];
      stamps_[token] = end - start > settings_.max_decode_tokens ? RowCache::kPrompt : stamp;
      if (std::any_of(own - reach, own + 1,
                      [this](int32_t id) { return id < 0 || id >= settings_.vocab_size; })) {
        faults_.push_back({TokenFault::kBadToken, token, -1});
        continue;
      }
      for (Source& source : sources_) {
        source.table.hash(own, settings_.eos, &source.row_ids[size_t(token) * source.table.num_heads()]);
      }
    }
  }
  return true;
}

void Lane::gather(Source& source, std::byte* out) {
  const std::vector<int64_t>& ids = source.row_ids;
  const size_t row_bytes = source.table.row_bytes(), num_heads = source.table.num_heads();
  misses_.clear();
  // A block's sets, and then its rows, are all asked of memory before any is used.
  constexpr size_t kBlock = 32;
  for (size_t first = 0; first < ids.size(); first += kBlock) {
    const size_t end = std::min(first + kBlock, ids.size());
    const std::byte* found[kBlock];
    for (size_t i = first; i < end; ++i) source.cache.prefetch(ids[i]);
    for (size_t i = first; i < end; ++i) {
      const std::byte* row = ids[i] < 0 ? nullptr : source.cache.find(ids[i], stamps_[i / num_heads]);
      for (size_t line = 0; row && line < row_bytes; line += 64) __builtin_prefetch(row + line);
      found[i - first] = row;
    }
    for (size_t i = first; i < end; ++i) {
      if (found[i - first]) {
        std::memcpy(out + i * row_bytes, found[i - first], row_bytes);
      } else if (ids[i] < 0) {
        std::memset(out + i * row_bytes, 0, row_bytes);
      } else {
        misses_.emplace_back(ids[i], i);
      }
    }
  }
  const uint64_t misses_before = counters_[kMisses];
  if (!misses_.empty()) read_misses(source, out);
  const size_t num_rows = ids.size() - std::count(ids.begin(), ids.end(), -1);
  count(kRows, num_rows);
  count(kHits, num_rows - (counters_[kMisses] - misses_before));
}

// Reads each missing row once, and starts every read before it waits for any.
void Lane::read_misses(Source& source, std::byte* out) {
  Table& table = source.table;
  const size_t row_bytes = table.row_bytes();
  const uint64_t pages_before = pages_from_disk();
  std::sort(misses_.begin(), misses_.end());
  for (size_t i = 0; i < misses_.size(); ++i) {
    if (i == 0 || misses_[i].first != misses_[i - 1].first) table.start_reading(misses_[i].first);
  }
  for (size_t i = 0; i < misses_.size();) {
    const int64_t id = misses_[i].first;
    const std::byte* row = table.read(id);
    const bool sound = row && is_sound_row(table.format(), row, table.row_values());
    uint64_t stamp = RowCache::kPrompt;
    for (; i < misses_.size() && misses_[i].first == id; ++i) {
      const int token = misses_[i].second / table.num_heads();
      stamp = std::max(stamp, stamps_[token]);
      if (sound) {
        std::memcpy(out + misses_[i].second * row_bytes, row, row_bytes);
      } else {
        std::memset(out + misses_[i].second * row_bytes, 0, row_bytes);
        faults_.push_back({row ? TokenFault::kUnsoundRow : TokenFault::kUnreadableRow, token, id});
      }
    }
    if (sound) source.cache.insert(id, stamp, row);
    count(kMisses, 1);
  }
  count(kColdPages, pages_from_disk() - pages_before);
}

// Gives way as soon as there is a request.
void Lane::read_ahead(Window window) {
  for (int token = context_length(); token < window.length; ++token) {
    for (Source& source : sources_) {
      source.row_ids.resize(source.table.num_heads());
      source.table.hash(&window.tokens[token], settings_.eos, source.row_ids.data());
      for (int64_t id : source.row_ids) {
        if (mail_->requested != mail_->accepted) return;
        if (!source.cache.find(id, 0)) count(kPrefetchedPages, source.table.start_reading(id));
      }
    }
  }
}

}  // namespace kvrelay
