// Linear layers: cuts their rows into blocks, and shares the products out among threads.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "kernels/products.h"

namespace kvrelay::KVRELAY_ISA {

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
    RowBlock block = blocks[index];
    if (args.num_groups > 1) {  // their outputs lie side by side
      own.out += block.matrix * (args.out_stride / args.num_groups);
      block.first_row -= starts[block.matrix];
    }
    P::multiply_panels(own, operands[index], block, num_panels * run / num_runs,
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
  if (args.num_groups == 1) return multiply_stack(args, std::array{0, rows}, nullptr, pool);
  std::vector<int> starts{0}, input_rows;
  for (int group = 0; group < args.num_groups; ++group) {
    for (int row = 0; row < rows; ++row) input_rows.push_back(row * args.num_groups + group);
    starts.push_back(input_rows.size());
  }
  multiply_stack(args, starts, input_rows.data(), pool);
}

}  // namespace kvrelay::KVRELAY_ISA
