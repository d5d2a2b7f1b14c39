// Intel's matrix unit: eight tile registers of up to 16 rows of 64 bytes. An instruction names them by
// number.
#pragma once

#include <utility>

#include "kernels/vec.h"

namespace kvrelay::KVRELAY_ISA::tiles {

constexpr int kRows = 16;
// The first of four registers of sums, of two of inputs, and of two of weights, which are lines of a strip.
constexpr int kSums = 0, kInputs = 4, kWeights = 6;

// For products of so many rows, over so many bytes of each. It holds for the calling thread.
inline void configure(int num_rows, int row_bytes) {
  struct alignas(64) {
    uint8_t palette = 1, unused[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.row_bytes[tile] = tile >= kInputs && tile < kWeights ? row_bytes : 64;
    shapes.rows[tile] = tile >= kWeights ? row_bytes / 4 : num_rows;
  }
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

template <int Tile>
void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
void load(const void* from, size_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
void store(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

// Of bfloat16 or of int8.
template <class T, int Sums, int Inputs, int Weights>
void multiply_add() {
  if constexpr (std::is_same_v<T, bf16>) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
  } else {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
  }
}

// Calls body.template operator()<I>() for each I below Count.
template <int Count, class Body>
[[gnu::always_inline]] inline void for_each(const Body& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
    (body.template operator()<I>(), ...);
  }(std::make_integer_sequence<int, Count>{});
}

}  // namespace kvrelay::KVRELAY_ISA::tiles
