// Sparse attention's indexer: keeps one key for each group of tokens, and picks each row's best groups.
#pragma once

#include <functional>

#include "kernels/window.h"

namespace kvrelay::KVRELAY_ISA {

// The row that finishes a group stores its key: the mean of its raw keys, normalized, and rotated to its
// start.
template <class T>
void store_group_key(const IndexerArgs& args, const Window& window, int row, float* mean) {
  const int size = args.selection.group_size, dim = args.dim;
  const int sequence = sequence_of(args.batch, row), position = args.batch.positions[row];
  window.save(sequence, row);
  const int seen = position + 1 - args.selection.first;
  if (args.batch.slots[row] < 0 || seen == 0 || seen % size != 0) return;
  map_lanes(mean, dim, [&](auto at) {
    Vec sum{};
    for (int back = size - 1; back >= 0; --back) sum += at(window.before(sequence, row, back));
    return sum / float(size);
  });
  rotate_head(args.rope, args.rope.key_norm, mean, dim, position + 1 - size, mean);
  T* key = args.key_at<T>(args.batch.slots[row]);
  for (int i = 0; i < dim; ++i) key[i] = narrow<T>(mean[i]);
}

// Higher for a higher score, and among equal scores for the earlier group.
inline uint64_t rank_of(float score, int group) {
  const uint32_t bits = std::bit_cast<uint32_t>(score + 0.f);  // which turns -0 into 0
  return uint64_t{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~uint32_t(group);
}

// Writes a row's groups of the highest ranks, in rising order.
inline void keep_best(const Selection& selection, size_t row, uint64_t* ranks, int count) {
  const int num_chosen = selection.num_groups;
  std::nth_element(ranks, ranks + num_chosen, ranks + count, std::greater{});
  int32_t* chosen = selection.groups + row * num_chosen;
  for (int i = 0; i < num_chosen; ++i) chosen[i] = ~uint32_t(ranks[i]);
  std::sort(chosen, chosen + num_chosen);
}

// A group's score is the sum over heads of its positive products. Ties, which are common at 0, go to the
// earlier group.
template <class T>
void select_row(const IndexerArgs& args, size_t row, uint64_t* ranks, float* queries) {
  const int size = args.selection.group_size, first = args.selection.first;
  const int dim = args.dim, position = args.batch.positions[row], num_groups = (position + 1 - first) / size;
  const int sequence = sequence_of(args.batch, row), width = args.num_heads * dim;
  for (int i = 0; i < width; i += dim) {
    rotate_head(args.rope, args.rope.query_norm, args.queries + row * width + i, dim, position, queries + i);
  }
  float* key = queries + width;
  for (int group = 0; group < num_groups; ++group) {
    const T* stored = args.key_at<T>(args.batch.slot(sequence, first + (group + 1) * size - 1));
    for (int i = 0; i < dim; ++i) key[i] = widen(stored[i]);
    float score = 0;
    for (int i = 0; i < width; i += dim) score += std::max(0.f, dot(queries + i, key, dim));
    ranks[group] = rank_of(score, group);
  }
  keep_best(args.selection, row, ranks, num_groups);
}

inline void select_keys(const IndexerArgs& args, int rows, ThreadPool& pool) {
  const Batch& batch = args.batch;
  check_pages(batch, rows, args.num_slots);
  check_states(batch, rows, args.tails);
  check_indexes(batch.positions, rows, 0, args.rope.num_positions, "a position is outside the rope table");
  check_indexes(batch.slots, rows, -1, args.num_slots, "a slot is outside the KV pool");
  const int size = args.selection.group_size, max_groups = batch.sizes[1] * batch.page_size / size;
  const Window window{args.keys, args.tails, batch, args.dim, size - 1};
  with_type(args.dtype, [&]<class T>(T) {
    for_each_row(rows, pool, args.dim,
                 [&](size_t row, float* mean) { store_group_key<T>(args, window, row, mean); });
    const size_t scratch_bytes =
        max_groups * sizeof(uint64_t) + (args.num_heads + 1) * args.dim * sizeof(float);
    pool.run(rows, scratch_bytes, [&](int row, Worker& worker) {
      auto* ranks = reinterpret_cast<uint64_t*>(worker.scratch);
      if (args.selection.applies_at(batch.positions[row])) {
        select_row<T>(args, row, ranks, reinterpret_cast<float*>(ranks + max_groups));
      }
    });
  });
}

}  // namespace kvrelay::KVRELAY_ISA
