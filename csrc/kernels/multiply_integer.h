// Products of int8 rows and packed integer weights.
//
// A span's integer sum is exact, however it is computed, and `add_span` adds the spans up in order. So a
// row's bits depend on neither the tile nor the instructions that computed it.
#pragma once

#include "kernels/rounded_rows.h"
#include "kernels/stretch.h"

namespace kvrelay::KVRELAY_ISA {

using PanelSums = Vec[kPanelVecs];

template <bool HasMins>
[[gnu::always_inline]] inline Vec add_span(Vec total, Ints sum, const SpanTerms& row, Vec scales, Vec mins) {
  total = madd(to_floats(sum), scales * row.scale, total);
  return HasMins ? madd(-mins, splat(row.sum), total) : total;
}

constexpr int kIntegerTileRows = kLanes / (kLanes == 16 && kSumsInShorts ? 4 : 2), kIntegerTileVecs = 2;

// Adds a stretch to `Rows` rows of totals. `HalfSpans` is for spans of half a chunk.
template <int Rows, int Vecs, class C, int Highest, bool HalfSpans>
[[gnu::noinline]] void integer_tile(const Stretch& stretch, const RoundedRows& rows, int first_row,
                                    int first_vec, PanelSums* totals, Lookahead& shared_lookahead) {
  Lookahead lookahead = shared_lookahead;
  const int span_chunks = stretch.format.input_group() / kChunk, num_chunks = stretch.num_chunks;
  const size_t num_rows = rows.num_rows;
  const bool has_mins = stretch.has_mins();
  const int8_t* const bytes = rows.bytes(stretch.first_step, first_row);
  const SpanTerms* terms = rows.terms(stretch.first_step / stretch.format.span, first_row);
  int span = 0;

  const auto multiply_span = [&]<int FirstQuad, int EndQuad>(int first_chunk) __attribute__((always_inline)) {
    QuadSum<Highest> sums[Rows][Vecs];
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vecs; ++i) sums[i / Vecs][i % Vecs].start(terms[i / Vecs].start);
    unsigned chunk = first_chunk;
    do {
      if (FirstQuad == 0) lookahead();
      const int8_t* inputs = bytes + chunk / 2 * num_rows * RoundedRows::kLine + chunk % 2 * kChunk;
      const std::byte* codes = stretch.chunks[chunk] + first_vec * sizeof(Bits);
#pragma GCC unroll 8
      for (int quad = FirstQuad; quad < EndQuad; ++quad) {
        Bits levels[Vecs];
#pragma GCC unroll 8
        for (int v = 0; v < Vecs; ++v) levels[v] = C::quad(stretch.format, codes, quad, v);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) {
          const Ints input = load<int32_t>(inputs + r * RoundedRows::kLine + 4 * quad) + Ints{};
#pragma GCC unroll 8
          for (int v = 0; v < Vecs; ++v) sums[r][v].add(levels[v], input);
        }
      }
#pragma GCC unroll 32
      for (int i = 0; i < Rows * Vecs; ++i) sums[i / Vecs][i % Vecs].end_chunk();
    } while (!HalfSpans && ++chunk < unsigned(first_chunk + span_chunks));

    const auto add_up = [&]<bool HasMins>() __attribute__((always_inline)) {
      Vec scales[Vecs], mins[Vecs];
#pragma GCC unroll 8
      for (int v = 0; v < Vecs; ++v) {
        scales[v] = stretch.scales[span][first_vec + v];
        mins[v] = HasMins ? stretch.mins[span][first_vec + v] : Vec{};
      }
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const SpanTerms row = terms[r];
        Vec* total = totals[first_row + r] + first_vec;
#pragma GCC unroll 8
        for (int v = 0; v < Vecs; ++v)
          total[v] = add_span<HasMins>(total[v], sums[r][v].total(), row, scales[v], mins[v]);
      }
    };
    has_mins ? add_up.template operator()<true>() : add_up.template operator()<false>();
    terms += num_rows;
    ++span;
  };

  for (int chunk = 0; chunk < num_chunks; chunk += span_chunks) {
    multiply_span.template operator()<0, kChunkQuads / (1 + HalfSpans)>(chunk);
    if constexpr (HalfSpans) multiply_span.template operator()<kChunkQuads / 2, kChunkQuads>(chunk);
  }
  shared_lookahead = lookahead;
}

template <int Rows, int Vecs, class C, int Highest>
void integer_tiles(const Stretch& stretch, const RoundedRows& rows, int first_row, PanelSums* totals,
                   Lookahead& lookahead) {
  const auto tile = stretch.format.span < kChunk ? integer_tile<Rows, Vecs, C, Highest, true>
                                                 : integer_tile<Rows, Vecs, C, Highest, false>;
  for (int vec = 0; vec < kPanelVecs; vec += Vecs) tile(stretch, rows, first_row, vec, totals, lookahead);
}

// For a stretch that is unpacked to bytes.
template <int Highest, int Rows = kIntegerTileRows>
void byte_tiles(const Stretch& stretch, const RoundedRows& rows, int first_row, int count, PanelSums* totals,
                Lookahead& lookahead) {
  if constexpr (Rows > 1) {
    if (count < Rows)
      return byte_tiles<Highest, Rows - 1>(stretch, rows, first_row, count, totals, lookahead);
  }
  integer_tiles<Rows, kIntegerTileVecs, Codes<8>, Highest>(stretch, rows, first_row, totals, lookahead);
}

// Calls body.template operator()<Highest>() with the bound on levels that gives the quickest QuadSum.
template <class Body>
auto with_level_bound(const QuantFormat& format, const Body& body) {
  if constexpr (kSumsInShorts) {
    if (format.highest_level <= 15) return body.template operator()<15>();
    if (format.highest_level <= 127) return body.template operator()<127>();
  }
  return body.template operator()<255>();
}

// What `RoundedRows::take` needs for `multiply_stretch`.
inline int zero_of_sums(const QuantFormat& format) {
  return format.zero - with_level_bound(format, []<int Highest>() { return QuadSum<Highest>::kOffset; });
}

inline void multiply_stretch(Stretch& stretch, const RoundedRows& rows, PanelSums* totals) {
  with_level_bound(stretch.format, [&]<int Highest>() {
    if (rows.num_rows == 1) {  // it would use each unpacked byte once, so it unpacks in registers
      constexpr int kVecs = std::min(kPanelVecs, 4);
      Lookahead lookahead = stretch.lookahead(stretch.num_chunks);
      return with_codes(stretch.format, [&]<class C>(C) {
        if constexpr (!kSumsInShorts || C::kHighest == 255 || Highest == (C::kHighest <= 15 ? 15 : 127)) {
          integer_tiles<1, kVecs, C, Highest>(stretch, rows, 0, totals, lookahead);
        }
      });
    }
    const int num_tiles = ceil_div(rows.num_rows, kIntegerTileRows);
    Lookahead lookahead =
        stretch.lookahead(stretch.num_chunks * (1 + num_tiles * kPanelVecs / kIntegerTileVecs));
    stretch.unpack_to_bytes(0, lookahead);
    for (int tile = 0, row = 0; tile < num_tiles; ++tile) {
      const int count = ceil_div(rows.num_rows - row, num_tiles - tile);
      byte_tiles<Highest>(stretch, rows, row, count, totals, lookahead);
      row += count;
    }
  });
}

}  // namespace kvrelay::KVRELAY_ISA
