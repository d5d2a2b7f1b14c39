// Choosing a token from a row of logits, and log-probabilities. Nothing is sorted.
#pragma once

#include "kernels/kernel_set.h"
#include "kernels/vec.h"

namespace kvrelay::KVRELAY_ISA {

// The highest logit, or NaN if there is a NaN among them.
inline float peak_logit(const float* logits, int count) {
  Vec peaks = splat(-kInfinity), nans{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec v = load_first(logits + i, count - i, -kInfinity);
    peaks = max(peaks, v);
    nans = v != v ? v : nans;
  }
  return max_lane(peaks) + sum_lanes(nans);
}

// Rows of scratch are padded to this many floats, which lets sums run in four chains.
constexpr int kSumStep = 4 * kLanes;

template <class Term>
float sum_over(int padded, const Term& term) {
  Vec sums[4] = {};
  for (int i = 0; i < padded; i += kSumStep) {
    for (int chain = 0; chain < 4; ++chain) sums[chain] += term(i + chain * kLanes);
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The least non-negative float for which `enough` holds; it must hold from there on up. Non-negative floats
// are ordered as their bits are, so this takes 31 trials whatever the distribution.
template <class Enough>
float least_float(const Enough& enough) {
  uint32_t low = 0, high = std::bit_cast<uint32_t>(std::numeric_limits<float>::max());
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (enough(std::bit_cast<float>(middle))) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return std::bit_cast<float>(low);
}

// The token whose stretch of the running sum of weights holds `uniform` of the total.
inline int draw(const float* weights, int padded, double uniform) {
  const auto block_sum = [&](int start) {
    return sum_over(kSumStep, [&](int i) { return load(weights + start + i); });
  };
  double left = 0;
  for (int start = 0; start < padded; start += kSumStep) left += block_sum(start);
  left *= uniform;
  // Rounding may leave something over at the end. Then the last token that has any weight is the one.
  int block = 0, token = 0;
  for (int start = 0; start < padded; start += kSumStep) {
    const float sum = block_sum(start);
    if (sum > 0) block = start;
    if (left < sum) break;
    left -= sum;
  }
  for (int i = block; i < block + kSumStep && left >= 0; ++i) {
    if (weights[i] > 0) token = i;
    left -= weights[i];
  }
  return token;
}

// Top-k, top-p and min-p each keep the tokens within some gap of the highest logit, ties included.
inline int sample_row(const float* logits, int count, const double* settings, float* gaps) {
  const double temperature = settings[0], top_k = settings[1], top_p = settings[2], min_p = settings[3];
  const float peak = peak_logit(logits, count);
  if (!std::isfinite(peak)) return -1;
  if (temperature == 0) return std::find(logits, logits + count, peak) - logits;

  const int padded = round_up(count, kSumStep);
  float* weights = gaps + padded;
  const float sharpness = std::min(1 / temperature, 1e30);
  for (int i = 0; i < padded; i += kLanes) {
    const Vec gap = peak - load_first(logits + i, count - i, -kInfinity);
    store(gaps + i, gap);
    store(weights + i, exp_negative(-gap * sharpness));
  }
  const auto tokens_within = [&](float gap) {
    return sum_over(padded, [&](int i) { return load(gaps + i) <= gap ? splat(1) : Vec{}; });
  };
  const auto mass_within = [&](float gap) {
    return sum_over(padded, [&](int i) { return load(gaps + i) <= gap ? load(weights + i) : Vec{}; });
  };
  float widest = kInfinity;
  if (top_k > 0 && top_k < count)
    widest = least_float([&](float gap) { return tokens_within(gap) >= top_k; });
  if (top_p < 1) {
    const double wanted = top_p * mass_within(widest);
    widest = least_float([&](float gap) { return mass_within(gap) >= wanted; });
  }
  for (int i = 0; i < padded; i += kLanes) {
    const Vec weight = load(weights + i);
    store(weights + i, ((load(gaps + i) <= widest) & (weight >= float(min_p))) ? weight : Vec{});
  }
  return draw(weights, padded, settings[4]);
}

inline void sample(const SampleArgs& args, int rows, ThreadPool& pool) {
  const int count = args.vocab_size;
  pool.run(rows, 2 * round_up(count, kSumStep) * sizeof(float), [&](int row, Worker& worker) {
    args.token_ids[row] = sample_row(args.logits + size_t(row) * count, count, args.settings + row * 5,
                                     reinterpret_cast<float*>(worker.scratch));
  });
}

// Highest first, and the lower id first among equals.
inline void find_top(const float* logits, int count, int32_t* top, int num_top) {
  if (num_top == 0) return;
  for (int token = 0; token < count; ++token) {
    if (token >= num_top && !(logits[token] > logits[top[num_top - 1]])) continue;
    int rank = std::min(token, num_top - 1);
    for (; rank > 0 && logits[token] > logits[top[rank - 1]]; --rank) top[rank] = top[rank - 1];
    top[rank] = token;
  }
}

inline void score(const ScoreArgs& args, int rows, ThreadPool& pool) {
  const int count = args.vocab_size, width = 1 + args.num_top;
  for (int row = 0; row < rows; ++row) {
    check_indexes(args.token_ids + row * width, 1, 0, count, "a token id is outside the vocabulary");
  }
  pool.run(rows, 0, [&](int row, Worker&) {
    const float* logits = args.logits + size_t(row) * count;
    const float peak = peak_logit(logits, count);
    const float log_total = std::log(sum_over(round_up(count, kSumStep), [&](int i) {
      return exp_negative(load_first(logits + i, count - i, -kInfinity) - peak);
    }));
    int32_t* token_ids = args.token_ids + row * width;
    find_top(logits, count, token_ids + 1, args.num_top);
    for (int i = 0; i < width; ++i) args.logprobs[row * width + i] = logits[token_ids[i]] - peak - log_total;
  });
}

}  // namespace kvrelay::KVRELAY_ISA
