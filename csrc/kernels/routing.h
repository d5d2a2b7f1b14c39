// Chooses each row's experts and their weights. The best come first, and the lower index wins a tie.
#pragma once

#include <numeric>
#include <span>

#include "kernels/rowwise.h"

namespace kvrelay::KVRELAY_ISA {

// Returns the index of the highest score, which is then out of the running.
inline int take_best(float* scores, int count) {
  float* best = std::max_element(scores, scores + count);
  *best = -kInfinity;
  return best - scores;
}

// Rules out the experts of all but the best groups. A group counts by the sum of its best two.
inline void keep_best_groups(const RouteArgs& args, float* scores, float* group_scores) {
  const int size = args.num_experts / args.num_groups;
  for (int group = 0; group < args.num_groups; ++group) {
    float best = -kInfinity, second = -kInfinity;
    for (const float score : std::span(scores + group * size, size)) {
      second = std::max(second, std::min(best, score));
      best = std::max(best, score);
    }
    group_scores[group] = best + second;
  }
  for (int i = 0; i < args.top_groups; ++i) take_best(group_scores, args.num_groups);
  for (int group = 0; group < args.num_groups; ++group) {
    if (group_scores[group] != -kInfinity) std::fill_n(scores + group * size, size, -kInfinity);
  }
}

// A softmax's are not yet divided by their sum.
inline void find_chances(RouteArgs::Score score, const float* logits, int count, float* chances) {
  if (score == RouteArgs::Score::kSqrtSoftplus) {
    std::transform(logits, logits + count, chances,
                   [](float x) { return std::sqrt(x > 20 ? x : std::log1p(std::exp(x))); });
    return;
  }
  const float peak = *std::max_element(logits, logits + count);
  map_lanes(chances, count, [&](auto at) {
    return score == RouteArgs::Score::kSigmoid ? sigmoid(at(logits)) : exp_negative(at(logits) - peak);
  });
}

inline void choose_best(const RouteArgs& args, const float* chances, float* scores, int32_t* chosen) {
  const int count = args.num_experts;
  map_lanes(scores, count, [&](auto at) { return args.bias ? at(chances) + at(args.bias) : at(chances); });
  if (args.top_groups < args.num_groups) keep_best_groups(args, scores, scores + count);
  for (int k = 0; k < args.top_k; ++k) chosen[k] = take_best(scores, count);
}

inline void route(const RouteArgs& args, int rows, ThreadPool& pool) {
  const int count = args.num_experts, top_k = args.top_k;
  if (args.table)
    check_indexes(args.token_ids, rows, 0, args.vocab_size, "a token id is outside the vocabulary");
  for_each_row(rows, pool, 2 * count + args.num_groups, [&](size_t row, float* chances) {
    find_chances(args.score, args.logits + row * count, count, chances);
    int32_t* chosen = args.chosen + row * top_k;
    if (args.table) {
      std::copy_n(args.table + size_t(args.token_ids[row]) * top_k, top_k, chosen);
    } else {
      choose_best(args, chances, chances + count, chosen);
    }
    float total = 0;
    for (int k = 0; k < top_k; ++k) total += chances[chosen[k]];
    if (!args.normalize) {
      total = args.score == RouteArgs::Score::kSoftmax ? std::accumulate(chances, chances + count, 0.f) : 1;
    }
    for (int k = 0; k < top_k; ++k) {
      const float scale = args.scales ? args.scales[chosen[k]] : 1;
      args.weights[row * top_k + k] = chances[chosen[k]] / (total + 1e-20f) * scale;
    }
  });
}

}  // namespace kvrelay::KVRELAY_ISA
