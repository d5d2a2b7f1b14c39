// What latent attention needs around it: turning heads, storing entries, and picking each row's best ones.
#pragma once

#include "kernels/indexer.h"
#include "kernels/multiply.h"

namespace kvrelay::KVRELAY_ISA {

inline void turn_head(const LatentRope& rope, const float* head, int dim, int position, float* out) {
  const int pairs = rope.num_pairs, step = rope.interleaved ? 2 : 1, apart = rope.interleaved ? 1 : pairs;
  std::copy(head + rope.norm_width, head + dim, out + rope.norm_width);
  if (rope.norm) rms_norm(head, rope.norm, rope.eps, rope.norm_width, out);
  const float* rotation = rope.rotation + size_t(position) * 2 * pairs;
  float* tail = out + dim - 2 * pairs;
  for (int i = 0; i < pairs; ++i, tail += step) {
    const float cos = rotation[i], sin = rope.backward ? -rotation[pairs + i] : rotation[pairs + i];
    const float a = tail[0], b = tail[apart];
    tail[0] = a * cos - b * sin;
    tail[apart] = b * cos + a * sin;
  }
}

inline void turn_heads(const TurnArgs& args, int rows, ThreadPool& pool) {
  check_indexes(args.positions, rows, 0, args.rope.num_positions, "a position is outside the rope table");
  for_each_row(rows, pool, 0, [&](size_t row, float*) {
    for (size_t head = row * args.num_heads; head < (row + 1) * args.num_heads; ++head) {
      turn_head(args.rope, args.x + head * args.dim, args.dim, args.positions[row],
                args.out + head * args.dim);
    }
  });
}

inline void store_entries(const StoreArgs& args, int rows, ThreadPool& pool) {
  const Entries& entries = args.entries;
  const Batch& batch = entries.batch;
  check_indexes(batch.positions, rows, 0, args.rope.num_positions, "a position is outside the rope table");
  check_indexes(batch.slots, rows, -1, entries.num_slots, "a slot is outside the KV pool");
  with_type(entries.dtype, [&]<class T>(T) {
    for_each_row(rows, pool, entries.dim, [&](size_t row, float* turned) {
      const int seen = batch.positions[row] + 1;
      if (batch.slots[row] < 0 || seen % entries.ratio) return;
      turn_head(args.rope, args.x + row * entries.dim, entries.dim, seen - entries.ratio, turned);
      std::transform(turned, turned + entries.dim, entries.at<T>(batch.slots[row]), narrow<T>);
    });
  });
}

// A row's heads are the columns of the product, and a few keys at a time are its rows.
template <class T>
void rank_entries(const SelectArgs& args, size_t row, int count, uint64_t* ranks, float* queries) {
  constexpr int kRows = kTileRows<float>;
  const int dim = args.keys.dim, heads = args.num_heads, columns = round_up(heads, kStrip);
  const int sequence = sequence_of(args.keys.batch, row);
  float *keys = queries + columns * dim, *matches = keys + kRows * dim;
  std::fill_n(queries, columns * dim, 0.f);
  for (int head = 0; head < heads; ++head) {
    const float* query = args.queries + (row * heads + head) * dim;
    for (int i = 0; i < dim; ++i) queries[strip_offset<float>(i, head, dim)] = query[i];
  }
  std::vector<const float*> strips;
  for (int column = 0; column < columns; column += kStrip) strips.push_back(queries + column * dim);

  for (int first = 0; first < count; first += kRows) {
    const int num_keys = std::min(kRows, count - first);
    for (int k = 0; k < num_keys; ++k) {
      const T* key = args.keys.of<T>(sequence, first + k);
      for (int i = 0; i < dim; ++i) keys[k * dim + i] = widen(key[i]);
    }
    multiply<float>({keys, size_t(dim), strips.data(), columns / kStrip, dim, matches, size_t(columns)},
                    num_keys);
    for (int k = 0; k < num_keys; ++k) {
      float* own = matches + k * columns;
      map_lanes(own, columns, [&](auto at) { return max(at(own), Vec{}); });
      ranks[first + k] = rank_of(dot(own, args.weights + row * heads, heads), first + k);
    }
  }
}

inline void select_entries(const SelectArgs& args, int rows, ThreadPool& pool) {
  const Batch& batch = args.keys.batch;
  check_pages(batch, rows, args.keys.num_slots);
  const int ratio = args.keys.ratio, max_count = batch.sizes[1] * batch.page_size / ratio;
  const int columns = round_up(args.num_heads, kStrip), dim = args.keys.dim;
  const size_t num_floats = columns * dim + kTileRows<float> * (dim + columns);
  pool.run(rows, max_count * sizeof(uint64_t) + num_floats * sizeof(float), [&](int row, Worker& worker) {
    if (!args.selection.applies_at(batch.positions[row])) return;
    auto* ranks = reinterpret_cast<uint64_t*>(worker.scratch);
    const int count = (batch.positions[row] + 1) / ratio;
    with_type(args.keys.dtype, [&]<class T>(T) {
      rank_entries<T>(args, row, count, ranks, reinterpret_cast<float*>(ranks + max_count));
    });
    keep_best(args.selection, row, ranks, count);
  });
}

}  // namespace kvrelay::KVRELAY_ISA
