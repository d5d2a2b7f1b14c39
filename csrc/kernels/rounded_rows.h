// A block of rows, rounded to int8 for integer products. Each group of a row's inputs has a scale of its own.
#pragma once

#include "kernels/vec_bytes.h"

namespace kvrelay::KVRELAY_ISA {

// What a row adds to the product of one span of weights, besides its bytes.
struct SpanTerms {
  float scale;
  int32_t start;  // of the integer sum: it makes up for the levels' zero
  float sum;      // of the span's rounded inputs, for the weights' mins
};

// Bytes are [depth / 64][rows][64], and terms [spans][rows], so that a tile's rows lie at fixed offsets.
class RoundedRows {
 public:
  static constexpr int kLine = 64;

  // With room for a tile that reads past the last row.
  static size_t size(const MatrixPart& part, int num_rows) {
    return bytes_size(part, num_rows) +
           (size_t(part.depth) / part.format->span * num_rows + 128) * sizeof(SpanTerms);
  }

  RoundedRows(const MatrixPart& part, int num_rows, std::byte* memory)
      : num_rows(num_rows),
        bytes_(reinterpret_cast<int8_t*>(memory)),
        terms_(reinterpret_cast<SpanTerms*>(memory + bytes_size(part, num_rows))) {}

  int8_t* bytes(int step, int row) const {
    return bytes_ + (size_t(step / kLine) * num_rows + row) * kLine + step % kLine;
  }
  SpanTerms* terms(int span, int row) const { return terms_ + size_t(span) * num_rows + row; }

  // `zero` is the level that stands for 0 in the integer sums. A NaN or an infinity makes its scale one too.
  void take(int row, const float* from, int count, const MatrixPart& part, int zero) const {
    with_span(*part.format, [&]<int Span>() { take<Span>(row, from, count, part.depth, zero); });
  }

  const int num_rows;

 private:
  static size_t bytes_size(const MatrixPart& part, int num_rows) {
    return size_t(round_up(part.depth, kLine)) * num_rows;
  }

  template <int Span>
  void take(int row, const float* from, int count, int depth, int zero) const {
    constexpr int kGroup = std::max(Span, kChunk), kVecs = kGroup / kLanes, kSpanVecs = Span / kLanes;
    constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    for (int first = 0; first < depth; first += kGroup) {
      Vec values[kVecs];
      Ints peaks = (Ints)splat(1e-30f);  // as integers, a NaN is above all other magnitudes
#pragma GCC unroll 8
      for (int v = 0; v < kVecs; ++v) {
        values[v] = load_first(from + first + v * kLanes, count - first - v * kLanes);
        const Ints magnitudes = (Ints)values[v] & 0x7fffffff;
        peaks = magnitudes > peaks ? magnitudes : peaks;
      }
      const float peak = std::bit_cast<float>(fold_ints(peaks, [](Ints a, Ints b) { return a > b ? a : b; }));
      const float inverse = 127 / peak, scale = peak / 127;
#pragma GCC unroll 2
      for (int s = 0; s < kGroup / Span; ++s) {
        Bits sums{};
#pragma GCC unroll 8
        for (int v = s * kSpanVecs; v < (s + 1) * kSpanVecs; ++v) {
          const Bits rounded = (Bits)(values[v] * inverse + kRound) - std::bit_cast<uint32_t>(kRound);
          store_bytes(bytes(first + v * kLanes, row), (Ints)rounded);
          sums += rounded;
        }
        const int16_t sum = fold_ints((Ints)sums, [](Ints a, Ints b) { return (Ints)((Bits)a + (Bits)b); });
        *terms(first / Span + s, row) = {scale, -zero * sum, scale * sum};
      }
    }
  }

  int8_t* const bytes_;
  SpanTerms* const terms_;
};

}  // namespace kvrelay::KVRELAY_ISA
