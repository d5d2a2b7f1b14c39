// Causal attention over pages: one routine for prefill and decode.
//
// Keys are visited in blocks at fixed absolute positions, with a running softmax. Keys that a row may not see
// get a weight of exactly 0, so neither the chunk around a row nor the page size changes its bits. A sparse
// row is a span by itself, whose keys are the chosen ones, side by side. Slots behind a span's window may
// have gone to another sequence, and are never read.
//
// With int8 keys and values, both products are of integers: each query, and each row's weights in a block,
// are rounded to 16 bits with a scale of their own. The keys' scales go into the scores, and the values' into
// the weights.
//
// Latent attention has one vector for the key and the value of all heads. Those are gathered into tiles a
// block at a time. Compressed entries follow them through the same softmax.
#pragma once

#include <vector>

#include "kernels/kernel_set.h"
#include "kernels/kv_int8.h"
#include "kernels/multiply.h"

namespace kvrelay::KVRELAY_ISA {

constexpr int kBlockKeys = 256;
constexpr int kBlockTiles = kBlockKeys / kStrip;
constexpr int kTilesAhead = kLanes == 16 ? 4 : 2;  // as many as a few rows multiply at once
constexpr int kMaxHeadDim = 512;                   // a latent may be wider, but not its value
static_assert(int64_t{std::max(kMaxHeadDim, kBlockKeys)} * INT16_MAX * INT8_MAX <= INT32_MAX);

// Consecutive tokens of one sequence.
struct QuerySpan {
  int sequence, first_token, num_tokens;
};

// One span against one KV head. Its rows are (token, query head of that KV head) pairs.
template <class T>
class AttentionTask {
 public:
  static size_t scratch_bytes(const KvLayer& kv, int rows) {
    return kBlockTiles * kv.tile_size() * sizeof(T) + rows * (2 * kv.depth() + kLanes + 2) * sizeof(float);
  }

  AttentionTask(const AttentionArgs& args, QuerySpan span, int head, std::byte* scratch)
      : args_(args),
        kv_(args.kv),
        span_(span),
        head_(head),
        group_(args.num_heads / kv_.num_heads),
        num_rows_(span.num_tokens * group_),
        depth_(kv_.depth()),
        value_depth_(round_up(args.value_dim, kStrip)),
        spare_tiles_(reinterpret_cast<T*>(scratch)),
        outputs_(reinterpret_cast<float*>(spare_tiles_ + kBlockTiles * kv_.tile_size())),
        queries_(reinterpret_cast<Operand<T>*>(outputs_ + num_rows_ * depth_)),
        totals_(outputs_ + 2 * num_rows_ * depth_),
        peaks_(totals_ + num_rows_ * kLanes),
        query_scales_(peaks_ + num_rows_) {}

  void run() {
    for (int row = 0; row < num_rows_; ++row) {
      const float* query = args_.queries + head_index(row) * kv_.head_dim;
      if constexpr (kHasScales<T>) {
        query_scales_[row] = round_scaled(query, kv_.head_dim, queries_ + row * depth_, depth_);
      } else {
        copy_padded(query, kv_.head_dim, queries_ + row * depth_, depth_);
      }
    }
    std::fill_n(outputs_, num_rows_ * depth_, 0.f);
    std::fill_n(totals_, num_rows_ * kLanes, 0.f);
    for (int row = 0; row < num_rows_; ++row) {
      peaks_[row] = args_.sinks ? args_.sinks[head_ * group_ + row % group_] / args_.scale : -kInfinity;
      totals_[row * kLanes] = args_.sinks ? 1 : 0;
    }

    const bool sparse = args_.selection.applies_at(args_.batch.positions[span_.first_token]);
    add_keys(args_.latents ? &*args_.latents : nullptr, args_.window, args_.first, sparse && !args_.latents);
    if (args_.compressed) add_keys(&*args_.compressed, INT32_MAX, 0, sparse);
    for (int row = 0; row < num_rows_; ++row) {
      const float scale = 1 / sum_lanes(load(totals_ + row * kLanes));
      float* out = args_.out + head_index(row) * args_.value_dim;
      for (int i = 0; i < args_.value_dim; ++i) out[i] = outputs_[row * depth_ + i] * scale;
    }
  }

 private:
  void add_keys(const Entries* entries, int window, int first, bool sparse) {
    entries_ = entries;
    window_ = window;
    first_ = sparse ? 0 : first;
    sparse_ = sparse;
    const int num_keys = visible_keys(num_rows_ - 1);
    for (int first_key = first_visible(0) / kBlockKeys * kBlockKeys; first_key < num_keys;
         first_key += kBlockKeys) {
      find_tiles(first_key, std::min(kBlockKeys, num_keys - first_key));
      for (int row = 0; row < num_rows_; row += kTileRows<T>) {
        attend(row, std::min(kTileRows<T>, num_rows_ - row), first_key);
      }
    }
  }

  int token(int row) const { return span_.first_token + row / group_; }
  // A row sees the keys from first_visible up to visible_keys.
  int first_visible(int row) const {
    const int position = args_.batch.positions[token(row)];
    return std::max(std::min(first_, position), position + 1 - window_);
  }
  int visible_keys(int row) const {
    const int seen = args_.batch.positions[token(row)] + 1, size = args_.selection.group_size;
    if (entries_) return sparse_ ? args_.selection.num_groups : seen / entries_->ratio;
    return sparse_ ? args_.selection.num_groups * size + (seen - args_.selection.first) % size : seen;
  }
  size_t head_index(int row) const {
    return size_t(token(row)) * args_.num_heads + head_ * group_ + row % group_;
  }
  // After a sparse row's chosen groups comes its own unfinished one.
  int slot(int key) const {
    if (!sparse_) return args_.batch.slot(span_.sequence, key);
    const auto [groups, num_groups, size, first] = args_.selection;
    const int group = key / size < num_groups ? groups[size_t(span_.first_token) * num_groups + key / size]
                                              : (args_.batch.positions[span_.first_token] + 1 - first) / size;
    return args_.batch.slot(span_.sequence, first + group * size + key % size);
  }

  // Points at the block's tiles. A slot past the last key may hold anything, and 0 times NaN is NaN, so a
  // partial tile is copied with its spare values zeroed, or for int8 their scales are. Pages that don't line
  // up with tiles are gathered.
  void find_tiles(int first_key, int num_keys) {
    const int first_tile = std::max(0, first_visible(0) - first_key) / kStrip;
    for (int t = first_tile; t * kStrip < num_keys; ++t) {
      const int position = first_key + t * kStrip, count = std::min(kStrip, num_keys - t * kStrip);
      T* spare = spare_tiles_ + t * kv_.tile_size();
      if (entries_ || sparse_ || args_.batch.page_size % kStrip != 0) {
        tiles_[t] = gather_tile(position, count, spare);
      } else {
        tiles_[t] = kv_.template tile<T>(head_, slot(position));
        if (count < kStrip && !kHasScales<T>) tiles_[t] = trim_tile(tiles_[t], count, spare);
      }
      tile_offsets_[t] = tiles_[t] - tiles_[first_tile];
    }
    base_tile_ = tiles_[first_tile];
    if constexpr (kHasScales<T>) {
      for (int t = first_tile; t * kStrip < num_keys; ++t) {
        const KvEntry<T> first{const_cast<T*>(tiles_[t]), 0, depth_};
        std::memcpy(key_scales_ + t * kStrip, &first.key_scale(), kStrip * sizeof(float));
        std::memcpy(value_scales_ + t * kStrip, &first.value_scale(), kStrip * sizeof(float));
      }
      std::fill(value_scales_ + num_keys, value_scales_ + round_up(num_keys, kStrip), 0.f);
    }
  }

  const T* gather_tile(int first_key, int count, T* spare) const {
    const int first_entry = std::max(0, first_visible(0) - first_key);
    if (first_entry || count < kStrip || kv_.head_dim < depth_) std::fill_n(spare, kv_.tile_size(), T{});
    if (entries_) {
      for (int entry = first_entry; entry < count; ++entry)
        copy_entry(first_key + entry, {spare, entry, depth_});
      return spare;
    }
    const bool in_fours = sparse_ ? args_.selection.group_size % 4 == 0 && args_.selection.first == 0
                                  : args_.batch.page_size % 4 == 0;
    for (int entry = first_entry; entry < count;) {
      const KvEntry<T> from = kv_entry<T>(kv_, head_, slot(first_key + entry)), to{spare, entry, depth_};
      if (in_fours && entry % 4 == 0 && entry + 4 <= count) {
        from.copy_four(to);
        entry += 4;
        continue;
      }
      from.for_each(kv_.head_dim, [&](int i, T key, T value) {
        to.key(i) = key;
        to.value(i) = value;
      });
      from.copy_scales(to, 1);
      ++entry;
    }
    return spare;
  }

  void copy_entry(int index, const KvEntry<T>& to) const {
    if (sparse_)
      index = args_.selection.groups[size_t(span_.first_token) * args_.selection.num_groups + index];
    const T* from = entries_->of<T>(span_.sequence, index);
    to.for_each(kv_.head_dim, [&](int i, T& key, T& value) { key = value = from[i]; });
  }

  const T* trim_tile(const T* tile, int count, T* spare) const {
    std::copy_n(tile, kv_.tile_size(), spare);
    for (int entry = count; entry < kStrip; ++entry) {
      KvEntry<T>{spare, entry, depth_}.for_each(depth_, [](int, T&, T& value) { value = T{}; });
    }
    return spare;
  }

  void attend(int first_row, int rows, int block_start) {
    const int first_tile = std::max(0, first_visible(first_row) - block_start) / kStrip;
    const int first_key = block_start + first_tile * kStrip;
    const int num_keys = std::min(block_start + kBlockKeys, visible_keys(first_row + rows - 1)) - first_key;
    if (num_keys <= 0) return;
    const int num_tiles = ceil_div(num_keys, kStrip);
    const T* const* tiles = tiles_ + first_tile;
    alignas(64) float scores[kTileRows<T>][kBlockKeys];
    alignas(64) Operand<T> weights[kTileRows<T>][kBlockKeys];

    Product<T> keys{
        queries_ + first_row * depth_, size_t(depth_), tiles, num_tiles, depth_, scores[0], kBlockKeys};
    const T* upcoming[kBlockTiles];
    if (first_row == 0) {  // only the first rows find the keys in memory
      for (int t = 0; t < num_tiles; ++t) upcoming[t] = tiles[std::min(t + kTilesAhead, num_tiles - 1)];
      keys.upcoming = upcoming;
      keys.upcoming_step = 64;
    }
    multiply(keys, rows);
    const int width = num_tiles * kStrip;
    [[maybe_unused]] float weight_scales[kTileRows<T>];
    for (int r = 0; r < rows; ++r) {
      const int row = first_row + r;
      const int start = std::clamp(first_visible(row) - first_key, 0, width);
      const int end = std::clamp(visible_keys(row) - first_key, 0, width);
      if (start >= end) {  // its window has not begun, or its keys have ended
        std::fill_n(weights[r], width, Operand<T>{});
        weight_scales[r] = 0;
        continue;
      }
      if constexpr (kHasScales<T>)
        scale_by(scores[r], width, key_scales_ + first_tile * kStrip, query_scales_[row]);
      std::fill_n(scores[r], start, -kInfinity);
      std::fill(scores[r] + end, scores[r] + width, -kInfinity);
      if constexpr (kHasScales<T>) {
        weigh(row, scores[r], width, scores[r]);
        scale_by(scores[r], width, value_scales_ + first_tile * kStrip, 1);
        weight_scales[r] = round_scaled(scores[r], width, weights[r], width);
      } else {
        weigh(row, scores[r], width, weights[r]);
      }
    }
    add_values(first_row, rows, weights[0], weight_scales, first_tile, num_tiles);
  }

  static void scale_by(float* x, int width, const float* scales, float factor) {
    for (int i = 0; i < width; i += kLanes) store(x + i, load(x + i) * factor * load(scales + i));
  }

  void add_values(int first_row, int rows, const Operand<T>* weights, const float* weight_scales,
                  int first_tile, int num_tiles) {
    const T* strips[kMaxHeadDim / kStrip];
    for (int s = 0; s < value_depth_ / kStrip; ++s)
      strips[s] = base_tile_ + kStrip * depth_ + s * kStrip * kStrip;
    float* outputs = outputs_ + first_row * depth_;
    alignas(64) float sums[kTileRows<T> * kMaxHeadDim];
    multiply<T>({weights, kBlockKeys, strips, value_depth_ / kStrip, kStrip, kHasScales<T> ? sums : outputs,
                 size_t(depth_), tile_offsets_ + first_tile, num_tiles, /*accumulate=*/!kHasScales<T>},
                rows);
    if constexpr (kHasScales<T>) {
      for (int r = 0; r < rows; ++r) {
        for (int i = r * depth_; i < (r + 1) * depth_; i += kLanes) {
          store(outputs + i, madd(load(sums + i), splat(weight_scales[r]), load(outputs + i)));
        }
      }
    }
  }

  // Turns one row's scores into weights, and rescales what the row has summed so far to its new peak.
  template <class Weight>
  void weigh(int row, const float* scores, int width, Weight* weights) {
    const float scale = args_.scale;
    Vec peaks = splat(peaks_[row]);
    for (int i = 0; i < width; i += kLanes) peaks = max(peaks, load(scores + i));
    const float peak = max_lane(peaks);
    Vec total = load(totals_ + row * kLanes);
    if (peak != peaks_[row]) {
      const Vec decay = exp_negative(splat((peaks_[row] - peak) * scale));
      float* output = outputs_ + row * depth_;
      for (int i = 0; i < value_depth_; i += kLanes) store(output + i, load(output + i) * decay);
      total *= decay;
      peaks_[row] = peak;
    }
    for (int i = 0; i < width; i += kLanes) {
      const Vec weight = exp_negative((load(scores + i) - peak) * scale);
      total += weight;
      store(weights + i, weight);
    }
    store(totals_ + row * kLanes, total);
  }

  const AttentionArgs& args_;
  const KvLayer& kv_;
  const QuerySpan span_;
  const int head_, group_, num_rows_, depth_, value_depth_;
  // The keys that are being added: these entries, or if null the head's own.
  const Entries* entries_;
  int window_, first_;
  bool sparse_;
  T* const spare_tiles_;       // [kBlockTiles] tiles
  float* const outputs_;       // [rows, depth] weighted sums of values
  Operand<T>* const queries_;  // [rows, depth]
  float* const totals_;        // [rows, kLanes] sums of weights
  float* const peaks_;         // [rows] highest score
  float* const query_scales_;  // [rows], for int8
  alignas(64) float key_scales_[kBlockKeys], value_scales_[kBlockKeys];  // the block's, for int8
  const T* tiles_[kBlockTiles];
  const T* base_tile_;
  ptrdiff_t tile_offsets_[kBlockTiles];  // from base_tile_
};

// Heads that share their latents are cut into parts, where that gives idle threads something to do.
inline int parts_of_heads(int num_heads, int num_spans, int num_threads) {
  int parts = std::clamp(num_threads / num_spans, 1, ceil_div(num_heads, 8));
  while (num_heads % parts) --parts;
  return parts;
}

inline void attention(const AttentionArgs& given, int rows, ThreadPool& pool) {
  AttentionArgs args = given;
  if (args.value_dim > kMaxHeadDim) throw std::out_of_range("attention heads are at most 512 wide");
  check_pages(args.batch, rows, args.latents ? args.latents->num_slots : args.kv.num_tiles * kStrip);
  if (args.compressed) check_pages(args.compressed->batch, rows, args.compressed->num_slots);
  constexpr int kTaskRows = round_up(120, kTileRows<bf16>);  // whole tiles of 5 or of 6 rows too
  const int group = args.num_heads / args.kv.num_heads;
  const int span_tokens = std::max(1, kTaskRows / group);
  // Last tokens first: they see the most keys, and the short tasks then even out the threads.
  std::vector<QuerySpan> spans;
  for (int sequence = args.batch.sizes[0] - 1; sequence >= 0; --sequence) {
    const int start = args.batch.query_starts[sequence];
    for (int end = args.batch.query_starts[sequence + 1]; end > start;) {
      const bool sparse = args.selection.applies_at(args.batch.positions[end - 1]);
      const int count = sparse ? 1 : std::min(span_tokens, end - start);
      end -= count;
      spans.push_back({sequence, end, count});
    }
  }
  const int num_spans = spans.size();
  if (args.latents && num_spans) args.kv.num_heads = parts_of_heads(args.num_heads, num_spans, pool.width());
  with_type(args.kv, [&]<class T>(T) {
    const size_t scratch_bytes = AttentionTask<T>::scratch_bytes(args.kv, span_tokens * group);
    pool.run(num_spans * args.kv.num_heads, scratch_bytes, [&](int task, Worker& worker) {
      AttentionTask<T>(args, spans[task % num_spans], task / num_spans, worker.scratch).run();
    });
  });
}

}  // namespace kvrelay::KVRELAY_ISA
