// Linear layers on packed weights, with the bias and the gated activation fused in.
#pragma once

#include "kernels/kernel_set.h"
#include "kernels/multiply.h"

namespace kvrelay::KVRELAY_ISA {

// Writes one row's share of a panel to the output.
inline void finish_panel(const LinearArgs& args, int row, int panel, const float* sums) {
  const int width = args.gated ? kPanel / 2 : kPanel;
  const int count = std::min(width, args.outputs - panel * width);
  float* out = args.out + size_t(row) * args.outputs + panel * width;
  const float* bias = args.matrix.bias;
  const auto column = [&](int i) {
    return bias ? load(sums + i) + load(bias + panel * kPanel + i) : load(sums + i);
  };
  for (int i = 0; i < count; i += kLanes) {
    store_first(out + i, count - i, args.gated ? silu(column(i)) * column(i + width) : column(i));
  }
}

template <class T>
void multiply_panel(const LinearArgs& args, const Operand<T>* block, int first_row, int num_rows, int panel,
                    bool has_next) {
  const int depth = args.matrix.depth;
  const T* weights = static_cast<const T*>(args.matrix.strips) + size_t(panel) * kPanel * depth;
  constexpr int kStrips = kPanel / kStrip;
  const T* strips[kStrips];
  for (int s = 0; s < kStrips; ++s) strips[s] = weights + size_t(s) * kStrip * depth;

  alignas(64) float sums[kTileRows<T>][kPanel];
  Product<T> product{block, size_t(depth), strips, kStrips, depth, sums[0], kPanel};
  // The first row tiles share the fetching of the next panel, so that memory is busy while they compute.
  const int num_tiles = ceil_div(num_rows, kTileRows<T>);
  for (int tile = 0, row = 0, fetched = has_next ? 0 : kStrips; tile < num_tiles; ++tile) {
    const int rows = ceil_div(num_rows - row, num_tiles - tile);
    product.rows = block + size_t(row) * depth;
    product.upcoming =
        reinterpret_cast<const std::byte*>(weights + size_t(kStrips + fetched) * kStrip * depth);
    product.upcoming_lines = ceil_div(kStrips - fetched, num_tiles - tile);
    multiply(product, rows);
    for (int r = 0; r < rows; ++r) finish_panel(args, first_row + row + r, panel, sums[r]);
    fetched += product.upcoming_lines;
    row += rows;
  }
}

// A task is a block of rows, small enough to stay in the L2 cache, times a run of panels.
inline void linear(const LinearArgs& args, int rows, ThreadPool& pool) {
  with_type(args.matrix.dtype, [&]<class T>(T) {
    constexpr int kBlockBytes = 256 << 10;
    const int depth = args.matrix.depth, num_panels = args.matrix.num_panels;
    const int row_bytes = depth * sizeof(Operand<T>);
    const int num_blocks = ceil_div(rows, std::clamp(kBlockBytes / row_bytes, 48, 192));
    const int block_rows = round_up(ceil_div(rows, num_blocks), kTileRows<T>);
    const int wanted_tasks = pool.size() == 1 ? 1 : pool.size() * (rows > kTileRows<T> ? 8 : 1);
    const int num_runs = std::min(num_panels, ceil_div(wanted_tasks, num_blocks));

    pool.run(ceil_div(rows, block_rows) * num_runs, size_t(block_rows) * row_bytes,
             [&](int task, Worker& worker) {
               const int first_row = task / num_runs * block_rows, run = task % num_runs;
               const int num_rows = std::min(block_rows, rows - first_row);
               auto* block = reinterpret_cast<Operand<T>*>(worker.scratch);
               if (worker.note != first_row) {
                 for (int r = 0; r < num_rows; ++r) {
                   copy_padded(args.x + size_t(first_row + r) * args.inputs, args.inputs,
                               block + size_t(r) * depth, depth);
                 }
                 worker.note = first_row;
               }
               const int end = num_panels * (run + 1) / num_runs;
               for (int panel = num_panels * run / num_runs; panel < end; ++panel) {
                 multiply_panel<T>(args, block, first_row, num_rows, panel, panel + 1 < end);
               }
             });
  });
}

}  // namespace kvrelay::KVRELAY_ISA
