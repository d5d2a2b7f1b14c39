// Hyper-connections: a blend of several residual streams, and their mixing by a doubly stochastic matrix.
#pragma once

#include "kernels/rowwise.h"

namespace kvrelay::KVRELAY_ISA {

inline void read_streams(const StreamArgs& args, int rows, ThreadPool& pool) {
  const int width = args.width, count = args.num_streams;
  for_each_row(rows, pool, count, [&](size_t row, float* shares) {
    const float* streams = args.streams + row * count * width;
    map_lanes(shares, count,
              [&](auto at) { return sigmoid(at(args.logits + row * args.num_logits)) + args.eps; });
    map_lanes(args.x + row * width, width, [&](auto at) {
      Vec sum{};
      for (int s = 0; s < count; ++s) sum = madd(splat(shares[s]), at(streams + s * width), sum);
      return sum;
    });
  });
}

// Divides each line of a square matrix by its sum. The strides choose between rows and columns.
inline void normalize_lines(float* matrix, int count, int line_stride, int step, float eps) {
  for (int line = 0; line < count; ++line, matrix += line_stride) {
    float total = 0;
    for (int i = 0; i < count; ++i) total += matrix[i * step];
    for (int i = 0; i < count; ++i) matrix[i * step] /= total + eps;
  }
}

inline void sinkhorn(const StreamArgs& args, const float* logits, float* mix) {
  const int count = args.num_streams;
  for (int i = 0; i < count * count; i += count) {
    const float peak = *std::max_element(logits + i, logits + i + count);
    map_lanes(mix + i, count, [&](auto at) { return exp_negative(at(logits + i) - peak); });
  }
  normalize_lines(mix, count, count, 1, 0);
  for (int i = 0; i < count * count; ++i) mix[i] += args.eps;
  for (int round = 0; round < args.rounds; ++round) {
    if (round) normalize_lines(mix, count, count, 1, args.eps);
    normalize_lines(mix, count, 1, count, args.eps);
  }
}

inline void mix_streams(const StreamArgs& args, int rows, ThreadPool& pool) {
  const int width = args.width, count = args.num_streams;
  for_each_row(rows, pool, count * (width + count + 1), [&](size_t row, float* before) {
    float *streams = args.streams + row * count * width, *shares = before + count * width,
          *mix = shares + count;
    const float* logits = args.logits + row * args.num_logits;
    map_lanes(shares, count, [&](auto at) { return 2.f * sigmoid(at(logits + count)); });
    sinkhorn(args, logits + 2 * count, mix);
    std::copy_n(streams, count * width, before);
    for (int to = 0; to < count; ++to) {
      map_lanes(streams + to * width, width, [&](auto at) {
        Vec sum = shares[to] * at(args.x + row * width);
        for (int s = 0; s < count; ++s) sum = madd(splat(mix[s * count + to]), at(before + s * width), sum);
        return sum;
      });
    }
  });
}

}  // namespace kvrelay::KVRELAY_ISA
