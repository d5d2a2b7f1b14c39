// The small ops between matrices: gates, and the mixing of residual streams. interface.py defines each one.
#pragma once

#include "kernels/rowwise.h"

namespace kvrelay::KVRELAY_ISA {

inline void gate_row(const float* x, const float* logits, int wide, float* out, int width) {
  map_lanes(out, width, [&](auto at) {
    Vec sum{};
    for (int i = 0; i < wide; i += width) sum = madd(at(x + i), sigmoid(at(logits + i)), sum);
    return sum / float(wide / width);
  });
}

inline void inject_row(const PointwiseArgs& args, const float* update, const float* logits, float* streams) {
  const int width = args.input_widths[0];
  for (int i = 0; i < args.width; i += width) {
    const Vec share = args.gain * sigmoid(splat(args.scale * logits[i / width]));
    map_lanes(streams + i, width, [&](auto at) { return madd(at(update), share, at(streams + i)); });
  }
}

inline void match_gate_row(const float* keys, const float* queries, const float* value, int width, float* out,
                           int wide) {
  for (int i = 0; i < wide; i += width) {
    const float match = dot(keys + i, queries + i, width) / std::sqrt(float(width));
    const float root = match == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(match), 1e-6f)), match);
    const Vec share = sigmoid(splat(root));
    map_lanes(out + i, width, [&](auto at) { return share * at(value); });
  }
}

inline void join_heads_row(const PointwiseArgs& args, const float* fronts, const float* backs, float* out) {
  const int front = args.input_widths[0] / args.num_heads, back = args.input_widths[1] / args.num_heads;
  for (int head = 0; head < args.num_heads; ++head) {
    out = std::copy_n(backs + head * back, back, std::copy_n(fronts + head * front, front, out));
  }
}

inline void pointwise(const PointwiseArgs& args, int rows, ThreadPool& pool) {
  const int width = args.width, *widths = args.input_widths;
  for_each_row(rows, pool, 0, [&](size_t row, float*) {
    const auto input = [&](int index) { return args.inputs[index] + row * widths[index]; };
    const float* x = input(0);
    float* out = args.out + row * width;
    switch (args.op) {
      case Pointwise::kAdd:
        return map_lanes(out, width, [&](auto at) { return at(out) + at(x); });
      case Pointwise::kMultiply:
        return map_lanes(out, width, [&](auto at) { return at(out) * at(x); });
      case Pointwise::kScale:
        return map_lanes(out, width, [&](auto at) { return at(x) * args.scale; });
      case Pointwise::kSilu:
        return map_lanes(out, width, [&](auto at) { return silu(at(x) * args.scale); });
      case Pointwise::kRepeat:
        for (int i = 0; i < width; i += widths[0]) std::copy_n(x, widths[0], out + i);
        return;
      case Pointwise::kGate:
        return gate_row(x, input(1), widths[0], out, width);
      case Pointwise::kInject:
        return inject_row(args, x, input(1), out);
      case Pointwise::kMatchGate:
        return match_gate_row(x, input(1), input(2), widths[2], out, width);
      case Pointwise::kJoinHeads:
        return join_heads_row(args, x, input(1), out);
    }
  });
}

}  // namespace kvrelay::KVRELAY_ISA
