// The integer products of many rows on Intel's matrix unit, where there is one. The sums are the same.
#pragma once

#include "kernels/multiply_integer.h"

namespace kvrelay::KVRELAY_ISA {

#if defined(__AMX_INT8__)
// Holds the calling thread's tile registers, if it has enough rows to gain from them.
class IntegerUnit {
 public:
  IntegerUnit(const QuantFormat& format, int num_rows)
      : has_tiles_(num_rows >= kFewestRows), width_(std::min(format.span, 64)) {
    if (!has_tiles_) return;
    struct alignas(64) {
      uint8_t palette = 1, unused[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.row_bytes[tile] = tile / 2 == kInputs / 2 ? width_ : 64;
      shapes.rows[tile] = tile / 2 == kWeights / 2 ? width_ / 4 : kRows;
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  IntegerUnit(const IntegerUnit&) = delete;
  ~IntegerUnit() {
    if (has_tiles_) _tile_release();
  }

  void multiply(Stretch& stretch, const RoundedRows& rows, PanelSums* totals) const {
    if (!has_tiles_) return multiply_stretch(stretch, rows, totals);
    stretch.unpack_to_bytes(stretch.format.zero);
    stretch.has_mins() ? multiply_tiles<true>(stretch, rows, totals)
                       : multiply_tiles<false>(stretch, rows, totals);
  }

 private:
  static constexpr int kRows = 16, kFewestRows = 7;
  static constexpr int kSums = 0, kInputs = 4, kWeights = 6;  // each is the first of two tile registers

  // One span of a tile of rows and one strip, into the registers of this `Turn`.
  template <int Turn>
  [[gnu::always_inline]] void start(const Stretch& stretch, const RoundedRows& rows, int row, int strip,
                                    int span) const {
    asm volatile("tilezero %%tmm%c0" : : "i"(kSums + Turn));
    int step = span * stretch.format.span;
    for (const int end = step + stretch.format.span; step < end; step += width_) {
      const std::byte* weights = stretch.chunks[0] + step / 4 * kWordsBytes + strip * sizeof(Vec);
      asm volatile(
          "tileloadd (%0,%1), %%tmm%c4; tileloadd (%2,%3), %%tmm%c5; tdpbssd %%tmm%c5, %%tmm%c4, %%tmm%c6"
          :
          : "r"(rows.bytes(stretch.first_step + step, row)), "r"(long{RoundedRows::kLine}), "r"(weights),
            "r"(long{kWordsBytes}), "i"(kInputs + Turn), "i"(kWeights + Turn), "i"(kSums + Turn));
    }
  }

  template <int Turn>
  [[gnu::always_inline]] static void store_sums(Ints (&sums)[kRows]) {
    asm volatile("tilestored %%tmm%c3, (%1,%2)"
                 : "=m"(sums)
                 : "r"(sums), "r"(long{sizeof(Ints)}), "i"(kSums + Turn));
  }

  template <bool HasMins>
  void multiply_tiles(const Stretch& stretch, const RoundedRows& rows, PanelSums* totals) const {
    asm volatile("" ::: "memory");  // the tiles read what was just unpacked
    const int num_spans = stretch.num_chunks * kChunk / stretch.format.span,
              first_span = stretch.first_step / stretch.format.span;
    Lookahead lookahead(stretch, ceil_div(rows.num_rows, kRows));
    Ints sums[2][Stretch::kSpans][kPanelVecs][kRows];
    for (int row = 0; row < rows.num_rows; row += kRows) {
      for (int span = 0; span < num_spans; ++span) {
        start<0>(stretch, rows, row, 0, span);
        start<1>(stretch, rows, row, 1, span);
        store_sums<0>(sums[0][span][0]);
        store_sums<1>(sums[0][span][1]);
      }
      for (int i = 0; i < 8; ++i) lookahead();
      for (int strip = 0; strip < kPanelVecs; ++strip) {
        Vec own[kRows];
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r) own[r] = totals[row + r][strip];
        for (int span = 0; span < num_spans; ++span) {
          const SpanTerms* terms = rows.terms(first_span + span, row);
          const Vec scales = stretch.scales[span][strip], mins = HasMins ? stretch.mins[span][strip] : Vec{};
#pragma GCC unroll 16
          for (int r = 0; r < kRows; ++r)
            own[r] = add_span<HasMins>(own[r], sums[0][span][strip][r], terms[r], scales, mins);
        }
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r) totals[row + r][strip] = own[r];
      }
    }
  }

  const bool has_tiles_;
  const int width_;  // the steps of one instruction
};
#else
struct IntegerUnit {
  IntegerUnit(const QuantFormat&, int) {}
  static constexpr auto multiply = multiply_stretch;
};
#endif

}  // namespace kvrelay::KVRELAY_ISA
