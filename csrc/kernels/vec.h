// The vector type that the kernels are written over. All that differs between instruction sets is here
// and in vec_bytes.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/layout.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace kvrelay::KVRELAY_ISA {

// kAccumulators is how many vector registers a tile may fill with sums.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 20;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline Vec splat(float x) { return x - Vec{}; }

template <class V = Vec>
V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

inline bool any_lane(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  int32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= mask[lane];
  return any;
#endif
}

// a * b + c
inline Vec madd(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// madd for a tile's sums. AVX2 has no register to spare, and left to itself the compiler moves sums between
// registers and spills some.
inline void accumulate(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = madd(a, b, sum);
#endif
}

// Operand<T> is the type of the rows that multiply strips of T.
#if defined(__AVX512BF16__)
template <class T>
using FloatOperand = T;

inline void store(bf16* to, Vec v) {
  const auto rounded = _mm512_cvtneps_pbh(v);
  std::memcpy(to, &rounded, sizeof rounded);
}

// Adds the products of one pair of steps: `pair` in every lane, times each lane's own pair in `line`.
inline Vec dot_pair(const bf16* pair, Bits line, Vec sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)line, (__m512bh)(load<uint32_t>(pair) + Bits{}));
}
#else
template <class T>
using FloatOperand = float;
#endif
template <class T>
using Operand = std::conditional_t<std::is_same_v<T, int8_t>, int16_t, FloatOperand<T>>;

// Each lane's next two bytes, as a pair of 16-bit integers.
inline Ints widen_pairs(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  using Narrow = int8_t __attribute__((vector_size(kLanes * 2)));
  using Wide = int16_t __attribute__((vector_size(kLanes * 4)));
  return (Ints) __builtin_convertvector(load<Narrow>(from), Wide);
#endif
}

// dot_pair for 16-bit integers. Given intrinsics, the compiler regroups a tile's additions or copies its sums
// between registers, and some spill to memory.
inline Ints dot_pair(const int16_t* pair, Bits line, Ints sum) {
  const Ints a = load<int32_t>(pair) + Ints{}, b = (Ints)line;
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(__AVX2__)
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#elif defined(__SSE2__)
  sum += (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  sum += (a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16);
#endif
  return sum;
}

// The first `count` floats at `from`, with `fill` in any lanes after them.
inline Vec load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Vec v = splat(fill);
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

inline void store_first(float* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}

// Copies `count` floats as operands, and zeroes the rest of `padded`, a multiple of kLanes.
template <class A>
void copy_padded(const float* from, int count, A* to, int padded) {
  for (int i = 0; i < padded; i += kLanes) store(to + i, load_first(from + i, count - i));
}

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <class Combine>
float fold(Vec v, const Combine& combine) {
  float lanes[kLanes];
  store(lanes, v);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

inline float sum_lanes(Vec v) {
  return fold(v, [](float a, float b) { return a + b; });
}

inline float max_lane(Vec v) {
  return fold(v, [](float a, float b) { return a > b ? a : b; });
}

inline float dot(const float* a, const float* b, int count) {
  Vec sum{};
  for (int i = 0; i < count; i += kLanes)
    sum = madd(load_first(a + i, count - i), load_first(b + i, count - i), sum);
  return sum_lanes(sum);
}

// out[i] = value(at) for each i below `count`, a vector at a time. at(p) loads p's elements from i on.
template <class Value>
void map_lanes(float* out, int count, const Value& value) {
  for (int i = 0; i < count; i += kLanes) {
    store_first(out + i, count - i,
                value([&](const float* from) { return load_first(from + i, count - i); }));
  }
}

// e^x for x <= 0, within 3e-7. Exactly 1 at 0 and exactly 0 below -87, which masking relies on.
inline Vec exp_negative(Vec x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec shifted = madd(x, splat(1.44269504f), splat(kRound));
  const Vec n = shifted - kRound;
  // ln 2 in two parts, the first short enough that n times it is exact.
  const Vec r = madd(n, splat(-1.42860682e-6f), madd(n, splat(-0x1.62e4p-1f), x));
  Vec series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = madd(series, r, splat(term));
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.f ? Vec{} : series * power;
}

inline Vec sigmoid(Vec x) {
  const Vec e = exp_negative(-max(x, -x));
  return (x < 0.f ? e : splat(1)) / (1.f + e);
}

inline Vec silu(Vec x) {
  const Vec e = exp_negative(-max(x, -x));
  return (x < 0.f ? x * e : x) / (1.f + e);
}

}  // namespace kvrelay::KVRELAY_ISA
