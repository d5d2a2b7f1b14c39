// Pools each group of tokens into one vector, under a softmax over the tokens that each channel has by
// itself.
//
// The softmax runs token by token, so a state is three numbers a channel however long a group is, and the
// bits don't depend on where a chunk ends.
#pragma once

#include "kernels/kernel_set.h"
#include "kernels/vec.h"

namespace kvrelay::KVRELAY_ISA {

struct RunningMean {
  Vec peak = splat(-1e30f), total{}, sum{};

  void add(Vec value, Vec score) {
    const Vec highest = max(peak, score);
    const Vec decay = exp_negative(peak - highest), weight = exp_negative(score - highest);
    total = madd(total, decay, weight);
    sum = madd(sum, decay, weight * value);
    peak = highest;
  }
};

// One vector's worth of a sequence's channels. The last part is of the group being filled, and a part before
// it has the start of the next group.
inline void compress_channels(const CompressArgs& args, int sequence, int channel) {
  const Batch& batch = args.batch;
  const int dim = args.dim, count = dim - channel, last = args.num_parts - 1, width = args.num_parts * dim;
  const int first_row = batch.query_starts[sequence], end_row = batch.query_starts[sequence + 1];
  const auto at = [&](const float* from) { return load_first(from + channel, count); };
  RunningMean means[2];
  for (int part = 0; part <= last && batch.positions[first_row]; ++part) {
    const float* state = args.states.of(batch.state_sources[sequence]) + 3 * part * dim;
    means[part] = {at(state), at(state + dim), at(state + 2 * dim)};
  }
  for (int row = first_row; row < end_row; ++row) {
    const int place = batch.positions[row] % args.ratio;
    for (int part = 0; part <= last; ++part) {
      const float* values = args.x + size_t(row) * 2 * width + part * dim;
      means[part].add(at(values), at(values + width) + at(args.bias + place * width + part * dim));
    }
    if (place + 1 == args.ratio) {
      store_first(args.out + size_t(row) * dim + channel, count, means[last].sum / means[last].total);
      means[last] = means[0];
      means[0] = {};
    }
    for (int part = 0; part <= last && batch.state_targets[row] >= 0; ++part) {
      float* state = args.states.of(batch.state_targets[row]) + 3 * part * dim + channel;
      store_first(state, count, means[part].peak);
      store_first(state + dim, count, means[part].total);
      store_first(state + 2 * dim, count, means[part].sum);
    }
  }
}

inline void compress(const CompressArgs& args, int rows, ThreadPool& pool) {
  check_states(args.batch, rows, args.states);
  check_indexes(args.batch.positions, rows, 0, INT32_MAX, "a position is negative");
  constexpr int kTaskChannels = 64;
  const int tasks_per_sequence = ceil_div(args.dim, kTaskChannels);
  pool.run(args.batch.sizes[0] * tasks_per_sequence, 0, [&](int task, Worker&) {
    const int first = task % tasks_per_sequence * kTaskChannels;
    for (int channel = first; channel < std::min(args.dim, first + kTaskChannels); channel += kLanes) {
      compress_channels(args, task / tasks_per_sequence, channel);
    }
  });
}

}  // namespace kvrelay::KVRELAY_ISA
