// Copies slots between a KV layer's tiles and plain rows, the form in which they travel between pods.
#pragma once

#include "kernels/kernel_set.h"

namespace kvrelay {

enum class Direction { kToRows, kToTiles };

// Slot number i's row starts at rows + i * row_stride, and is [{key, value}, head, head_dim and any scale].
// Only the named slots' own bytes are touched, so a forward may work on other slots meanwhile.
template <Direction direction, class T>
void copy_slots(const KvLayer& layer, const int32_t* slots, size_t count, T* rows, size_t row_stride) {
  const int dim = layer.head_dim, head_width = dim + layer.scale_size();
  const auto copy = [](T* in_row, auto& in_tile) {
    if constexpr (direction == Direction::kToRows) {
      std::memcpy(in_row, &in_tile, sizeof in_tile);
    } else {
      std::memcpy(&in_tile, in_row, sizeof in_tile);
    }
  };
  for (int head = 0; head < layer.num_heads; ++head) {
    for (size_t row = 0; row < count; ++row) {
      T* keys = rows + row * row_stride + head * head_width;
      T* values = keys + layer.num_heads * head_width;
      const KvEntry<T> entry = kv_entry<T>(layer, head, slots[row]);
      entry.for_each(dim, [&](int i, T& key, T& value) {
        copy(keys + i, key);
        copy(values + i, value);
      });
      if constexpr (kHasScales<T>) {
        copy(keys + dim, entry.key_scale());
        copy(values + dim, entry.value_scale());
      }
    }
  }
}

}  // namespace kvrelay
