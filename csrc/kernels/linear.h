// Linear layers on packed weights, with the bias and the activation fused in.
#pragma once

#include <functional>
#include <vector>

#include "kernels/kernel_set.h"
#include "kernels/multiply_int8.h"
#include "kernels/multiply_packed.h"

namespace kvrelay::KVRELAY_ISA {

inline Vec activate(const Activation& activation, Vec x) {
  using enum Activation::Function;
  const float limit = activation.limit;
  switch (activation.function) {
    case kSilu:
      return silu(x);
    case kGelu:  // its tanh form, with tanh(y) = 2 * sigmoid(2 * y) - 1
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case kClampedSilu:
      x = x > limit ? splat(limit) : x;
      return x * sigmoid(activation.slope * x);
    case kSoftCap:
      return limit * (2.f * sigmoid(2 / limit * x) - 1.f);
    default:
      return x;
  }
}

// What a gated matrix multiplies its activated gate by.
inline Vec up_factor(const Activation& activation, Vec up) {
  if (activation.function != Activation::Function::kClampedSilu) return up;
  const Vec limit = splat(activation.limit);
  return (up > limit ? limit : up < -limit ? -limit : up) + 1.f;
}

// Writes one row's share of a panel to the output.
inline void finish_panel(const LinearArgs& args, int row, int panel, const float* sums) {
  const int width = args.gated ? kPanel / 2 : kPanel;
  const int count = std::min(width, args.outputs - panel * width);
  float* out = args.out + size_t(row) * args.outputs + panel * width;
  const float* bias = args.matrix.bias;
  const Activation activation = args.matrix.activation;
  const auto column = [&](int i) {
    return bias ? load(sums + i) + load(bias + panel * kPanel + i) : load(sums + i);
  };
  for (int i = 0; i < count; i += kLanes) {
    const Vec value = activate(activation, column(i));
    store_first(out + i, count - i, args.gated ? value * up_factor(activation, column(i + width)) : value);
  }
}

// The widest tile is two panels.
constexpr int kPanelStrips = kPanel / kStrip, kPassPanels = 2;

template <class T>
  requires(!kIsPacked<T>)
void multiply_panels(const LinearArgs& args, const Operand<T>* block, int first_row, int num_rows,
                     int first_panel, int end_panel) {
  const int depth = args.matrix.depth, num_tiles = ceil_div(num_rows, kTileRows<T>);
  const size_t size = strip_size<T>(depth), stride = operand_stride<T>(depth);
  alignas(64) float sums[kTileRows<T>][kPassPanels * kPanel];
  const T *strips[kPassPanels * kPanelStrips], *upcoming[kPassPanels * kPanelStrips];
  for (int panel = first_panel; panel < end_panel; panel += kPassPanels) {
    const int num_panels = std::min(kPassPanels, end_panel - panel), count = num_panels * kPanelStrips;
    const T* weights = static_cast<const T*>(args.matrix.strips) + size_t(panel) * kPanelStrips * size;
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
      multiply(product, rows);
      for (int r = 0; r < rows; ++r) {
        for (int i = 0; i < num_panels; ++i)
          finish_panel(args, first_row + row + r, panel + i, sums[r] + i * kPanel);
      }
      row += rows;
    }
  }
}

constexpr int kMaxBlockRows = 192;

template <class T>
  requires kIsPacked<T>
void multiply_panels(const LinearArgs& args, const Operand<T>* block, int first_row, int num_rows,
                     int first_panel, int end_panel) {
  alignas(64) float sums[round_up(kMaxBlockRows, kTileRows<T>)][kPanel];
  const int depth = args.matrix.depth;
  for (int panel = first_panel; panel < end_panel; ++panel) {
    const T* weights =
        static_cast<const T*>(args.matrix.strips) + panel * kPanelStrips * strip_size<T>(depth);
    multiply_packed(block, num_rows, weights, depth, sums[0]);
    for (int row = 0; row < num_rows; ++row) finish_panel(args, first_row + row, panel, sums[row]);
  }
}

// Consecutive output rows, and which of several matrices that lie end to end gives them.
struct RowBlock {
  int first_row, num_rows, matrix;
};

// The most rows in a block, so that it stays in the L2 cache.
template <class T>
int max_block_rows(const Matrix& matrix) {
  constexpr int kBlockBytes = 256 << 10;
  return std::clamp<int>(kBlockBytes / (matrix.depth * sizeof(Operand<T>)), 48, kMaxBlockRows);
}

// A few milliseconds of one core. Another pod that wants the core back waits for no more than a task.
constexpr int64_t kMaxTaskProducts = 1 << 27;

// A task is a block of rows times a run of panels. Output row r comes from row input_of(r) of args.x.
template <class T, class InputOf>
void multiply_blocks(const LinearArgs& args, const std::vector<RowBlock>& blocks, const InputOf& input_of,
                     ThreadPool& pool) {
  const int depth = args.matrix.depth, num_panels = args.matrix.num_panels, num_blocks = blocks.size();
  const size_t stride = operand_stride<T>(depth),
               matrix_size = num_panels * (kPanel / kStrip) * strip_size<T>(depth);
  int most_rows = 0;
  for (const RowBlock& block : blocks) most_rows = std::max(most_rows, block.num_rows);
  // A run starts cold, so with few rows, where memory matters most, each thread has just one.
  const int width = pool.width(), wanted_tasks = width == 1 ? 1 : width * (most_rows > 48 ? 8 : 1);
  const int64_t panel_products = int64_t{most_rows} * depth * kPanel;
  const int longest_run = round_up(std::max<int>(1, kMaxTaskProducts / panel_products), kPassPanels);
  const int num_runs =
      std::clamp(ceil_div(wanted_tasks, num_blocks), ceil_div(num_panels, longest_run), num_panels);

  pool.run(num_blocks * num_runs, most_rows * stride * sizeof(Operand<T>), [&](int task, Worker& worker) {
    const auto [first_row, num_rows, matrix] = blocks[task / num_runs];
    auto* block = reinterpret_cast<Operand<T>*>(worker.scratch);
    if (worker.note != first_row) {
      for (int r = 0; r < num_rows; ++r) {
        take_row(args.x + size_t(input_of(first_row + r)) * args.inputs, args.inputs, block + r * stride,
                 depth);
      }
      worker.note = first_row;
    }
    LinearArgs own = args;
    own.matrix.strips = static_cast<const T*>(args.matrix.strips) + matrix * matrix_size;
    if (own.matrix.bias) own.matrix.bias += size_t(matrix) * num_panels * kPanel;
    const int run = task % num_runs;
    multiply_panels<T>(own, block, first_row, num_rows, num_panels * run / num_runs,
                       num_panels * (run + 1) / num_runs);
  });
}

// Cuts the rows from `start` to `end` into blocks of about equal size and of whole tiles.
template <class T>
void add_blocks(std::vector<RowBlock>& blocks, int start, int end, int matrix, int max_rows) {
  if (start == end) return;
  const int size = round_up(ceil_div(end - start, ceil_div(end - start, max_rows)), kTileRows<T>);
  for (int row = start; row < end; row += size) blocks.push_back({row, std::min(size, end - row), matrix});
}

inline void linear(const LinearArgs& args, int rows, ThreadPool& pool) {
  with_matrix_type(args.matrix.dtype, [&]<class T>(T) {
    std::vector<RowBlock> blocks;
    add_blocks<T>(blocks, 0, rows, 0, max_block_rows<T>(args.matrix));
    multiply_blocks<T>(args, blocks, std::identity{}, pool);
  });
}

}  // namespace kvrelay::KVRELAY_ISA
