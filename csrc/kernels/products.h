// The three kinds of product: of plain weights, of packed ones unpacked to floats, and of packed integers.
// Each says how a block's rows lie in scratch memory, and multiplies them by a run of panels.
#pragma once

#include "kernels/multiply_amx.h"
#include "kernels/multiply_packed.h"
#include "kernels/panel_output.h"

namespace kvrelay::KVRELAY_ISA {

// Consecutive output rows, and which of several matrices that lie end to end gives them.
struct RowBlock {
  int first_row, num_rows, matrix;
};

constexpr int kMaxBlockRows = 192;

template <class A>
struct FloatRows {
  static size_t block_bytes(const MatrixPart& part, int num_rows) {
    return sizeof(A) * part.depth * num_rows;
  }

  static void take_row(const MatrixPart& part, int, std::byte* block, int row, const float* from, int count) {
    copy_padded(from, count, reinterpret_cast<A*>(block) + size_t(row) * part.depth, part.depth);
  }
};

template <class T>
struct PlainProduct : FloatRows<Operand<T>> {
  static constexpr int kRows = kTileRows<T>, kBlockBytes = 256 << 10;
  static void multiply_panels(const LinearArgs& args, std::byte* scratch, RowBlock block, int first_panel,
                              int end_panel);
};

struct UnpackedProduct : FloatRows<float> {
  static constexpr int kRows = kTileRows<float>, kBlockBytes = 256 << 10;

  static void multiply_panels(const LinearArgs& args, std::byte* scratch, RowBlock block, int first_panel,
                              int end_panel) {
    alignas(64) float sums[round_up(kMaxBlockRows, kRows)][kPanel];
    for (int panel = first_panel; panel < end_panel; ++panel) {
      multiply_packed(reinterpret_cast<float*>(scratch), block.num_rows, args.part,
                      args.part.data + panel * args.part.panel_bytes(), sums[0]);
      for (int row = 0; row < block.num_rows; ++row)
        finish_panel(args, block.first_row + row, panel, sums[row]);
    }
  }
};

struct IntegerProduct {
  static constexpr int kRows = 16, kBlockBytes = 512 << 10;

  static size_t block_bytes(const MatrixPart& part, int num_rows) {
    return RoundedRows::size(part, num_rows);
  }

  static void take_row(const MatrixPart& part, int num_rows, std::byte* block, int row, const float* from,
                       int count) {
    RoundedRows(part, num_rows, block).take(row, from, count, part, zero_of_sums(*part.format));
  }

  static void multiply_panels(const LinearArgs& args, std::byte* scratch, RowBlock block, int first_panel,
                              int end_panel) {
    const RoundedRows rows(args.part, block.num_rows, scratch);
    PanelSums totals[kMaxBlockRows];
    for (int panel = first_panel; panel < end_panel; ++panel) {
      std::memset(totals, 0, round_up(block.num_rows, block.num_rows > 1 ? kRows : 1) * sizeof(PanelSums));
      expect_panel(args, block.first_row, block.num_rows, panel);
      multiply_integers(args.part, args.part.data + panel * args.part.panel_bytes(), rows, totals);
      for (int row = 0; row < block.num_rows; ++row) {
        finish_panel(args, block.first_row + row, panel, reinterpret_cast<float*>(totals[row]));
      }
    }
  }
};

// The widest tile is two panels.
constexpr int kPanelStrips = kPanel / kStrip, kPassPanels = 2;

template <class T>
void PlainProduct<T>::multiply_panels(const LinearArgs& args, std::byte* scratch, RowBlock rows,
                                      int first_panel, int end_panel) {
  const auto* block = reinterpret_cast<Operand<T>*>(scratch);
  const int first_row = rows.first_row, num_rows = rows.num_rows;
  const int depth = args.part.depth, num_tiles = ceil_div(num_rows, kTileRows<T>);
  const size_t size = size_t(depth) * kStrip, stride = depth;
  alignas(64) float sums[kTileRows<T>][kPassPanels * kPanel];
  const T *strips[kPassPanels * kPanelStrips], *upcoming[kPassPanels * kPanelStrips];
  for (int panel = first_panel; panel < end_panel; panel += kPassPanels) {
    const int num_panels = std::min(kPassPanels, end_panel - panel), count = num_panels * kPanelStrips;
    const T* weights = reinterpret_cast<const T*>(args.part.data) + size_t(panel) * kPanelStrips * size;
    for (int s = 0; s < count; ++s) strips[s] = weights + s * size;
    Product<T> product{block, stride, strips, count, depth, sums[0], kPassPanels * kPanel};
    // The first few row tiles share the fetching of the next panels. A single row does little but read, and
    // the CPU's own prefetcher is faster at that.
    const int next_count = kPanelStrips * std::min(kPassPanels, end_panel - panel - num_panels);
    const int num_fetching = next_count && num_rows > 1 ? std::min(num_tiles, 4) : 0;
    for (int tile = 0, row = 0; tile < num_tiles; ++tile) {
      const int rows = ceil_div(num_rows - row, num_tiles - tile);
      product.rows = block + row * stride;
      product.upcoming = tile < num_fetching ? upcoming : nullptr;
      if (product.upcoming) {
        product.upcoming_step = ceil_div(64, num_fetching);
        for (int s = 0; s < count; ++s)
          upcoming[s] = weights + (count + s % next_count) * size + size * tile / num_fetching;
      }
      for (int i = 0; i < num_panels; ++i) expect_panel(args, first_row + row, rows, panel + i);
      multiply(product, rows);
      for (int r = 0; r < rows; ++r) {
        for (int i = 0; i < num_panels; ++i)
          finish_panel(args, first_row + row + r, panel + i, sums[r] + i * kPanel);
      }
      row += rows;
    }
  }
}

}  // namespace kvrelay::KVRELAY_ISA
