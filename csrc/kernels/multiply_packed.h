// Products with FP8 and 4-bit weights. A short stretch of a panel is unpacked into the L1 cache, and all of a
// block's rows multiply it there. So the sums are those of float32 weights with the same values, bit for bit.
#pragma once

#include "kernels/multiply.h"

namespace kvrelay::KVRELAY_ISA {

// The small float in the top bits of each word. It never makes a denormal, which some CPUs are slow at.
template <int Exponent, int Mantissa>
Vec small_floats(Bits words) {
  constexpr int kBias = (1 << (Exponent - 1)) - 1;
  constexpr uint32_t kMagnitude = ((1u << (Exponent + Mantissa)) - 1) << (31 - Exponent - Mantissa);
  constexpr float kLeastNormal = 1.f / (1 << (kBias - 1));
  const Vec as_normal = (Vec)(((words & kMagnitude) >> (8 - Exponent)) + ((127u - kBias) << 23));
  // An exponent of 0 has no leading one. For any other, this is the larger of the two.
  const Vec as_subnormal = as_normal + as_normal - kLeastNormal;
  return (Vec)((Bits)(as_subnormal < as_normal ? as_subnormal : as_normal) | (words & 0x80000000));
}

// The scales of one line of a group. A 4-bit format has four scales to a word, each for two lines.
template <class T>
Vec line_scales(Bits words, int line) {
  if constexpr (T::kBits == 8) return (Vec)words;
  const Bits on_top = words << (24 - line / 2 % 4 * 8);
  return T::kPowerScales ? (Vec)(on_top >> 24 << 23) : small_floats<4, 3>(on_top);
}

// Writes one group of a strip as kGroupSteps lines of floats.
template <class T>
void unpack_group(const T* strip, int group, float* out) {
  constexpr int kWordSteps = 32 / T::kBits;
  const T* lines = strip + 64 + group * kPackedGroupBytes<T>;
  for (int v = 0; v < kStripVecs; ++v) {
    const Vec row_scales = load(strip + v * sizeof(Vec));
    const Bits scale_words = load<Bits>(lines + v * sizeof(Vec));
    for (int line = 0; line < kGroupSteps / kWordSteps; ++line) {
      const Vec scales = row_scales * line_scales<T>(scale_words, line);
      const Bits words = load<Bits>(lines + 64 * (1 + line) + v * sizeof(Vec));
#pragma GCC unroll 8
      for (int step = 0; step < kWordSteps; ++step) {
        const Vec values =
            small_floats<T::kExponent, T::kBits - 1 - T::kExponent>(words << (32 - T::kBits * (step + 1)));
        store(out + (line * kWordSteps + step) * kStrip + v * kLanes, values * scales);
      }
    }
  }
}

// sums[rows, kPanel] = rows[rows, depth] x the panel.
template <class T>
void multiply_packed(const float* rows, int num_rows, const T* panel, int depth, float* sums) {
  constexpr int kStretch = 2 * kGroupSteps, kStrips = kPanel / kStrip;
  alignas(64) float unpacked[kStrips][kStretch * kStrip];
  const float* strips[kStrips];
  for (int first = 0; first < depth; first += kStretch) {
    const int steps = std::min(kStretch, depth - first);
    for (int s = 0; s < kStrips; ++s) {
      strips[s] = unpacked[s];
      for (int step = 0; step < steps; step += kGroupSteps) {
        unpack_group(panel + s * strip_size<T>(depth), (first + step) / kGroupSteps,
                     unpacked[s] + step * kStrip);
      }
    }
    for (int row = 0; row < num_rows; row += kTileRows<float>) {
      multiply<float>({rows + size_t(row) * depth + first, size_t(depth), strips, kStrips, steps,
                       sums + row * kPanel, kPanel, nullptr, 1, /*accumulate=*/first > 0},
                      std::min(kTileRows<float>, num_rows - row));
    }
  }
}

}  // namespace kvrelay::KVRELAY_ISA
