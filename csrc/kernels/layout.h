// How weights, keys and values lie in memory: as strips, the one form that the micro-kernel reads.
//
// A strip is 16 output columns over the whole summed dimension, stored as 64-byte lines. A line holds one
// step of the sum for float32, and two interleaved steps for bfloat16, as the dot-product instruction wants.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace kvrelay {

struct bf16 {
  uint16_t bits;
};

struct q8 {
  int8_t value;
};

// A byte of a strip of packed floats.
template <int Bits, int Exponent, bool PowerScales = false>
struct SmallFloat {
  static constexpr int kBits = Bits, kExponent = Exponent;
  static constexpr bool kPowerScales = PowerScales;  // each scale is a bare exponent (E8M0)
  uint8_t byte;
};
using fp8 = SmallFloat<8, 4>;
using fp4 = SmallFloat<4, 2>;
using mxfp4 = SmallFloat<4, 2, true>;
template <class T>
constexpr bool kIsPacked = std::is_same_v<T, fp8> || std::is_same_v<T, fp4> || std::is_same_v<T, mxfp4>;

enum class Dtype { kFloat32, kBfloat16, kInt8, kFp8, kFp4, kMxfp4 };  // from kInt8 on, only for matrices

// Calls body(T{}) with the element type that `dtype` names.
template <class Body>
void with_type(Dtype dtype, const Body& body) {
  dtype == Dtype::kBfloat16 ? body(bf16{}) : body(float{});
}

template <class Body>
void with_table_type(Dtype dtype, const Body& body) {
  dtype == Dtype::kInt8 ? body(q8{}) : with_type(dtype, body);
}

template <class Body>
void with_matrix_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kFp8) return body(fp8{});
  if (dtype == Dtype::kFp4) return body(fp4{});
  if (dtype == Dtype::kMxfp4) return body(mxfp4{});
  with_table_type(dtype, body);
}

inline float widen(float x) { return x; }
inline float widen(bf16 x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }

// Rounds to nearest, ties to even.
template <class T>
T narrow(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    const uint32_t bits = std::bit_cast<uint32_t>(x);
    return {static_cast<uint16_t>(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  }
}

constexpr int ceil_div(int n, int step) { return (n + step - 1) / step; }
constexpr int round_up(int n, int step) { return ceil_div(n, step) * step; }

constexpr int kStrip = 16;
constexpr int kPanel = 2 * kStrip;  // a matrix has a whole number of panels
template <class T>
constexpr int kLineSteps = sizeof(float) / sizeof(T);

// Where (step, column) lies among consecutive strips of `depth` steps each.
template <class T>
constexpr size_t strip_offset(int step, int column, int depth) {
  constexpr int n = kLineSteps<T>;
  return size_t(column / kStrip) * depth * kStrip + (step / n * kStrip + column % kStrip) * n + step % n;
}

// An int8 strip is a list of groups. Each has its steps in pairs, column by column, and then a line of
// scales.
constexpr int kGroupSteps = 64;
constexpr int kGroupBytes = kStrip * (kGroupSteps + sizeof(float));

// A packed strip is a line of row scales, and then groups. Each is a line of scales, and then its steps, four
// or eight to a column's word. A column's scales are one float for FP8, and a byte for every 16 steps for the
// 4-bit formats.
template <class T>
constexpr int kPackedGroupBytes = 64 + kStrip * kGroupSteps * T::kBits / 8;

template <class T>
constexpr size_t strip_size(int depth) {
  if constexpr (kIsPacked<T>) return 64 + size_t(depth) / kGroupSteps * kPackedGroupBytes<T>;
  return std::is_same_v<T, q8> ? size_t(depth) / kGroupSteps * kGroupBytes : size_t(depth) * kStrip;
}

template <class T>
float weight_at(const T* strips, int step, int column, int depth) {
  if constexpr (std::is_same_v<T, q8>) {
    const q8* group = strips + column / kStrip * strip_size<q8>(depth) + step / kGroupSteps * kGroupBytes;
    float scale;
    std::memcpy(&scale, group + kGroupSteps * kStrip + column % kStrip * sizeof scale, sizeof scale);
    return group[strip_offset<bf16>(step % kGroupSteps, column % kStrip, kGroupSteps)].value * scale;
  } else {
    return widen(strips[strip_offset<T>(step, column, depth)]);
  }
}

// See `Activation` in weights.py.
struct Activation {
  enum class Function { kIdentity, kSilu, kGelu, kClampedSilu, kSoftCap } function;
  float limit, slope;
};

// A linear layer's weights as strips, zero-padded. A gated matrix alternates half a panel of gate columns
// with the matching half panel of up columns.
struct Matrix {
  const void* strips;
  const float* bias;  // in the strips' column order, or null
  Dtype dtype;
  int num_panels;
  int depth;  // inputs, rounded up to a strip, or for int8 and packed weights to a group
  Activation activation;
};

// One layer's keys and values: [head][tile][keys, values][kStrip * depth]. Slot s is entry s % 16 of tile
// s / 16 whatever the page size. A tile's keys are one strip (a column per slot), and its values are
// depth / 16 strips (a step per slot).
struct KvLayer {
  void* data;
  Dtype dtype;
  int num_heads;
  int num_tiles;
  int head_dim;

  int depth() const { return round_up(head_dim, kStrip); }
  size_t tile_size() const { return size_t(2) * kStrip * depth(); }
  template <class T>
  T* tile(int head, int slot) const {
    return static_cast<T*>(data) + (size_t(head) * num_tiles + slot / kStrip) * tile_size();
  }
};

// The key and value of one slot within a tile.
template <class T>
struct KvEntry {
  T* tile;
  int entry;
  int depth;

  T& key(int i) const { return tile[strip_offset<T>(i, entry, depth)]; }
  T& value(int i) const { return tile[kStrip * depth + strip_offset<T>(entry, i, kStrip)]; }

  // Copies this entry and the next three. From a multiple of 4 on, they lie side by side in every line.
  void copy_four(const KvEntry& to) const {
    for (int i = 0; i < depth; i += kLineSteps<T>) std::memcpy(&to.key(i), &key(i), 4 * sizeof(float));
    for (int i = 0; i < depth; i += kStrip) std::memcpy(&to.value(i), &value(i), 4 * kStrip * sizeof(T));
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
