// The arguments of each kernel, and the table through which one instruction set's kernels are called.
//
// Activations are dense float32 rows. Every kernel computes a row in one fixed order, whatever other rows
// are present and however many threads there are.
#pragma once

#include <stdexcept>
#include <vector>

#include "kernels/kv_layout.h"
#include "lane/row_format.h"
#include "thread_pool.h"

namespace kvrelay {

// One cache group's entries in a buffer where the groups' entries alternate.
struct Strided {
  const int32_t* data;
  size_t stride;

  int32_t operator[](size_t index) const { return data[index * stride]; }
};

// The staging buffers of one forward. Their contents change between runs; their addresses don't.
struct Batch {
  const int32_t* sizes;          // {sequences, width of block_table}
  const int32_t* positions;      // [rows]
  Strided slots;                 // [rows]; -1 stores nothing
  const int32_t* query_starts;   // [sequences + 1]
  Strided block_table;           // [sequences, width] page numbers
  const int32_t* state_sources;  // [sequences] the state before each one's first row; unread at position 0
  const int32_t* state_targets;  // [rows] where the state after each row goes; -1 for nowhere; never a source
  int page_size;

  int slot(int sequence, int position) const {
    return block_table[size_t(sequence) * sizes[1] + position / page_size] * page_size + position % page_size;
  }
};

// One layer's share of every recurrent state in a pool.
struct StateRegion {
  float* data;
  size_t stride;
  int num_states;

  float* of(int state) const { return data + state * stride; }
};

// Per-head RMS norms (null for none), then a rotation.
struct Rope {
  const float* rotation;  // [positions, {cos, sin}, pairs]
  const float* query_norm;
  const float* key_norm;
  const float* value_norm;
  const float* query_gains;  // [positions], or null
  int num_positions, num_pairs;
  float eps;
};

struct EmbedArgs {
  MatrixPart table;
  const int32_t* token_ids;
  float* out;
  int vocab_size, width;
  int first;  // the token of row 0, if the table is a slice and other tokens give zeros; or else -1
};

// One part of a matrix.
struct LinearArgs {
  // A gated matrix gives activation(gate) * up. In one part, half a panel of gate columns alternates with the
  // matching half panel of up columns. In two, the gate's is plain, and the other multiplies its outputs.
  enum class Role { kPlain, kGateAndUp, kUp };

  MatrixPart part;
  Role role;
  Activation activation;
  const float* x;
  float* out;
  int inputs, outputs, out_stride;
  int num_groups = 1;  // the matrices of a stack, each with its own share of a row of `x` and of `out`
};

// See `Routing` in weights.py.
struct RouteArgs {
  enum class Score { kSoftmax, kSigmoid, kSqrtSoftplus };

  const float* logits;  // [rows, experts]
  const float* bias;    // [experts], or null
  const float* scales;  // [experts], or null
  int32_t* chosen;      // [rows, top_k]
  float* weights;       // [rows, top_k]
  int num_experts, top_k, num_groups, top_groups;
  Score score;
  bool normalize;
  const int32_t* table = nullptr;  // [vocab_size, top_k], or null
  const int32_t* token_ids = nullptr;
  int vocab_size = 0;
};

struct ExpertsArgs {
  // Each part is the first expert's, and the others' follow it. They go through scratch buffers with a row
  // for each choice: gate_up from x to one, and down from there to `parts`.
  std::vector<LinearArgs> gate_up, down;
  const int32_t* chosen;  // [rows, top_k]
  const float* weights;   // [rows, top_k]
  const float* parts;     // [rows * top_k, width]
  float* out;
  int width, num_experts, top_k;
};

struct NormArgs {
  float* residual;
  const float* update;  // added to `residual` in place first, unless null
  const float* weight;
  float* out;
  int width, num_streams;  // each stream is normalized by itself
  float eps;
};

// The small ops between matrices. A wide row is several streams side by side. See `Ops` in interface.py.
enum class Pointwise { kAdd, kMultiply, kScale, kSilu, kRepeat, kGate, kInject, kMatchGate, kJoinHeads };

struct PointwiseArgs {
  Pointwise op;
  const float* inputs[3];
  int input_widths[3];
  float* out;
  int width;
  float scale, gain;
  int num_heads;
};

// See `read_streams` and `mix_streams` in interface.py.
struct StreamArgs {
  float* streams;       // [rows, num_streams, width]
  const float* logits;  // [rows, num_logits]
  float* x;             // [rows, width]: the blend that is read, or the update that is written
  int width, num_streams, num_logits, rounds;
  float eps;
};

struct RopeArgs {
  const float* qkv;  // [rows, heads + 2 * kv heads, head_dim]
  Rope rope;
  float* queries;
  KvLayer kv;  // with no heads if there are only queries
  Batch batch;
  int num_heads;
};

// The groups of `group_size` consecutive keys that each row attends to, in order. A row that sees no more
// than `num_groups` whole groups attends to everything, and has no entry.
struct Selection {
  int32_t* groups;  // [rows, num_groups]; null for dense attention
  int num_groups, group_size;
  int first;  // the position at which the first group starts

  bool applies_at(int position) const { return groups && (position + 1 - first) / group_size > num_groups; }
};

struct IndexerArgs {
  const float* queries;  // [rows, heads, dim]
  const float* keys;     // [rows, dim]
  Rope rope;
  void* pool;  // [slots, slot_width]: a group's key lies across the last `key_slots` of the group's slots
  Dtype dtype;
  StateRegion tails;  // the last group_size - 1 raw keys
  Batch batch;
  Selection selection;
  int num_heads, dim, num_slots, slot_width, key_slots;

  // The key that a slot has a share of.
  template <class T>
  T* key_at(int slot) const {
    return static_cast<T*>(pool) + size_t(slot / key_slots * key_slots) * slot_width;
  }
};

// See `Entries` in interface.py.
struct Entries {
  void* data;  // [slots, slot_width]
  Dtype dtype;
  Batch batch;
  int num_slots, slot_width, dim, ratio;

  // The entry that a slot has a share of.
  template <class T>
  T* at(int slot) const {
    return static_cast<T*>(data) + size_t(slot / ratio * ratio) * slot_width;
  }
  template <class T>
  const T* of(int sequence, int index) const {
    return at<T>(batch.slot(sequence, index * ratio));
  }
};

// See `LatentRope` in weights.py.
struct LatentRope {
  const float* rotation;  // [positions, {cos, sin}, pairs]
  const float* norm;      // [norm_width], or null
  int num_positions, num_pairs, norm_width;
  float eps;
  bool interleaved, backward;
};

struct TurnArgs {
  const float* x;  // [rows, heads, dim]
  LatentRope rope;
  const int32_t* positions;
  float* out;
  int num_heads, dim;
};

struct StoreArgs {
  const float* x;  // [rows, dim]
  LatentRope rope;
  Entries entries;
};

// See `Compressor` in weights.py.
struct CompressArgs {
  const float* x;     // [rows, {values, scores}, parts, dim]
  const float* bias;  // [ratio, parts, dim]
  float* out;
  StateRegion states;  // [parts, {peak, total, sum}, dim]
  Batch batch;
  int dim, ratio, num_parts;
};

struct SelectArgs {
  const float* queries;  // [rows, heads, dim]
  const float* weights;  // [rows, heads]
  Entries keys;
  Selection selection;
  int num_heads;
};

struct AttentionArgs {
  const float* queries;
  float* out;
  KvLayer kv;
  Batch batch;
  int num_heads;
  Selection selection;
  float scale;
  int window;          // a row sees at most so many keys, its own included
  int first;           // the position at which the sequence begins. A row before it sees only itself
  const float* sinks;  // [heads], or null: the score of one more key, which has no value
  int value_dim;
  // Latent attention reads these instead of `kv`, which then only gives the shape of a tile. The window is
  // of the first, and the selection of the second.
  std::optional<Entries> latents = {}, compressed = {};
};

struct ConvArgs {
  const float* x;
  const float* weight;  // [taps, width], oldest first
  float* out;
  StateRegion states;  // the last (taps - 1) * dilation rows of x
  Batch batch;
  int width, taps, dilation;
};

struct DeltaArgs {
  const float* qkv;    // [rows, (2 * key heads * key_dim) + (heads * value_dim)]
  const float* rates;  // [rows, {write, forget}, heads]
  const float* gates;  // [rows, heads, value_dim]
  const float* forget_scale;
  const float* forget_bias;
  const float* norm;
  float* out;
  StateRegion states;  // [heads, key_dim, value_dim]
  Batch batch;
  int num_key_heads, num_heads, key_dim, value_dim;
  float eps;
  bool sigmoid_gate;  // or else silu
};

struct DequantizeArgs {
  const std::byte* table_rows;  // [rows, heads, one raw row]
  RowFormat format;
  float scale;
  float* out;
  int num_heads, row_values;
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
  Kernel<RouteArgs> route;
  Kernel<ExpertsArgs> experts;
  Kernel<NormArgs> add_rms_norm;
  Kernel<PointwiseArgs> pointwise;
  Kernel<RopeArgs> rope_store;
  Kernel<IndexerArgs> select_keys;
  Kernel<AttentionArgs> attention;
  Kernel<TurnArgs> turn_heads;
  Kernel<StoreArgs> store_entries;
  Kernel<CompressArgs> compress;
  Kernel<SelectArgs> select_entries;
  Kernel<StreamArgs> read_streams;
  Kernel<StreamArgs> mix_streams;
  Kernel<ConvArgs> conv;
  Kernel<DeltaArgs> delta_rule;
  Kernel<DequantizeArgs> dequantize;
  Kernel<SampleArgs> sample;
  Kernel<ScoreArgs> score;
};

template <class Indexes>
void check_indexes(Indexes indexes, size_t count, int low, int end, const char* message) {
  bool bad = false;
  for (size_t i = 0; i < count; ++i) bad |= (indexes[i] < low) | (indexes[i] >= end);
  if (bad) throw std::out_of_range(message);
}

inline void check_pages(const Batch& batch, int rows, int num_slots) {
  const int num_sequences = batch.sizes[0], width = batch.sizes[1];
  check_indexes(batch.query_starts, num_sequences + 1, 0, rows + 1, "a query start is outside the batch");
  check_indexes(batch.positions, rows, 0, width * batch.page_size, "a position is outside the block table");
  check_indexes(batch.block_table, size_t(num_sequences) * width, 0, num_slots / batch.page_size,
                "a page is outside the KV pool");
}

inline void check_states(const Batch& batch, int rows, const StateRegion& states) {
  check_indexes(batch.query_starts, batch.sizes[0] + 1, 0, rows + 1, "a query start is outside the batch");
  check_indexes(batch.state_sources, batch.sizes[0], 0, states.num_states, "a state is outside its pool");
  check_indexes(batch.state_targets, rows, -1, states.num_states, "a state is outside its pool");
}

}  // namespace kvrelay
