// The ways in which an n-gram table stores a row: its size, whether it is sound, and its values.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace kvrelay {

enum class RowFormat { kFloat32, kFloat16, kBfloat16, kFp8, kIq4Nl };

// An IQ4_NL block is a float16 scale and 16 bytes. Their low nibbles pick the levels of values 0 to 15, and
// their high nibbles those of values 16 to 31.
constexpr int kIq4Values = 32, kIq4Bytes = 18;
constexpr int8_t kIq4Levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

constexpr size_t row_bytes(RowFormat format, int values) {
  if (format == RowFormat::kIq4Nl) return values / kIq4Values * kIq4Bytes;
  return size_t(values) * (format == RowFormat::kFloat32 ? 4 : format == RowFormat::kFp8 ? 1 : 2);
}

template <class T>
T element(const std::byte* row, size_t index) {
  T value;
  std::memcpy(&value, row + index * sizeof value, sizeof value);
  return value;
}

// A finite float of a sign, so many exponent bits and so many mantissa bits.
template <int Exponent, int Mantissa>
float small_float(uint32_t bits) {
  constexpr int kBias = (1 << (Exponent - 1)) - 1;
  const uint32_t magnitude = bits & ((1 << (Exponent + Mantissa)) - 1);
  const float value = magnitude >> Mantissa
                          ? std::bit_cast<float>((magnitude << (23 - Mantissa)) + ((127 - kBias) << 23))
                          : magnitude / float(1 << (kBias - 1 + Mantissa));
  return bits == magnitude ? value : -value;
}

inline void dequantize_iq4_block(const std::byte* block, float* out) {
  const float scale = small_float<5, 10>(element<uint16_t>(block, 0));
  for (int i = 0; i < kIq4Values / 2; ++i) {
    const uint8_t nibbles = element<uint8_t>(block, 2 + i);
    out[i] = scale * kIq4Levels[nibbles & 15];
    out[i + kIq4Values / 2] = scale * kIq4Levels[nibbles >> 4];
  }
}

// `scale` applies to FP8 alone.
inline void dequantize_row(RowFormat format, const std::byte* row, int values, float scale, float* out) {
  switch (format) {
    case RowFormat::kFloat32:
      std::memcpy(out, row, values * sizeof(float));
      break;
    case RowFormat::kFloat16:
      for (int i = 0; i < values; ++i) out[i] = small_float<5, 10>(element<uint16_t>(row, i));
      break;
    case RowFormat::kBfloat16:
      for (int i = 0; i < values; ++i)
        out[i] = std::bit_cast<float>(uint32_t{element<uint16_t>(row, i)} << 16);
      break;
    case RowFormat::kFp8:
      for (int i = 0; i < values; ++i) out[i] = scale * small_float<4, 3>(element<uint8_t>(row, i));
      break;
    case RowFormat::kIq4Nl:
      for (int i = 0; i < values; i += kIq4Values, row += kIq4Bytes) dequantize_iq4_block(row, out + i);
  }
}

template <class T>
bool none_has_all_bits(const std::byte* row, int values, T mask) {
  bool found = false;
  for (int i = 0; i < values; ++i) found |= (element<T>(row, i) & mask) == mask;
  return !found;
}

// IQ4_NL values must also fit in float16, which is what other engines dequantize them to.
inline bool is_sound_iq4_row(const std::byte* row, int values) {
  for (int i = 0; i < values; i += kIq4Values, row += kIq4Bytes) {
    if (!none_has_all_bits<uint16_t>(row, 1, 0x7c00)) return false;
    if (std::abs(small_float<5, 10>(element<uint16_t>(row, 0))) <= 512) continue;  // no level can overflow
    float block[kIq4Values];
    dequantize_iq4_block(row, block);
    for (float value : block) {
      if (std::abs(value) > 65504) return false;
    }
  }
  return true;
}

// Whether every value is finite.
inline bool is_sound_row(RowFormat format, const std::byte* row, int values) {
  switch (format) {
    case RowFormat::kFloat32:
      return none_has_all_bits<uint32_t>(row, values, 0x7f800000);
    case RowFormat::kFloat16:
      return none_has_all_bits<uint16_t>(row, values, 0x7c00);
    case RowFormat::kBfloat16:
      return none_has_all_bits<uint16_t>(row, values, 0x7f80);
    case RowFormat::kFp8:
      return none_has_all_bits<uint8_t>(row, values, 0x7f);
    default:
      return is_sound_iq4_row(row, values);
  }
}

}  // namespace kvrelay
