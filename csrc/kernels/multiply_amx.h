// A panel's integer product: on Intel's matrix unit where that is quicker, and else on the vector units. The
// sums are the same.
#pragma once

#include "kernels/amx.h"
#include "kernels/multiply_integer.h"

namespace kvrelay::KVRELAY_ISA {

#if defined(__AMX_INT8__)
// For 16 rows at a time, the matrix unit stores every span's sums, and then the vector units scale them.
// Mixing the two kinds of instruction more finely is slower.
template <int Span, bool HasMins>
void multiply_stretch_on_tiles(Stretch& stretch, const RoundedRows& rows, PanelSums* totals) {
  using tiles::kInputs, tiles::kRows, tiles::kSums, tiles::kWeights;
  constexpr int kLine = RoundedRows::kLine;
  const unsigned num_spans = stretch.num_chunks * kChunk / Span;
  const size_t num_rows = rows.num_rows;
  Lookahead lookahead = stretch.lookahead(stretch.num_chunks + ceil_div(num_rows, kRows) * 2 * num_spans);
  stretch.unpack_to_bytes(stretch.format.zero, lookahead);
  const std::byte* const weights = stretch.chunks[0];
  Ints sums[Stretch::kSteps / Span][kPanelVecs][kRows];

  for (size_t row = 0; row < num_rows; row += kRows) {
    const int8_t* const inputs = rows.bytes(stretch.first_step, row);
    for (unsigned first = 0; first <= num_spans; first += 2) {  // a span is stored while the next computes
      tiles::for_each<2>([&]<int Turn>() __attribute__((always_inline)) {
        const unsigned span = first + Turn;
        if (span < num_spans) {
          lookahead();
          tiles::for_each<2>([]<int S>() { tiles::zero<kSums + 2 * Turn + S>(); });
          for (unsigned step = span * Span; step < (span + 1) * Span; step += kLine) {
            tiles::load<kInputs + Turn>(inputs + step / kLine * num_rows * kLine + step % kLine, kLine);
            tiles::for_each<2>([&]<int S>() __attribute__((always_inline)) {
              tiles::load<kWeights + S>(weights + step / 4 * kWordsBytes + S * sizeof(Vec), kWordsBytes);
              tiles::multiply_add<int8_t, kSums + 2 * Turn + S, kInputs + Turn, kWeights + S>();
            });
          }
        }
        if (span - 1 < num_spans) {
          tiles::for_each<2>(
              [&]<int S>() { tiles::store<kSums + 2 * (1 - Turn) + S>(sums[span - 1][S], sizeof(Ints)); });
        }
      });
    }
    for (int strip = 0; strip < kPanelVecs; ++strip) {
      const SpanTerms* terms = rows.terms(stretch.first_step / Span, row);
      Vec own[kRows];
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) own[r] = totals[row + r][strip];
      for (unsigned span = 0; span < num_spans; ++span, terms += num_rows) {
        if (span % 2) lookahead();
        const Vec scales = stretch.scales[span][strip], mins = HasMins ? stretch.mins[span][strip] : Vec{};
#pragma GCC unroll 16
        for (int r = 0; r < kRows; ++r)
          own[r] = add_span<HasMins>(own[r], sums[span][strip][r], terms[r], scales, mins);
      }
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) totals[row + r][strip] = own[r];
    }
  }
}
#endif

// totals[rows, kPanel] += rows x the panel. It has room for whole tiles of rows.
inline void multiply_integers(const MatrixPart& part, const std::byte* panel, const RoundedRows& rows,
                              PanelSums* totals) {
  Stretch stretch(part);
#if defined(__AMX_INT8__)
  // Storing and scaling a tile's sums costs the same for any rows and any span, so the least go without.
  if (rows.num_rows >= 10 && stretch.format.span >= kChunk) {
    tiles::configure(tiles::kRows, std::min(stretch.format.span, RoundedRows::kLine));
    for (int first = 0; first < part.depth; first += Stretch::kSteps) {
      stretch.open(panel, first);
      with_span(stretch.format, [&]<int Span>() {
        if constexpr (Span >= kChunk)
          (stretch.has_mins() ? multiply_stretch_on_tiles<Span, true>
                              : multiply_stretch_on_tiles<Span, false>)(stretch, rows, totals);
      });
    }
    return;
  }
#endif
  for (int first = 0; first < part.depth; first += Stretch::kSteps) {
    stretch.open(panel, first);
    multiply_stretch(stretch, rows, totals);
  }
}

}  // namespace kvrelay::KVRELAY_ISA
