// The int8 form of keys and values. kv_int8.py defines it.
#pragma once

#include "kernels/kv_layout.h"
#include "kernels/vec_bytes.h"

namespace kvrelay::KVRELAY_ISA {

// Multiplies a head by the Hadamard matrix of its blocks, in place. `spare` is as long as the head.
inline void transform_query(float* __restrict head, int dim, float* __restrict spare) {
  const int size = dim & -dim, half = size / 2;
  for (int done = 1; done < size; done *= 2) {
    for (int block = 0; block < dim; block += size) {
      for (int i = 0; i < half; ++i) {
        const float even = head[block + 2 * i], odd = head[block + 2 * i + 1];
        spare[block + i] = even + odd;
        spare[block + half + i] = even - odd;
      }
    }
    std::copy_n(spare, dim, head);
  }
}

inline void transform_key(float* head, int dim, float* spare) {
  transform_query(head, dim, spare);
  const float factor = 1.f / (dim & -dim);
  for (int i = 0; i < dim; ++i) head[i] *= factor;
}

// Rounds `count` floats to the whole range of Int, and zeroes the rest of `padded`, a multiple of kLanes.
// Returns their scale, which is NaN if one of them is not finite.
template <class Int>
float round_scaled(const float* from, int count, Int* to, int padded) {
  Vec peaks{}, zeros{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load_first(from + i, count - i);
    peaks = max(peaks, (Vec)((Bits)x & 0x7fffffff));
    zeros = madd(x, Vec{}, zeros);
  }
  const float scale = std::max(max_lane(peaks) / std::numeric_limits<Int>::max(), 0x1p-126f);
  const float factor = 1 / scale;
  for (int i = 0; i < padded; i += kLanes) {
    const Vec shifted = load_first(from + i, count - i) * factor + 0x1.8p23f;  // the integer is its low bits
    const auto rounded = __builtin_convertvector((Ints)shifted, typename VectorOf<Int>::Type);
    std::memcpy(to + i, &rounded, sizeof rounded);
  }
  return any_lane(zeros != zeros) ? std::numeric_limits<float>::quiet_NaN() : scale;
}

// `spare` has room for 2 * depth bytes.
inline void store_int8(const KvEntry<int8_t>& to, const float* key, const float* value, int dim,
                       float* spare) {
  int8_t *keys = reinterpret_cast<int8_t*>(spare), *values = keys + to.depth;
  to.key_scale() = round_scaled(key, dim, keys, to.depth);
  to.value_scale() = round_scaled(value, dim, values, to.depth);
  to.for_each(dim, [&](int i, int8_t& stored_key, int8_t& stored_value) {
    stored_key = keys[i];
    stored_value = values[i];
  });
}

}  // namespace kvrelay::KVRELAY_ISA
