// Linear layers on packed weights, with the bias and the activation fused in.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernel_set.h"
#include "kernels/multiply_amx.h"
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
  using enum LinearArgs::Role;
  const int width = args.role == kGateAndUp ? kPanel / 2 : kPanel;
  const int count = std::min(width, args.outputs - panel * width);
  float* out = args.out + size_t(row) * args.out_stride + panel * width;
  const float* bias = args.part.bias;
  const Activation activation = args.activation;
  const auto column = [&](int i) {
    return bias ? load(sums + i) + load(bias + panel * kPanel + i) : load(sums + i);
  };
  for (int i = 0; i < count; i += kLanes) {
    Vec value = args.role == kUp ? load_first(out + i, count - i) : activate(activation, column(i));
    if (args.role != kPlain) value *= up_factor(activation, column(args.role == kUp ? i : i + width));
    store_first(out + i, count - i, value);
  }
}

// Asks for the lines that `finish_panel` will write. They lie far apart, and it would wait for each in turn.
inline void expect_panel(const LinearArgs& args, int first_row, int num_rows, int panel) {
  const int width = args.role == LinearArgs::Role::kGateAndUp ? kPanel / 2 : kPanel;
  for (int row = first_row; row < first_row + num_rows; ++row) {
    for (int i = 0; i < width; i += kStrip)
      __builtin_prefetch(args.out + size_t(row) * args.out_stride + panel * width + i, 1, 2);
  }
}

// Consecutive output rows, and which of several matrices that lie end to end gives them.
struct RowBlock {
  int first_row, num_rows, matrix;
};

constexpr int kMaxBlockRows = 192;

// Each kind of product below says how a block's rows lie in scratch memory, and multiplies them by
// a run of panels.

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

// A few milliseconds of one core. Another pod that wants the core back waits for no more than a task.
constexpr int64_t kMaxTaskProducts = 1 << 27;

// Cuts the rows of each matrix into blocks of about equal size and of whole tiles, which stay in the L2
// cache.
template <class P>
std::vector<RowBlock> cut_into_blocks(const MatrixPart& part, std::span<const int> starts) {
  const int fitting = P::kBlockBytes / (P::block_bytes(part, kMaxBlockRows) / kMaxBlockRows);
  const int max_rows = std::clamp(fitting, 48, kMaxBlockRows);
  std::vector<RowBlock> blocks;
  for (int matrix = 0; matrix + 1 < int(starts.size()); ++matrix) {
    const int start = starts[matrix], end = starts[matrix + 1];
    if (start == end) continue;
    const int size = round_up(ceil_div(end - start, ceil_div(end - start, max_rows)), P::kRows);
    for (int row = start; row < end; row += size) blocks.push_back({row, std::min(size, end - row), matrix});
  }
  return blocks;
}

// Turns the rows into the blocks' operands, once for all threads. Gives each block's.
template <class P>
std::vector<std::byte*> take_blocks(const LinearArgs& args, const std::vector<RowBlock>& blocks,
                                    const int* input_rows, ThreadPool& pool) {
  constexpr int kTaskRows = 8;
  const MatrixPart& part = args.part;
  const auto size = [&](const RowBlock& block) {
    return (P::block_bytes(part, block.num_rows) + 63) / 64 * 64;
  };
  size_t total_bytes = 0;
  int tasks_per_block = 0;
  for (const RowBlock& block : blocks) {
    total_bytes += size(block);
    tasks_per_block = std::max(tasks_per_block, ceil_div(block.num_rows, kTaskRows));
  }
  std::vector<std::byte*> operands{pool.shared_scratch(total_bytes)};
  for (const RowBlock& block : blocks) operands.push_back(operands.back() + size(block));

  pool.run(blocks.size() * tasks_per_block, args.inputs * sizeof(float), [&](int task, Worker& worker) {
    const int index = task / tasks_per_block, first = task % tasks_per_block * kTaskRows;
    const auto [first_row, num_rows, matrix] = blocks[index];
    for (int r = first; r < std::min(first + kTaskRows, num_rows); ++r) {
      const float* from =
          args.x + size_t(input_rows ? input_rows[first_row + r] : first_row + r) * args.inputs;
      if (part.order) {
        auto* ordered = reinterpret_cast<float*>(worker.scratch);
        for (int i = 0; i < args.inputs; ++i) ordered[i] = from[part.order[size_t(matrix) * args.inputs + i]];
        from = ordered;
      }
      P::take_row(part, num_rows, operands[index], r, from, args.inputs);
    }
  });
  return operands;
}

// A task is a block of rows times a run of panels.
template <class P>
void multiply_blocks(const LinearArgs& args, std::span<const int> starts, const int* input_rows,
                     ThreadPool& pool) {
  const MatrixPart& part = args.part;
  const std::vector<RowBlock> blocks = cut_into_blocks<P>(part, starts);
  const std::vector<std::byte*> operands = take_blocks<P>(args, blocks, input_rows, pool);
  const int num_panels = part.num_panels, num_blocks = blocks.size();
  int most_rows = 0;
  for (const RowBlock& block : blocks) most_rows = std::max(most_rows, block.num_rows);
  // A run starts cold, so with few rows, where memory matters most, each thread has just one.
  const int width = pool.width(), wanted_tasks = width == 1 ? 1 : width * (most_rows > 48 ? 8 : 1);
  const int64_t panel_products = int64_t{most_rows} * part.depth * kPanel;
  const int longest_run = round_up(std::max<int>(1, kMaxTaskProducts / panel_products), kPassPanels);
  const int num_runs =
      std::clamp(ceil_div(wanted_tasks, num_blocks), ceil_div(num_panels, longest_run), num_panels);

  pool.run(num_blocks * num_runs, 0, [&](int task, Worker&) {
    const int index = task / num_runs, run = task % num_runs;
    LinearArgs own = args;
    own.part.data += blocks[index].matrix * (num_panels * part.panel_bytes());
    if (own.part.bias) own.part.bias += size_t(blocks[index].matrix) * num_panels * kPanel;
    P::multiply_panels(own, operands[index], blocks[index], num_panels * run / num_runs,
                       num_panels * (run + 1) / num_runs);
  });
}

// For a stack of matrices: matrix m gives the output rows from starts[m] to starts[m + 1]. Output row r comes
// from row input_rows[r] of args.x, or from row r if that is null.
inline void multiply_stack(const LinearArgs& args, std::span<const int> starts, const int* input_rows,
                           ThreadPool& pool) {
  if (args.part.rounds_inputs) return multiply_blocks<IntegerProduct>(args, starts, input_rows, pool);
  if (args.part.format) return multiply_blocks<UnpackedProduct>(args, starts, input_rows, pool);
  with_type(args.part.dtype,
            [&]<class T>(T) { multiply_blocks<PlainProduct<T>>(args, starts, input_rows, pool); });
}

inline void linear(const LinearArgs& args, int rows, ThreadPool& pool) {
  const int starts[] = {0, rows};
  multiply_stack(args, starts, nullptr, pool);
}

}  // namespace kvrelay::KVRELAY_ISA
