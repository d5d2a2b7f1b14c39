// Inputs that reach a few rows into the past, which a recurrent state keeps. The causal convolution is one.
#pragma once

#include "kernels/rowwise.h"

namespace kvrelay::KVRELAY_ISA {

inline int sequence_of(const Batch& batch, int row) {
  return std::upper_bound(batch.query_starts, batch.query_starts + batch.sizes[0], row) - batch.query_starts -
         1;
}

struct Window {
  const float* x;      // [rows, width]
  StateRegion states;  // [reach, width], oldest first
  const Batch& batch;
  int width, reach;

  // The input so many positions before a row's, or null if the sequence is not that long.
  const float* before(int sequence, int row, int back) const {
    if (back > batch.positions[row]) return nullptr;
    const int earlier_rows = row - batch.query_starts[sequence];
    if (back <= earlier_rows) return x + size_t(row - back) * width;
    return states.of(batch.state_sources[sequence]) + size_t(reach - (back - earlier_rows)) * width;
  }

  // Writes the state after a row, if it is wanted.
  void save(int sequence, int row) const {
    if (batch.state_targets[row] < 0) return;
    float* to = states.of(batch.state_targets[row]);
    for (int back = reach - 1; back >= 0; --back, to += width) {
      const float* from = before(sequence, row, back);
      from ? std::copy_n(from, width, to) : std::fill_n(to, width, 0.f);
    }
  }
};

// Each channel is convolved with its own past, and goes through silu.
inline void conv(const ConvArgs& args, int rows, ThreadPool& pool) {
  check_states(args.batch, rows, args.states);
  const int width = args.width;
  const Window window{args.x, args.states, args.batch, width, (args.taps - 1) * args.dilation};
  for_each_row(rows, pool, 0, [&](size_t row, float*) {
    const int sequence = sequence_of(args.batch, row);
    float* out = args.out + row * width;
    std::fill_n(out, width, 0.f);
    for (int tap = 0; tap < args.taps; ++tap) {
      const float* weight = args.weight + size_t(tap) * width;
      if (const float* input = window.before(sequence, row, window.reach - tap * args.dilation)) {
        map_lanes(out, width, [&](auto at) { return madd(at(input), at(weight), at(out)); });
      }
    }
    map_lanes(out, width, [&](auto at) { return silu(at(out)); });
    window.save(sequence, row);
  });
}

}  // namespace kvrelay::KVRELAY_ISA
