// Products of float32 rows and packed weights. A chunk of a panel is unpacked into the L1 cache, and all of a
// block's rows multiply it there. So the sums are those of float32 weights with the same values, bit for bit.
#pragma once

#include "kernels/multiply.h"
#include "kernels/stretch.h"

namespace kvrelay::KVRELAY_ISA {

// sums[rows, kPanel] = rows[rows, depth] x the panel.
inline void multiply_packed(const float* rows, int num_rows, const MatrixPart& part, const std::byte* panel,
                            float* sums) {
  constexpr int kChunks = 4, kStrips = kPanel / kStrip;  // at a time
  Vec unpacked[kStrips][kChunks * kChunk][kStripVecs];
  const float* strips[kStrips] = {reinterpret_cast<float*>(unpacked[0]),
                                  reinterpret_cast<float*>(unpacked[1])};
  Stretch stretch(part);
  for (int first = 0; first < part.depth; first += Stretch::kSteps) {
    stretch.open(panel, first);
    Lookahead lookahead = stretch.lookahead(stretch.num_chunks);
    for (int chunk = 0; chunk < stretch.num_chunks; chunk += kChunks) {
      const int count = std::min(kChunks, stretch.num_chunks - chunk), step = first + chunk * kChunk;
      for (int c = 0; c < count; ++c) {
        lookahead();
        stretch.for_each_weight(chunk + c, [&](int i, int vec, Vec weights) {
          unpacked[vec / kStripVecs][c * kChunk + i][vec % kStripVecs] = weights;
        });
      }
      for (int row = 0; row < num_rows; row += kTileRows<float>) {
        multiply<float>({rows + size_t(row) * part.depth + step, size_t(part.depth), strips, kStrips,
                         count * kChunk, sums + row * kPanel, kPanel, nullptr, 1, /*accumulate=*/step > 0},
                        std::min(kTileRows<float>, num_rows - row));
      }
    }
  }
}

// The first `count` weights of one column.
inline void unpack_column(const MatrixPart& part, int column, int count, float* out) {
  const int own_vec = column % kPanel / kLanes, lane = column % kLanes;
  Stretch stretch(part);
  for (int first = 0; first < count; first += Stretch::kSteps) {
    stretch.open(part.data + column / kPanel * part.panel_bytes(), first);
    for (int chunk = 0; chunk < stretch.num_chunks; ++chunk) {
      stretch.for_each_weight(chunk, [&](int i, int vec, Vec weights) {
        const int step = first + chunk * kChunk + i;
        if (vec == own_vec && step < count) out[part.order ? part.order[step] : step] = weights[lane];
      });
    }
  }
}

}  // namespace kvrelay::KVRELAY_ISA
