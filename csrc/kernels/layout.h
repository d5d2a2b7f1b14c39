// How weights, keys and values lie in memory: as strips, the one form that the micro-kernel reads.
//
// A strip is 16 output columns over the whole summed dimension, stored as 64-byte lines. A line holds one
// step of the sum for float32, and two interleaved steps for bfloat16, as the dot-product instruction wants.
// A line of int8 keys or values has two steps as well, and becomes 64 bytes as it is widened to 16 bits.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <type_traits>

#include "kernels/quant_format.h"

namespace kvrelay {

struct bf16 {
  uint16_t bits;
};

enum class Dtype { kFloat32, kBfloat16 };

// Calls body(T{}) with the element type that `dtype` names.
template <class Body>
void with_type(Dtype dtype, const Body& body) {
  dtype == Dtype::kBfloat16 ? body(bf16{}) : body(float{});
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
constexpr int kLineSteps = std::is_same_v<T, float> ? 1 : 2;

// Where (step, column) lies among consecutive strips of `depth` steps each.
template <class T>
constexpr size_t strip_offset(int step, int column, int depth) {
  constexpr int n = kLineSteps<T>;
  return size_t(column / kStrip) * depth * kStrip + (step / n * kStrip + column % kStrip) * n + step % n;
}

// See `Activation` in weights.py.
struct Activation {
  enum class Function { kIdentity, kSilu, kGelu, kClampedSilu, kSoftCap } function;
  float limit, slope, up_offset;
};

// Columns of one format, padded to whole panels: as strips, or packed.
struct MatrixPart {
  const std::byte* data;
  const float* bias;  // in the panels' column order, or null
  Dtype dtype;        // unless it is packed
  std::optional<QuantFormat> format;
  const int32_t* order;  // [inputs] which input each step takes, or null
  bool rounds_inputs;
  int num_panels;
  int depth;  // inputs, rounded up to a strip or to a block

  size_t panel_bytes() const {
    if (format) return size_t(depth) / format->block * format->block_bytes * kPanel;
    return size_t(depth) * kPanel * (dtype == Dtype::kFloat32 ? sizeof(float) : sizeof(bf16));
  }
};

}  // namespace kvrelay
