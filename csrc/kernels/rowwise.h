// The kernels that treat each row by itself: embedding, residual plus norm, and rope plus the KV write.
#pragma once

#include "kernels/kernel_set.h"
#include "kernels/kv_int8.h"
#include "kernels/multiply_packed.h"

namespace kvrelay::KVRELAY_ISA {

template <class Body>
void for_each_row(int rows, ThreadPool& pool, size_t scratch_floats, const Body& body) {
  constexpr int kTaskRows = 16;
  pool.run(ceil_div(rows, kTaskRows), scratch_floats * sizeof(float), [&](int task, Worker& worker) {
    const int end = std::min(rows, (task + 1) * kTaskRows);
    for (int row = task * kTaskRows; row < end; ++row)
      body(size_t(row), reinterpret_cast<float*>(worker.scratch));
  });
}

// Reads rows out of a packed matrix, so that a tied output layer needs no second copy.
inline void embed(const EmbedArgs& args, int rows, ThreadPool& pool) {
  if (args.first < 0) {
    check_indexes(args.token_ids, rows, 0, args.vocab_size, "a token id is outside the vocabulary");
  }
  const MatrixPart& table = args.table;
  for_each_row(rows, pool, 0, [&](size_t row, float*) {
    const int own = args.token_ids[row] - std::max(args.first, 0);
    float* out = args.out + row * args.width;
    if (own < 0 || own >= args.vocab_size) {
      std::fill_n(out, args.width, 0.f);
    } else if (table.format) {
      unpack_column(table, own, args.width, out);
    } else {
      with_type(table.dtype, [&]<class T>(T) {
        const T* strips = reinterpret_cast<const T*>(table.data);
        for (int i = 0; i < args.width; ++i) out[i] = widen(strips[strip_offset<T>(i, own, table.depth)]);
      });
    }
  });
}

// The lane's rows are the other kind of embedding.
inline void dequantize(const DequantizeArgs& args, int rows, ThreadPool& pool) {
  const size_t bytes = row_bytes(args.format, args.row_values);
  for_each_row(rows, pool, 0, [&](size_t row, float*) {
    for (size_t i = row * args.num_heads; i < (row + 1) * args.num_heads; ++i) {
      dequantize_row(args.format, args.table_rows + i * bytes, args.row_values, args.scale,
                     args.out + i * args.row_values);
    }
  });
}

inline void rms_norm(const float* x, const float* weight, float eps, int width, float* out) {
  const float scale = 1 / std::sqrt(dot(x, x, width) / width + eps);
  for (int i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

inline void add_rms_norm(const NormArgs& args, int rows, ThreadPool& pool) {
  const int width = args.width;
  for_each_row(rows, pool, 0, [&](size_t row, float*) {
    float* residual = args.residual + row * width;
    if (args.update) {
      for (int i = 0; i < width; ++i) residual[i] += args.update[row * width + i];
    }
    const int stream = width / args.num_streams;
    for (int i = 0; i < width; i += stream) {
      rms_norm(residual + i, args.weight + i, args.eps, stream, args.out + row * width + i);
    }
  });
}

// Normalizes one head if it has a norm, then turns element i together with element i + num_pairs.
inline void rotate_head(const Rope& rope, const float* norm, const float* head, int dim, int position,
                        float* out) {
  const int pairs = rope.num_pairs;
  if (norm) {
    rms_norm(head, norm, rope.eps, dim, out);
  } else {
    std::copy_n(head, dim, out);
  }
  const float* cos = rope.rotation + size_t(position) * 2 * pairs;
  const float* sin = cos + pairs;
  for (int i = 0; i < pairs; ++i) {
    const float a = out[i], b = out[i + pairs];
    out[i] = a * cos[i] - b * sin[i];
    out[i + pairs] = b * cos[i] + a * sin[i];
  }
}

inline void rope_store(const RopeArgs& args, int rows, ThreadPool& pool) {
  const KvLayer& kv = args.kv;
  const int dim = kv.head_dim;
  check_indexes(args.batch.positions, rows, 0, args.rope.num_positions,
                "a position is outside the rope table");
  if (kv.num_heads)
    check_indexes(args.batch.slots, rows, -1, kv.num_tiles * kStrip, "a slot is outside the KV pool");
  with_type(kv, [&]<class T>(T) {
    for_each_row(rows, pool, 2 * dim + kv.depth(), [&](size_t row, float* key) {
      float* const spare = key + 2 * dim;
      const int position = args.batch.positions[row], slot = args.batch.slots[row];
      const float* head = args.qkv + row * (args.num_heads + 2 * kv.num_heads) * dim;
      for (int h = 0; h < args.num_heads; ++h, head += dim) {
        float* query = args.queries + (row * args.num_heads + h) * dim;
        rotate_head(args.rope, args.rope.query_norm, head, dim, position, query);
        if constexpr (kHasScales<T>) transform_query(query, dim, spare);
      }
      if (const float* gains = args.rope.query_gains) {
        float* queries = args.queries + row * args.num_heads * dim;
        map_lanes(queries, args.num_heads * dim, [&](auto at) { return at(queries) * gains[position]; });
      }
      if (slot < 0) return;
      for (int h = 0; h < kv.num_heads; ++h, head += dim) {
        rotate_head(args.rope, args.rope.key_norm, head, dim, position, key);
        const float* value = head + kv.num_heads * dim;
        if (args.rope.value_norm) {
          rms_norm(value, args.rope.value_norm, args.rope.eps, dim, key + dim);
          value = key + dim;
        }
        if constexpr (kHasScales<T>) {
          transform_key(key, dim, spare);
          store_int8(kv_entry<T>(kv, h, slot), key, value, dim, spare);
        } else {
          kv_entry<T>(kv, h, slot).for_each(dim, [&](int i, T& stored_key, T& stored_value) {
            stored_key = narrow<T>(key[i]);
            stored_value = narrow<T>(value[i]);
          });
        }
      }
    });
  });
}

}  // namespace kvrelay::KVRELAY_ISA
