// The gated delta rule, one token at a time in float32, for prefill, decode and drafts alike. The chunked
// form is faster on long prompts, but it rounds differently for each cut of the chunks.
#pragma once

#include "kernels/rowwise.h"

namespace kvrelay::KVRELAY_ISA {

// One head of one sequence. Its state is a [key_dim, value_dim] matrix whose columns don't affect each other,
// so a few columns at a time go through all the tokens while they stay in the L1 cache.
class DeltaTask {
 public:
  static constexpr int kVecs = 4, kColumns = kVecs * kLanes;

  static size_t scratch_bytes(const DeltaArgs& args, int rows) {
    return size_t(args.key_dim) * kColumns * sizeof(float) + rows * sizeof(Step);
  }

  DeltaTask(const DeltaArgs& args, int sequence, int head, std::byte* scratch)
      : args_(args),
        sequence_(sequence),
        head_(head),
        first_row_(args.batch.query_starts[sequence]),
        end_row_(args.batch.query_starts[sequence + 1]),
        columns_(reinterpret_cast<float*>(scratch)),
        steps_(reinterpret_cast<Step*>(columns_ + args.key_dim * kColumns)) {}

  void run() {
    for (int row = first_row_; row < end_row_; ++row) steps_[row - first_row_] = prepare(row);
    const int dim = args_.value_dim;
    int column = 0;
    for (; column + kColumns <= dim; column += kColumns) recur<kVecs>(column, kColumns);
    for (; column < dim; column += kLanes) recur<1>(column, dim - column);
    for (int row = first_row_; row < end_row_; ++row) {
      float* out = args_.out + head_offset(row);
      const float* gates = args_.gates + head_offset(row);
      rms_norm(out, args_.norm, args_.eps, dim, out);
      map_lanes(out, dim, [&](auto at) {
        return at(out) * (args_.sigmoid_gate ? sigmoid(at(gates)) : silu(at(gates)));
      });
    }
  }

 private:
  struct Step {
    const float *query, *key, *value;
    float query_scale, key_scale;  // they make both unit vectors, and divide the query by sqrt(key_dim)
    float decay, write;
  };

  size_t head_offset(int row) const { return (size_t(row) * args_.num_heads + head_) * args_.value_dim; }

  Step prepare(size_t row) const {
    const int dim = args_.key_dim, heads = args_.num_heads, keys_width = args_.num_key_heads * dim;
    const float* qkv = args_.qkv + row * (2 * keys_width + heads * args_.value_dim);
    const float* query = qkv + head_ / (heads / args_.num_key_heads) * dim;
    const float* key = query + keys_width;
    const float* rates = args_.rates + row * 2 * heads + head_;
    const float forget = rates[heads] + args_.forget_bias[head_];
    const float softplus = forget > 20 ? forget : std::log1p(std::exp(forget));
    return {query,
            key,
            qkv + 2 * keys_width + head_ * args_.value_dim,
            1 / std::sqrt((dot(query, query, dim) + 1e-6f) * dim),
            1 / std::sqrt(dot(key, key, dim) + 1e-6f),
            std::exp(-args_.forget_scale[head_] * softplus),
            1 / (1 + std::exp(-rates[0]))};
  }

  // A step reads the state where the last one left it, and writes it straight to where it is wanted.
  template <int Vecs>
  void recur(int column, int count) {
    const int key_dim = args_.key_dim, value_dim = args_.value_dim;
    const int lanes = Vecs > 1 ? kLanes : count;
    const size_t corner = size_t(head_) * key_dim * value_dim + column;
    const float* from = args_.states.of(args_.batch.state_sources[sequence_]) + corner;
    int from_stride = value_dim;
    if (args_.batch.positions[first_row_] == 0) {
      std::fill_n(columns_, key_dim * kColumns, 0.f);
      from = columns_;
      from_stride = kColumns;
    }
    for (int row = first_row_; row < end_row_; ++row) {
      const Step step = steps_[row - first_row_];
      const int target = args_.batch.state_targets[row], to_stride = target < 0 ? kColumns : value_dim;
      float* const to = target < 0 ? columns_ : args_.states.of(target) + corner;

      Vec change[Vecs] = {}, sums[Vecs] = {};
      for (int k = 0; k < key_dim; ++k) {
        for (int v = 0; v < Vecs; ++v) {
          change[v] =
              madd(splat(step.key[k]), load_first(from + k * from_stride + v * kLanes, lanes), change[v]);
        }
      }
      for (int v = 0; v < Vecs; ++v) {
        const Vec recalled = change[v] * (step.decay * step.key_scale);
        change[v] =
            (load_first(step.value + column + v * kLanes, lanes) - recalled) * (step.write * step.key_scale);
      }
      for (int k = 0; k < key_dim; ++k) {
        const Vec key = splat(step.key[k]), query = splat(step.query[k]);
        for (int v = 0; v < Vecs; ++v) {
          const Vec state =
              madd(key, change[v], load_first(from + k * from_stride + v * kLanes, lanes) * step.decay);
          store_first(to + k * to_stride + v * kLanes, lanes, state);
          sums[v] = madd(query, state, sums[v]);
        }
      }
      for (int v = 0; v < Vecs; ++v) {
        store_first(args_.out + head_offset(row) + column + v * kLanes, lanes, sums[v] * step.query_scale);
      }
      from = to;
      from_stride = to_stride;
    }
  }

  const DeltaArgs& args_;
  const int sequence_, head_, first_row_, end_row_;
  float* const columns_;  // [key_dim, kColumns]
  Step* const steps_;
};

inline void delta_rule(const DeltaArgs& args, int rows, ThreadPool& pool) {
  check_states(args.batch, rows, args.states);
  pool.run(args.batch.sizes[0] * args.num_heads, DeltaTask::scratch_bytes(args, rows),
           [&](int task, Worker& worker) {
             DeltaTask(args, task / args.num_heads, task % args.num_heads, worker.scratch).run();
           });
}

}  // namespace kvrelay::KVRELAY_ISA
