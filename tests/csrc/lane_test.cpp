// The lane's threads and memory, for the sanitizers to watch. Usage: lane_test SCRATCH_FOLDER
#include "lane/lane.h"

#include <barrier>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <random>

#include "lane/drafter.h"

using namespace kvrelay;
using namespace std::chrono_literals;
using Ints = std::vector<int32_t>;

#define CHECK(condition)                                                \
  if (!(condition)) {                                                   \
    std::fprintf(stderr, "line %d: %s failed\n", __LINE__, #condition); \
    std::abort();                                                       \
  }

// The linker sends the lane's calls through these: 'S' starts a read, and 'W' waits for one.
static std::string disk_calls;
extern "C" int __real_posix_fadvise(int, off_t, off_t, int), __real_madvise(void*, size_t, int);
extern "C" int __wrap_posix_fadvise(int file, off_t offset, off_t bytes, int advice) {
  if (advice == POSIX_FADV_WILLNEED) disk_calls += 'S';
  return __real_posix_fadvise(file, offset, bytes, advice);
}
extern "C" int __wrap_madvise(void* at, size_t bytes, int advice) {
  if (advice == 22) disk_calls += 'W';  // MADV_POPULATE_READ
  return __real_madvise(at, bytes, advice);
}

namespace {

constexpr int kRows = 3000, kShardRows = 1100, kValues = 24, kHeads = 4, kEos = 1, kVocab = 50;
std::string path;

// Every value of row r is r.
TableSpec write_table() {
  std::ofstream file(path, std::ios::binary);
  for (float row = 0; row < kRows; ++row) {
    for (int i = 0; i < kValues; ++i) file.write(reinterpret_cast<const char*>(&row), sizeof row);
  }
  TableSpec spec{RowFormat::kFloat32, kValues, {}, {INT64_MAX / 3, -77777777777, 12345}, {743, 751, 757, 749},
                 {0, 743, 1494, 2251}};
  for (int row = 0; row < kRows; row += kShardRows) {
    spec.shards.push_back({path, row * kValues * sizeof(float), std::min(kShardRows, kRows - row)});
  }
  return spec;
}

LaneSettings settings(int num_ranks, size_t cache_bytes, Clock::duration spin,
                      Clock::duration timeout = 60s) {
  return {kEos, kVocab, 64, 4, 5, num_ranks, cache_bytes, spin, timeout};
}

bool fails_with(const char* words, const auto& call) {
  try {
    call();
  } catch (const LaneError& error) {
    return std::string(error.what()).find(words) != std::string::npos;
  }
  return false;
}

// `history` is one sequence's two tokens of context, then its tokens.
void submit(Lane& lane, const Ints& history) {
  const Lane::Tokens all(history);
  lane.submit(all.subspan(2), Ints{0, int(history.size()) - 2}, all.first(2));
}

void check_result(Lane& lane, int rank, int table, const Ints& history) {
  for (size_t token = 0; token + 2 < history.size(); ++token) {
    int64_t ids[kHeads];
    lane.table(table).hash(&history[token + 2], kEos, ids);
    for (size_t i = 0; i < kHeads * kValues; ++i) {
      CHECK(element<float>(lane.result(rank, table), token * kHeads * kValues + i) == ids[i / kValues]);
    }
  }
}

// Nothing but the lane's own numbers keeps it from writing a result that a slow rank still reads.
void ranks_read_each_result_while_the_next_request_is_out(size_t cache_bytes, Clock::duration spin) {
  constexpr int kRanks = 3, kRounds = 300;
  Lane lane({write_table(), write_table()}, settings(kRanks, cache_bytes, spin));
  std::mt19937 random(1);
  std::vector<Ints> rounds(kRounds);
  for (Ints& history : rounds) {
    history.resize(2 + random() % 40);
    for (int32_t& token : history) token = random() % kVocab;
  }
  std::barrier meet(kRanks + 1);
  std::vector<std::jthread> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back([&, rank] {
      meet.arrive_and_wait();
      for (const Ints& history : rounds) {
        lane.wait(rank);
        meet.arrive_and_wait();
        meet.arrive_and_wait();
        for (int table : {0, 1}) check_result(lane, rank, table, history);
        CHECK(lane.faults(rank).empty());
        lane.release(rank);
      }
    });
  }
  for (const Ints& history : rounds) {
    for (int i = random() % 100; i > 0; --i) lane.prefetch(Ints{-1, 5, int32_t(random()), -1, 7});
    submit(lane, history);
    meet.arrive_and_wait();
    CHECK(lane.counters()["errors"] == 0);
    meet.arrive_and_wait();
  }
  meet.arrive_and_wait();
}

void serve_one(Lane& lane, int num_ranks) {
  const Ints history{kEos, kEos, 5, 6, 7};
  submit(lane, history);
  for (int rank = 0; rank < num_ranks; ++rank) {
    lane.wait(rank);
    check_result(lane, rank, 0, history);
    lane.release(rank);
  }
}

void every_read_starts_before_any_is_awaited_also_for_a_user_who_cannot_write_the_file() {
  Lane lane({write_table()}, settings(1, 0, 0us));
  const bool is_root = geteuid() == 0;
  if (is_root) CHECK(seteuid(65534) == 0);
  disk_calls.clear();
  serve_one(lane, 1);
  CHECK(disk_calls == std::string(3 * kHeads, 'S') + std::string(3 * kHeads, 'W'));
  if (is_root) CHECK(seteuid(0) == 0);
}

void malformed_requests_fail_and_the_lane_serves_on() {
  Lane lane({write_table()}, settings(1, 1 << 16, 0us));
  for (const Ints& starts :
       {Ints{1, 2, 3}, Ints{0, 2, 2}, Ints{0, 9, 3}, Ints{0, -4, 3}, Ints{0, 1, INT32_MAX}}) {
    lane.submit(Ints{5, 6, 7}, starts, Ints(4, kEos));
    CHECK(fails_with("malformed", [&] { lane.wait(0); }));
    lane.release(0);
    serve_one(lane, 1);
  }
  CHECK(fails_with("does not fit", [&] { submit(lane, Ints(67, 3)); }));
  CHECK(fails_with("does not fit", [&] { lane.submit({}, {}, {}); }));
  submit(lane, {kEos, kEos, INT32_MIN, 3, 4, 5, kVocab});
  lane.wait(0);
  CHECK(lane.faults(0).size() == 4 && lane.faults(0)[3].token == 4);
  CHECK(lane.counters()["errors"] == 6);
}

void a_rank_that_never_releases_is_named_and_keeps_its_result() {
  Lane lane({write_table()}, settings(2, 0, 0us, 500ms));
  const Ints history{kEos, kEos, 9, 9};
  submit(lane, history);
  for (int rank : {0, 1}) lane.wait(rank);
  lane.release(0);
  submit(lane, {2, 3, 4, 5});
  CHECK(fails_with("has not released", [&] { lane.wait(0); }));
  check_result(lane, 1, 0, history);
  lane.release(0);
  CHECK(fails_with("has not released", [&] { lane.wait(1); }));
  lane.release(1);
  serve_one(lane, 2);
}

void a_lane_stops_whatever_it_is_waiting_for() {
  for (int num_requests : {0, 1, 2}) {
    Lane lane({write_table()}, settings(1, 1 << 16, 10us, 1h));
    for (int i = 0; i < num_requests; ++i) submit(lane, {2, 3, 4, 5});
    lane.prefetch(Ints(1000, 3));
  }
}

void a_drafter_stays_within_its_tokens() {
  std::mt19937 random(2);
  for (int round = 0; round < 300; ++round) {
    Ints prompt(round % 7);
    NgramDrafter drafter(prompt);
    for (int i = 0; i < 100; ++i) {
      drafter.extend(Ints(random() % 3, random() % (1 + round % 3)));
      for (int32_t token : drafter.propose(40, 0)) CHECK(token >= 0 && token <= round % 3);
    }
  }
}

}  // namespace

int main(int, char** arguments) {
  path = std::filesystem::path(arguments[1]) / "table";
  ranks_read_each_result_while_the_next_request_is_out(0, 0us);
  ranks_read_each_result_while_the_next_request_is_out(40000, 50us);
  every_read_starts_before_any_is_awaited_also_for_a_user_who_cannot_write_the_file();
  malformed_requests_fail_and_the_lane_serves_on();
  a_rank_that_never_releases_is_named_and_keeps_its_result();
  a_lane_stops_whatever_it_is_waiting_for();
  a_drafter_stays_within_its_tokens();
  std::puts("all passed");
}
