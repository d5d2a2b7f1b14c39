// Choosing a token from a row of logits, and log-probabilities. Nothing is sorted.
#pragma once

#include "kernels/kernel_set.h"
#include "kernels/vec.h"

namespace kvrelay::KVRELAY_ISA {

// The highest logit, or NaN if there is a NaN among them.
inline float peak_logit(const float* logits, int count) {
  Vec peaks[4], nans[4] = {};  // four chains, so that none waits for its last result
  std::fill_n(peaks, 4, splat(-kInfinity));
  for (int i = 0; i < count; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int chain = 0; chain < 4; ++chain) {
      const Vec v = load_first(logits + i + chain * kLanes, count - i - chain * kLanes, -kInfinity);
      peaks[chain] = max(peaks[chain], v);
      nans[chain] = v != v ? v : nans[chain];
    }
  }
  return max_lane(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]))) +
         sum_lanes(nans[0] + nans[1] + nans[2] + nans[3]);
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

inline float block_peak(const float* block) {
  return max_lane(
      max(max(load(block), load(block + kLanes)), max(load(block + 2 * kLanes), load(block + 3 * kLanes))));
}

inline int first_at_peak(const float* logits, int count, float peak) {
  int start = 0;
  while (start + kSumStep <= count && block_peak(logits + start) < peak) start += kSumStep;
  return std::find(logits + start, logits + count, peak) - logits;
}

// Tokens' gaps below the highest logit, and an amount for each. Both are padded to whole steps.
struct Amounts {
  const float *gaps, *amounts;
  int padded;

  float within(float gap) const {
    return sum_over(padded, [&](int i) { return load(gaps + i) <= gap ? load(amounts + i) : Vec{}; });
  }

  // Copies those from `low` to `high` into `scratch`, which holds twice `padded`.
  Amounts between(float low, float high, float* scratch) const {
    float* kept_amounts = scratch + padded;
    int size = 0;
    for (int start = 0; start < padded; start += kLanes) {
      const Vec some = load(gaps + start);
      if (!any_lane((some >= low) & (some <= high))) continue;
      for (int i = start; i < start + kLanes; ++i) {
        scratch[size] = gaps[i];
        kept_amounts[size] = amounts[i];
        size += (gaps[i] >= low) & (gaps[i] <= high);
      }
    }
    std::fill(scratch + size, scratch + round_up(size, kSumStep), kInfinity);
    return {scratch, kept_amounts, round_up(size, kSumStep)};
  }
};

// The least gap within which the amounts add up to `wanted`. Non-negative floats are ordered as their bits
// are, so bisecting takes 31 trials whatever the distribution. The later ones see only the undecided tokens.
inline float least_gap(Amounts list, float wanted, float* scratch) {
  constexpr int kFullTrials = 13;  // the exponent and five more bits, which leave about 1% undecided
  const auto gap_of = [](uint32_t bits) { return std::bit_cast<float>(bits); };
  uint32_t low = 0, high = std::bit_cast<uint32_t>(std::numeric_limits<float>::max());
  float below_low = 0, set_aside = 0;
  for (int trial = 0; low < high; ++trial) {
    if (trial == kFullTrials) {
      list = list.between(gap_of(low), gap_of(high), scratch);
      set_aside = below_low;
    }
    const uint32_t middle = low + (high - low) / 2;
    const float sum = set_aside + list.within(gap_of(middle));
    if (sum >= wanted) {
      high = middle;
    } else {
      low = middle + 1;
      below_low = sum;
    }
  }
  return gap_of(low);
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

// As `race_bits` in race.py.
inline uint32_t race_bits(uint32_t key, uint32_t token) {
  for (int round = 0; round < 2; ++round) {
    token += key;
    token = (token ^ token >> 16) * 0x7feb352d;
    token = (token ^ token >> 15) * 0x846ca68b;
    token ^= token >> 16;
  }
  return token;
}

// The entry whose weight is highest against its own random wait. `tokens` are the entries' ids, or null.
inline int race(const float* weights, int padded, const int32_t* tokens, uint32_t key) {
  int winner = 0;
  float best = 0;
  for (int i = 0; i < padded; ++i) {
    if (weights[i] <= best * 0x1p-33f) continue;  // no wait is shorter
    const float uniform = (float(race_bits(key, tokens ? tokens[i] : i)) + 0.5f) * 0x1p-32f;
    if (weights[i] <= best * uniform) continue;  // the wait is longer than this
    if (const float speed = weights[i] / -std::log1p(-std::min(uniform, 1 - 0x1p-24f)); speed > best) {
      best = speed;
      winner = i;
    }
  }
  return winner;
}

// How far below `peak` a token can lie and still be among the top k: at least k blocks have one this near.
inline float top_k_reach(const float* logits, int count, float peak, int top_k, float* scratch) {
  const int num_blocks = count / kSumStep;
  if (top_k > num_blocks) return kInfinity;
  for (int block = 0; block < num_blocks; ++block)
    scratch[block] = peak - block_peak(logits + block * kSumStep);
  std::nth_element(scratch, scratch + top_k - 1, scratch + num_blocks);
  return scratch[top_k - 1];
}

// Lists the tokens within `reach` of the peak, in order, with their gaps. Returns how many there are.
inline int shortlist(const float* logits, int count, float peak, float reach, int32_t* tokens, float* gaps) {
  int size = 0;
  for (int start = 0; start < count; start += kSumStep) {
    if (start + kSumStep <= count && peak - block_peak(logits + start) > reach) continue;
    for (int token = start; token < std::min(count, start + kSumStep); ++token) {
      tokens[size] = token;
      gaps[size] = peak - logits[token];
      size += gaps[size] <= reach;
    }
  }
  return size;
}

// Top-k, top-p and min-p each keep the tokens within some gap of the highest logit, ties included. A cheap
// bound on that gap leaves a short list, and only the list is searched.
// `gaps` has room for five padded rows: gaps, weights, token ids, and two for the search.
inline int sample_row(const float* logits, int count, const double* settings, float* gaps) {
  const double temperature = settings[0], top_p = settings[2], min_p = settings[3];
  const int top_k = settings[1] < count ? settings[1] : 0;
  const float peak = peak_logit(logits, count);
  if (!std::isfinite(peak)) return -1;
  if (temperature == 0) return first_at_peak(logits, count, peak);

  int padded = round_up(count, kSumStep);
  float *weights = gaps + padded, *scratch = gaps + 3 * padded;
  int32_t* tokens = nullptr;  // until there is a list
  const float sharpness = std::min(1 / temperature, 1e30);
  const auto weight_of = [&](Vec gap) { return exp_negative(-gap * sharpness); };
  const auto gap_at = [&](int i) { return peak - load_first(logits + i, count - i, -kInfinity); };
  float total = 0, widest = kInfinity;
  if (top_k || top_p < 1) {
    if (!top_k) total = sum_over(padded, [&](int i) { return weight_of(gap_at(i)); });
    // However many tokens lie beyond top-p's reach, together they weigh less than half of what it drops.
    const float reach = top_k ? top_k_reach(logits, count, peak, top_k, gaps)
                              : -std::log((1 - top_p) * total / (2.0 * count)) / sharpness;
    tokens = reinterpret_cast<int32_t*>(weights + padded);
    const int size = shortlist(logits, count, peak, reach, tokens, gaps);
    padded = round_up(size, kSumStep);
    std::fill(gaps + size, gaps + padded, kInfinity);
  } else {
    for (int i = 0; i < padded; i += kLanes) store(gaps + i, gap_at(i));
  }

  const Amounts list{gaps, weights, padded};
  if (top_k) {
    std::fill_n(weights, padded, 1.f);
    widest = least_gap(list, top_k, scratch);
  }
  for (int i = 0; i < padded; i += kLanes) store(weights + i, weight_of(load(gaps + i)));
  if (top_k) total = list.within(widest);
  if (top_p < 1) widest = std::min(widest, least_gap(list, top_p * total, scratch));
  for (int i = 0; i < padded; i += kLanes) {
    const Vec weight = load(weights + i);
    store(weights + i, ((load(gaps + i) <= widest) & (weight >= float(min_p))) ? weight : Vec{});
  }
  const int drawn =
      settings[4] < 0 ? race(weights, padded, tokens, -1 - settings[4]) : draw(weights, padded, settings[4]);
  return tokens ? tokens[drawn] : drawn;
}

inline void sample(const SampleArgs& args, int rows, ThreadPool& pool) {
  const int count = args.vocab_size;
  pool.run(rows, 5 * round_up(count, kSumStep) * sizeof(float), [&](int row, Worker& worker) {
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
