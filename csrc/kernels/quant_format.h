// How packed weights lie in memory. `QuantFormat` in formats.py says what they mean.
//
// A panel's 32 columns lie side by side, a block of steps after another. A block has its scales, its mins,
// its sub-scales and sub-mins span by span, and then its codes: each column's first 32-bit word, each one's
// second, and so on. The words are those of bit_planes.py.
#pragma once

#include <cstdint>

namespace kvrelay {

constexpr int kChunk = 32;  // the steps that are packed together
constexpr int kMinSpan = 16, kMaxBlock = 256;

struct QuantFormat {
  enum class Number { kNone, kInt8, kUint8, kE4m3, kFloat16, kBfloat16, kFloat32 };
  // Where a kind of scale starts in a block, in bytes of one column.
  struct Field {
    Number type;
    int offset;
  };

  int bits, span, block, zero;
  Number float_codes;
  bool has_levels;
  uint8_t levels[16];
  int highest_level;  // before `zero` is taken off
  Field scales, mins, sub_scales, sub_mins;
  int codes_offset, block_bytes;  // of one column too

  int input_group() const { return span > kChunk ? span : kChunk; }
};

// Calls body.template operator()<Span>() with the format's span.
template <class Body>
void with_span(const QuantFormat& format, const Body& body) {
  if (format.span == 16) return body.template operator()<16>();
  if (format.span == 32) return body.template operator()<32>();
  if (format.span == 64) return body.template operator()<64>();
  body.template operator()<128>();
}

}  // namespace kvrelay
