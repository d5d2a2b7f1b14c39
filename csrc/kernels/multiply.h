// The micro-kernel: a few rows times a list of strips. Linear layers and both attention products use it.
//
// Each output is one running sum over the steps, in order, in its own lane. So its bits don't depend on the
// tile shape that computed it.
#pragma once

#include "kernels/amx.h"
#include "kernels/vec.h"

namespace kvrelay::KVRELAY_ISA {

constexpr int kStripVecs = kStrip / kLanes;
// Widening weights takes registers too. With a sixth row, sums spill to memory and cost a third of the speed.
template <class T>
constexpr int kTileRows = std::min(std::is_same_v<T, Operand<T>> ? 6 : 5, kAccumulators / kStripVecs);

// out[rows, count * 16] = rows[rows, segments * depth] x strips. The summed dimension may come in several
// segments that lie apart, as the values of several pages do.
template <class T>
struct Product {
  const Operand<T>* rows;
  size_t row_stride;
  const T* const* strips;  // [count], for the first segment
  int count;
  int depth;
  float* out;
  size_t out_stride;
  const ptrdiff_t* segment_offsets = nullptr;  // from the first segment's strips; null for one segment
  int num_segments = 1;
  bool accumulate = false;  // not for int8 strips
  // Memory that the caller needs next, a place for each strip, or null. With each line of a strip, this many
  // more bytes are requested from its place, so that they arrive while the tile computes.
  const T* const* upcoming = nullptr;
  int upcoming_step = 0;
};

// A step below a line repeats some requests, which costs less than a branch.
template <int Strips, bool Fetches>
class Fetcher {
 public:
  template <class T>
  Fetcher(const Product<T>& p, int first_strip) : step_(p.upcoming_step) {
    if constexpr (Fetches) std::copy_n(p.upcoming + first_strip, Strips, places_);
  }

  void operator()() {
    if constexpr (Fetches) {
#pragma GCC unroll 4
      for (const void* place : places_) __builtin_prefetch(static_cast<const char*>(place) + offset_, 0, 2);
      offset_ += step_;
    }
  }

 private:
  const void* places_[Strips];
  size_t offset_ = 0, step_;
};

// Products with int8 strips are summed exactly, and become floats at the end.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, int8_t>, Ints, Vec>;

// Adds one line of each strip to the sums.
template <int Rows, int Vecs, class T, class A>
[[gnu::always_inline]] inline void add_line(Sum<T> (&sums)[Rows][Vecs], const A* rows, size_t row_stride,
                                            const T* const* strips, ptrdiff_t offset) {
#pragma GCC unroll 2
  for (int half = 0; half < kLineSteps<T> / kLineSteps<A>; ++half) {
    Bits line[Vecs];
#pragma GCC unroll 16
    for (int v = 0; v < Vecs; ++v) {
      const T* from = strips[v / kStripVecs] + offset + v % kStripVecs * kLanes * kLineSteps<T>;
      if constexpr (std::is_same_v<T, int8_t>) {
        line[v] = (Bits)widen_pairs(from);
      } else {
        line[v] = load<Bits>(from);
        if constexpr (!std::is_same_v<T, A>) line[v] = half ? line[v] & 0xffff0000 : line[v] << 16;
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const A* input = rows + r * row_stride + half;
#pragma GCC unroll 16
      for (int v = 0; v < Vecs; ++v) {
        if constexpr (std::is_same_v<A, float>) {
          accumulate(sums[r][v], splat(*input), (Vec)line[v]);
        } else {
          sums[r][v] = dot_pair(input, line[v], sums[r][v]);
        }
      }
    }
  }
}

template <int Rows, int Strips, bool Fetches, class T>
void multiply_tile(const Product<T>& p, int first_strip) {
  constexpr int kVecs = Strips * kStripVecs;
  float* const out = p.out + first_strip * kStrip;
  const size_t out_stride = p.out_stride;
  const T* strips[Strips];
  for (int s = 0; s < Strips; ++s) strips[s] = p.strips[first_strip + s];

  Sum<T> sums[Rows][kVecs];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kVecs; ++i) {
    sums[i / kVecs][i % kVecs] =
        p.accumulate ? load<Sum<T>>(out + i / kVecs * out_stride + i % kVecs * kLanes) : Sum<T>{};
  }
  const Operand<T>* rows = p.rows;
  Fetcher<Strips, Fetches> fetch(p, first_strip);
  for (int segment = 0; segment < p.num_segments; ++segment) {
    ptrdiff_t offset = p.segment_offsets ? p.segment_offsets[segment] : 0;
    for (const auto* end = rows + p.depth; rows < end; rows += kLineSteps<T>) {
      fetch();
      add_line(sums, rows, p.row_stride, strips, offset);
      offset += kStrip * kLineSteps<T>;
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kVecs; ++i) {
    store(out + i / kVecs * out_stride + i % kVecs * kLanes,
          __builtin_convertvector(sums[i / kVecs][i % kVecs], Vec));
  }
}

// The widest tiles that fit in the registers, and narrower ones for what is left.
template <int Rows, int Strips, class T>
void multiply_strips(const Product<T>& p, int strip) {
  if constexpr (Strips == 1 || Rows * Strips * kStripVecs <= kAccumulators) {
    for (; strip + Strips <= p.count; strip += Strips) {
      p.upcoming ? multiply_tile<Rows, Strips, true>(p, strip) : multiply_tile<Rows, Strips, false>(p, strip);
    }
  }
  if constexpr (Strips > 1) multiply_strips<Rows, Strips / 2>(p, strip);
}

// `num_rows` is at most kTileRows.
template <class T, int Rows = kTileRows<T>>
void multiply(const Product<T>& product, int num_rows) {
  if constexpr (Rows > 1) {
    if (num_rows < Rows) return multiply<T, Rows - 1>(product, num_rows);
  }
  multiply_strips<Rows, 4>(product, 0);
}

#if defined(__AMX_BF16__)
// The matrix unit takes every bfloat16 product, however few its rows, because it rounds in its own way.
template <>
inline constexpr int kTileRows<bf16> = tiles::kRows;

template <int Strips>
void multiply_on_tiles(const Product<bf16>& p, int strip, int steps) {
  using tiles::for_each, tiles::kInputs, tiles::kSums, tiles::kWeights, tiles::load, tiles::store;
  for (; strip + Strips <= p.count; strip += Strips) {
    float* const out = p.out + strip * kStrip;
    for_each<Strips>([&]<int S>() {
      p.accumulate ? load<kSums + S>(out + S * kStrip, p.out_stride * sizeof(float))
                   : tiles::zero<kSums + S>();
    });
    const bf16* rows = p.rows;
    const int fetched_bytes = p.upcoming ? p.upcoming_step * steps / 2 : 0;
    for (int segment = 0, fetched = 0; segment < p.num_segments; ++segment) {
      const ptrdiff_t offset = p.segment_offsets ? p.segment_offsets[segment] : 0;
      for (int step = 0; step < p.depth; step += steps, rows += steps, fetched += fetched_bytes) {
        load<kInputs>(rows, p.row_stride * sizeof(bf16));
        for_each<Strips>([&]<int S>() __attribute__((always_inline)) {
          load<kWeights + S % 2>(p.strips[strip + S] + offset + step * kStrip, 64);
          tiles::multiply_add<bf16, kSums + S, kInputs, kWeights + S % 2>();
          for (int i = 0; i < fetched_bytes; i += 64) {
            __builtin_prefetch(reinterpret_cast<const char*>(p.upcoming[strip + S]) + fetched + i, 0, 2);
          }
        });
      }
    }
    for_each<Strips>([&]<int S>() { store<kSums + S>(out + S * kStrip, p.out_stride * sizeof(float)); });
  }
  if constexpr (Strips > 1) multiply_on_tiles<Strips / 2>(p, strip, steps);
}

template <>
inline void multiply<bf16>(const Product<bf16>& product, int num_rows) {
  const int steps = product.depth % 32 ? 16 : 32;
  tiles::configure(num_rows, steps * sizeof(bf16));
  multiply_on_tiles<4>(product, 0, steps);
}
#endif

}  // namespace kvrelay::KVRELAY_ISA
