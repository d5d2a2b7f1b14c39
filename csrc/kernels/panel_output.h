// Turns a panel's sums into a linear layer's outputs: the bias, the activation and the gate.
#pragma once

#include "kernels/kernel_set.h"
#include "kernels/vec.h"

namespace kvrelay::KVRELAY_ISA {

inline Vec activate(const Activation& activation, Vec x) {
  using enum Activation::Function;
  const float limit = activation.limit;
  switch (activation.function) {
    case kSilu:
      return silu(x);
    case kGelu:  // its tanh form, with tanh(y) = 2 * sigmoid(2 * y) - 1
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case kClampedSilu:
      x = x > limit ? splat(limit) : x;
      return x * sigmoid(activation.slope * x);
    case kSoftCap:
      return limit * (2.f * sigmoid(2 / limit * x) - 1.f);
    default:
      return x;
  }
}

// What a gated matrix multiplies its activated gate by.
inline Vec up_factor(const Activation& activation, Vec up) {
  if (activation.function != Activation::Function::kClampedSilu) return up;
  const Vec limit = splat(activation.limit);
  return (up > limit ? limit : up < -limit ? -limit : up) + activation.up_offset;
}

// Writes one row's share of a panel to the output.
inline void finish_panel(const LinearArgs& args, int row, int panel, const float* sums) {
  using enum LinearArgs::Role;
  const int width = args.role == kGateAndUp ? kPanel / 2 : kPanel;
  const int count = std::min(width, args.outputs - panel * width);
  float* out = args.out + size_t(row) * args.out_stride + panel * width;
  const float* bias = args.part.bias;
  const Activation activation = args.activation;
  const auto column = [&](int i) {
    return bias ? load(sums + i) + load(bias + panel * kPanel + i) : load(sums + i);
  };
  for (int i = 0; i < count; i += kLanes) {
    Vec value = args.role == kUp ? load_first(out + i, count - i) : activate(activation, column(i));
    if (args.role != kPlain) value *= up_factor(activation, column(args.role == kUp ? i : i + width));
    store_first(out + i, count - i, value);
  }
}

// Asks for the lines that `finish_panel` will write. They lie far apart, and it would wait for each in turn.
inline void expect_panel(const LinearArgs& args, int first_row, int num_rows, int panel) {
  const int width = args.role == LinearArgs::Role::kGateAndUp ? kPanel / 2 : kPanel;
  for (int row = first_row; row < first_row + num_rows; ++row) {
    for (int i = 0; i < width; i += kStrip)
      __builtin_prefetch(args.out + size_t(row) * args.out_stride + panel * width + i, 1, 2);
  }
}

}  // namespace kvrelay::KVRELAY_ISA
