// How keys and values lie in a pool: as tiles of 16 slots, which are made of the strips of layout.h.
#pragma once

#include "kernels/layout.h"

namespace kvrelay {

template <class T>
constexpr bool kHasScales = std::is_same_v<T, int8_t>;

// One layer's keys and values: [head][tile][keys, values][kStrip * depth]. Slot s is entry s % 16 of tile
// s / 16 whatever the page size. A tile's keys are one strip (a column per slot), and its values are
// depth / 16 strips (a step per slot). A quantized tile ends with its keys' and its values' scales.
struct KvLayer {
  void* data;
  Dtype dtype;     // unless it is quantized
  bool quantized;  // to int8: see kv_int8.py
  int num_heads;
  int num_tiles;
  int head_dim;

  int depth() const { return round_up(head_dim, kStrip); }
  size_t tile_size() const { return size_t(2) * kStrip * (depth() + scale_size()); }
  int scale_size() const { return quantized ? sizeof(float) : 0; }
  template <class T>
  T* tile(int head, int slot) const {
    return static_cast<T*>(data) + (size_t(head) * num_tiles + slot / kStrip) * tile_size();
  }
};

// Calls body(T{}) with the element type of the layer's tiles.
template <class Body>
void with_type(const KvLayer& layer, const Body& body) {
  layer.quantized ? body(int8_t{}) : with_type(layer.dtype, body);
}

// The key and value of one slot within a tile.
template <class T>
struct KvEntry {
  T* tile;
  int entry;
  int depth;

  T& key(int i) const { return tile[strip_offset<T>(i, entry, depth)]; }
  T& value(int i) const { return tile[kStrip * depth + strip_offset<T>(entry, i, kStrip)]; }
  float& key_scale() const { return reinterpret_cast<float*>(tile + 2 * kStrip * depth)[entry]; }
  float& value_scale() const { return (&key_scale())[kStrip]; }

  void copy_scales(const KvEntry& to, int count) const {
    if constexpr (kHasScales<T>) {
      std::memcpy(&to.key_scale(), &key_scale(), count * sizeof(float));
      std::memcpy(&to.value_scale(), &value_scale(), count * sizeof(float));
    }
  }

  // Copies this entry and the next three. From a multiple of 4 on, they lie side by side in every line.
  void copy_four(const KvEntry& to) const {
    for (int i = 0; i < depth; i += kLineSteps<T>) {
      std::memcpy(&to.key(i), &key(i), 4 * kLineSteps<T> * sizeof(T));
    }
    for (int i = 0; i < depth; i += kStrip) std::memcpy(&to.value(i), &value(i), 4 * kStrip * sizeof(T));
    copy_scales(to, 4);
  }

  // Calls visit(i, key(i), value(i)) for each i below `count`, a strip at a time so that offsets are
  // constants.
  template <class Visit>
  void for_each(int count, const Visit& visit) const {
    int i = 0;
    for (; i + kStrip <= count; i += kStrip) {
      T *keys = &key(i), *values = &value(i);
#pragma GCC unroll 16
      for (int j = 0; j < kStrip; ++j) {
        visit(i + j, keys[strip_offset<T>(j, 0, kStrip)], values[strip_offset<T>(0, j, kStrip)]);
      }
    }
    for (; i < count; ++i) visit(i, key(i), value(i));
  }
};

template <class T>
KvEntry<T> kv_entry(const KvLayer& layer, int head, int slot) {
  return {layer.tile<T>(head, slot), slot % kStrip, layer.depth()};
}

}  // namespace kvrelay
