// A mixture of experts: runs each expert on the rows that chose it, and adds the parts up.
#pragma once

#include <numeric>

#include "kernels/linear.h"
#include "kernels/rowwise.h"

namespace kvrelay::KVRELAY_ISA {

// A choice is one of a row's experts. Its part is its row in the scratch buffers, which are sorted by expert.
inline void experts(const ExpertsArgs& args, int rows, ThreadPool& pool) {
  const int top_k = args.top_k, width = args.width, num_choices = rows * top_k;
  check_indexes(args.chosen, num_choices, 0, args.num_experts, "a row has chosen no real expert");
  std::vector<int> starts(args.num_experts + 1), part_of_choice(num_choices), row_of_part(num_choices);
  for (int i = 0; i < num_choices; ++i) part_of_choice[i] = starts[args.chosen[i] + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int i = 0; i < num_choices; ++i) {
    part_of_choice[i] += starts[args.chosen[i]];
    row_of_part[part_of_choice[i]] = i / top_k;
  }

  for (const LinearArgs& each : args.gate_up) multiply_stack(each, starts, row_of_part.data(), pool);
  for (const LinearArgs& each : args.down) multiply_stack(each, starts, nullptr, pool);

  for_each_row(rows, pool, 0, [&](size_t row, float*) {
    map_lanes(args.out + row * width, width, [&](auto at) {
      Vec sum{};
      for (size_t i = row * top_k; i < (row + 1) * top_k; ++i) {
        sum = madd(splat(args.weights[i]), at(args.parts + size_t(part_of_choice[i]) * width), sum);
      }
      return sum;
    });
  });
}

}  // namespace kvrelay::KVRELAY_ISA
