// The operations on numbers below 32 bits that packed weights need, for each instruction set.
#pragma once

#include <utility>

#include "kernels/vec.h"

namespace kvrelay::KVRELAY_ISA {

template <class T, int Count = kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
using Bytes = VectorOf<uint8_t, 4 * kLanes>::Type;
using Shorts = VectorOf<int16_t, 2 * kLanes>::Type;

inline Vec to_floats(Ints v) { return __builtin_convertvector(v, Vec); }

// A small integer for each lane.
template <class T>
Ints load_widened(const void* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) return (Ints)_mm512_cvtepu16_epi32(load<__m256i>(from));
  return (Ints)(std::is_signed_v<T> ? _mm512_cvtepi8_epi32(load<__m128i>(from))
                                    : _mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 2) return (Ints)_mm256_cvtepu16_epi32(load<__m128i>(from));
  const __m128i bytes = _mm_loadu_si64(from);
  return (Ints)(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  return __builtin_convertvector(load<typename VectorOf<T>::Type>(from), Ints);
#endif
}

// Each lane's lowest byte.
inline void store_bytes(int8_t* to, Ints v) {
  const auto bytes = __builtin_convertvector(v, VectorOf<int8_t>::Type);
  std::memcpy(to, &bytes, sizeof bytes);
}

// Combines all lanes, in an order that only integers are indifferent to.
template <int Distance = kLanes / 2, class Combine>
int32_t fold_ints(Ints v, const Combine& combine) {
  const Ints partners = [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Ints{v[Lane ^ Distance]...};
  }(std::make_integer_sequence<int, kLanes>{});
  if constexpr (Distance > 1) return fold_ints<Distance / 2>(combine(v, partners), combine);
  return combine(v, partners)[0];
}

// The small finite float in the top bits of each word. It never makes a denormal, which slows some CPUs.
template <int Exponent, int Mantissa>
Vec small_floats(Bits words) {
  constexpr int kBias = (1 << (Exponent - 1)) - 1;
  constexpr uint32_t kMagnitude = ((1u << (Exponent + Mantissa)) - 1) << (31 - Exponent - Mantissa);
  constexpr float kLeastNormal = 1.f / (1 << (kBias - 1));
  const Vec as_normal = (Vec)(((words & kMagnitude) >> (8 - Exponent)) + ((127u - kBias) << 23));
  // An exponent of 0 has no leading one. For any other, this is the larger of the two.
  const Vec as_subnormal = as_normal + as_normal - kLeastNormal;
  return (Vec)((Bits)(as_subnormal < as_normal ? as_subnormal : as_normal) | (words & 0x80000000));
}

// The float16 in the top half of each word. A NaN or an infinity gives a NaN.
inline Vec top_halves(Bits words) {
  return (words & 0x7c000000) == 0x7c000000 ? splat(NAN) : small_floats<5, 10>(words);
}

inline Vec load_halves(const void* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  return top_halves((Bits)load_widened<uint16_t>(from) << 16);
#endif
}

// table[byte] for each byte, which is below 16.
inline Bits look_up(const uint8_t (&table)[16], Bits indexes) {
#if defined(__AVX512F__)
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)indexes);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indexes);
#else
  Bytes bytes = (Bytes)indexes;
#pragma GCC unroll 1
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return (Bits)bytes;
#endif
}

// Without VNNI, x86 adds products of bytes in 16 bits, so the smaller the levels, the fewer steps it takes.
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kSumsInShorts = true;
#if defined(__AVX512F__)
#define KVRELAY_INTRINSIC(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#else
#define KVRELAY_INTRINSIC(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#endif
#else
constexpr bool kSumsInShorts = false;
#endif

// A lane's running sum of levels times inputs. A level is at most `Highest`, and an input within 127 of 0.
template <int Highest>
class QuadSum {
 public:
  // It multiplies each level less this.
  static constexpr int kOffset = kSumsInShorts && Highest > 127 ? 128 : 0;

  void start(int32_t value) { sum_ = value + Ints{}; }
  Ints total() const { return sum_; }

  // Each lane's four unsigned bytes times its four signed ones. The assembly keeps the compiler from
  // regrouping a tile's additions, which would spill its sums.
  [[gnu::always_inline]] void add(Bits levels, Ints inputs) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum_) : "v"(levels), "v"(inputs));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum_) : "x"(levels), "x"(inputs));
#elif defined(__AVX2__)
    if constexpr (kOffset) move_signs(levels, inputs);
    const auto pairs = KVRELAY_INTRINSIC(maddubs_epi16, levels, inputs);
    if constexpr (kHoldsChunk) {
      asm("vpaddw %1, %0, %0" : "+v"(pairs_) : "v"(pairs));
    } else {
      asm("vpaddd %1, %0, %0" : "+v"(sum_) : "v"(KVRELAY_INTRINSIC(madd_epi16, pairs, Shorts{} + 1)));
    }
#else
    for (int shift = 0; shift < 32; shift += 8)
      sum_ += (Ints)(levels >> shift & 255) * (inputs << (24 - shift) >> 24);
#endif
  }

  // Before `total`, and after every eight calls of `add` at the latest.
  [[gnu::always_inline]] void end_chunk() {
#if defined(KVRELAY_INTRINSIC)
    if constexpr (kHoldsChunk)
      sum_ += (Ints)KVRELAY_INTRINSIC(madd_epi16, std::exchange(pairs_, Shorts{}), Shorts{} + 1);
#endif
  }

 private:
  static constexpr bool kHoldsChunk = Highest * 127 * kChunk / 2 <= INT16_MAX;

#if defined(KVRELAY_INTRINSIC)
  // Two products of a byte and an input fit 16 bits only if the byte is at most 128.
  static void move_signs(Bits& levels, Ints& inputs) {
    using Signed = VectorOf<int8_t, 4 * kLanes>::Type;
    const Signed centred = (Signed)(levels ^ 0x80808080);
#if defined(__AVX512F__)
    inputs = (Ints)(centred < 0 ? (Signed)(-(Bytes)inputs) : (Signed)inputs);
    levels = (Bits)_mm512_abs_epi8((__m512i)centred);
#else
    inputs = (Ints)KVRELAY_INTRINSIC(sign_epi8, inputs, centred);
    levels = (Bits)_mm256_abs_epi8((__m256i)centred);
#endif
  }
#endif

  Ints sum_;
  Shorts pairs_{};
};

}  // namespace kvrelay::KVRELAY_ISA
