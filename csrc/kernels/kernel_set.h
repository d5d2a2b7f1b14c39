// The arguments of each kernel, and the table through which one instruction set's kernels are called.
//
// Activations are dense float32 rows. Every kernel computes a row in one fixed order, whatever other rows
// are present and however many threads there are.
#pragma once

#include <stdexcept>

#include "kernels/layout.h"
#include "thread_pool.h"

namespace kvrelay {

// The staging buffers of one forward. Their contents change between runs; their addresses don't.
struct Batch {
  const int32_t* sizes;         // {sequences, width of block_table}
  const int32_t* positions;     // [rows]
  const int32_t* slots;         // [rows]; -1 stores nothing
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* block_table;   // [sequences, width] page numbers
  int page_size;
};

struct EmbedArgs {
  Matrix table;
  const int32_t* token_ids;
  float* out;
  int vocab_size, width;
};

struct LinearArgs {
  Matrix matrix;
  const float* x;
  float* out;
  int inputs, outputs;
  bool gated;  // out = silu(gate) * up
};

struct NormArgs {
  float* residual;
  const float* update;  // added to `residual` in place first, unless null
  const float* weight;
  float* out;
  int width;
  float eps;
};

struct RopeArgs {
  const float* qkv;         // [rows, heads + 2 * kv heads, head_dim]
  const float* rotation;    // [positions, {cos, sin}, pairs]
  const float* query_norm;  // per-head RMS norm weights, or null
  const float* key_norm;
  float* queries;
  KvLayer kv;
  Batch batch;
  int num_heads, num_positions, num_pairs;
  float eps;
};

struct AttentionArgs {
  const float* queries;
  float* out;
  KvLayer kv;
  Batch batch;
  int num_heads;
};

struct SampleArgs {
  const float* logits;
  const double* settings;  // [rows, {temperature, top_k, top_p, min_p, uniform draw}]
  int32_t* token_ids;      // -1 where the logits give no distribution
  int vocab_size;
};

struct ScoreArgs {
  const float* logits;
  int32_t* token_ids;  // [rows, 1 + num_top]: column 0 is given, and the likeliest are written after it
  float* logprobs;     // [rows, 1 + num_top]
  int vocab_size, num_top;
};

template <class Args>
using Kernel = void (*)(const Args&, int rows, ThreadPool&);

// A kernel throws std::out_of_range, before it writes anything, when an index points outside its buffer.
struct KernelSet {
  Kernel<EmbedArgs> embed;
  Kernel<LinearArgs> linear;
  Kernel<NormArgs> add_rms_norm;
  Kernel<RopeArgs> rope_store;
  Kernel<AttentionArgs> attention;
  Kernel<SampleArgs> sample;
  Kernel<ScoreArgs> score;
};

inline void check_indexes(const int32_t* indexes, size_t count, int low, int end, const char* message) {
  bool bad = false;
  for (size_t i = 0; i < count; ++i) bad |= (indexes[i] < low) | (indexes[i] >= end);
  if (bad) throw std::out_of_range(message);
}

}  // namespace kvrelay
