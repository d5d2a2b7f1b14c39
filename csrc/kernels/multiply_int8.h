// The micro-kernel for int8 weights. Rows are rounded to 16 bits, each with a scale of its own.
//
// 8-bit rows would be no faster on AVX2, and would need a scale for every few values to survive the outliers
// in real activations. A group's integer sum is exact, and groups are added up in order.
#pragma once

#include "kernels/multiply.h"

namespace kvrelay::KVRELAY_ISA {

// A row is `depth` steps, and then its scale in a cache line of its own.
template <>
inline size_t operand_stride<q8>(int depth) {
  return depth + 64 / sizeof(int16_t);
}

inline void take_row(const float* from, int count, int16_t* to, int depth) {
  Vec peaks{}, nans{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec v = load_first(from + i, count - i);
    peaks = max(peaks, max(v, -v));
    nans += v * 0.f;
  }
  const float peak = std::max(max_lane(peaks), 1e-30f), scale = peak / 32767 + sum_lanes(nans);
  const float inverse = 32767 / peak;
  for (int i = 0; i < depth; i += kLanes) store_rounded(to + i, load_first(from + i, count - i) * inverse);
  std::memcpy(to + depth, &scale, sizeof scale);
}

// For linear layers only: one segment, and no accumulating.
template <int Rows, int Strips, bool Fetches>
void multiply_tile(const Product<q8>& p, int first_strip) {
  constexpr int kVecs = Strips * kStripVecs, kPairBytes = 2 * kStrip;
  Fetcher<Strips, Fetches> fetch(p, first_strip);
  const q8* strips[Strips];
  for (int s = 0; s < Strips; ++s) strips[s] = p.strips[first_strip + s];
  const size_t row_stride = p.row_stride;

  // The totals stay in memory. In registers they would crowd out the sums.
  float* const out = p.out + first_strip * kStrip;
  const size_t out_stride = p.out_stride;
  for (int r = 0; r < Rows; ++r) std::fill_n(out + r * out_stride, Strips * kStrip, 0.f);
  size_t offset = 0;
  for (const int16_t *rows = p.rows, *end = rows + p.depth; rows < end; offset += kStrip * sizeof(float)) {
    Ints sums[Rows][kVecs] = {};
#pragma GCC unroll 1
    for (const int16_t* group_end = rows + kGroupSteps; rows < group_end;) {
      fetch();
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half, rows += 2, offset += kPairBytes) {
        Ints pairs[kVecs];
#pragma GCC unroll 16
        for (int v = 0; v < kVecs; ++v) {
          pairs[v] = widen_pairs(strips[v / kStripVecs] + offset + v % kStripVecs * 2 * kLanes);
        }
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) {
          const Ints input = load<int32_t>(rows + r * row_stride) + Ints{};
#pragma GCC unroll 16
          for (int v = 0; v < kVecs; ++v) sums[r][v] = dot_pair(input, pairs[v], sums[r][v]);
        }
      }
    }
    fetch();
#pragma GCC unroll 32
    for (int i = 0; i < Rows * kVecs; ++i) {
      const int r = i / kVecs, v = i % kVecs;
      const Vec scales = load(strips[v / kStripVecs] + offset + v % kStripVecs * sizeof(Vec));
      float* total = out + r * out_stride + v * kLanes;
      store(total, madd(__builtin_convertvector(sums[r][v], Vec), scales, load(total)));
    }
  }
  for (int r = 0; r < Rows; ++r) {
    const float scale = load<float>(p.rows + r * row_stride + p.depth);
    float* totals = out + r * out_stride;
    for (int i = 0; i < Strips * kStrip; i += kLanes) store(totals + i, load(totals + i) * scale);
  }
}

}  // namespace kvrelay::KVRELAY_ISA
