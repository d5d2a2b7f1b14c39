// Copies slots between a KV layer's tiles and plain rows, the form in which they travel between pods.
#pragma once

#include "kernels/kernel_set.h"

namespace kvrelay {

enum class Direction { kToRows, kToTiles };

// Slot number i's row starts at rows + i * row_stride, and is [{key, value}, head, head_dim]. Only the
// named slots' own bytes are touched, so a forward may work on other slots meanwhile.
template <Direction direction, class T>
void copy_slots(const KvLayer& layer, const int32_t* slots, size_t count, T* rows, size_t row_stride) {
  const int dim = layer.head_dim;
  for (int head = 0; head < layer.num_heads; ++head) {
    for (size_t row = 0; row < count; ++row) {
      T* keys = rows + row * row_stride + head * dim;
      T* values = keys + layer.num_heads * dim;
      kv_entry<T>(layer, head, slots[row]).for_each(dim, [&](int i, T& key, T& value) {
        if constexpr (direction == Direction::kToRows) {
          keys[i] = key;
          values[i] = value;
        } else {
          key = keys[i];
          value = values[i];
        }
      });
    }
  }
}

}  // namespace kvrelay
