// Reads packed weights a stretch at a time: a few blocks of one panel, which the L1 cache can hold unpacked.
#pragma once

#include "kernels/vec_bytes.h"

namespace kvrelay::KVRELAY_ISA {

constexpr int kPanelVecs = kPanel / kLanes;
constexpr int kWordsBytes = kPanel * sizeof(uint32_t);  // one word of each column
constexpr int kChunkQuads = kChunk / 4;

// Gives a quad, which is four consecutive steps, as one level in each byte of a column's word.
template <int Width, bool HasLevels = false>
struct Codes {
  static constexpr int kHighest = HasLevels ? 255 : (1 << Width) - 1;

  [[gnu::always_inline]] static Bits quad(const QuantFormat& format, const std::byte* chunk, int quad,
                                          int vec) {
    constexpr int kLow = std::bit_floor(unsigned{Width}), kHigh = Width - kLow;
    const auto word = [&](int index) { return load<Bits>(chunk + index * kWordsBytes + vec * sizeof(Bits)); };
    Bits codes = word(quad % kLow) >> (quad / kLow * kLow) & 0x01010101u * ((1 << kLow) - 1);
    if constexpr (kHigh > 0) {
      const int shift = quad / kHigh * kHigh - kLow;
      const Bits high = word(kLow + quad % kHigh);
      codes |= (shift < 0 ? high << -shift : high >> shift) & 0x01010101u * (((1 << kHigh) - 1) << kLow);
    }
    return HasLevels ? look_up(format.levels, codes) : codes;
  }
};

// Calls body(Codes<...>{}) for a format with integer codes.
template <class Body>
void with_codes(const QuantFormat& format, const Body& body) {
  switch (format.bits) {
    case 2:
      return body(Codes<2>{});
    case 3:
      return body(Codes<3>{});
    case 4:
      return format.has_levels ? body(Codes<4, true>{}) : body(Codes<4>{});
    case 5:
      return body(Codes<5>{});
    case 6:
      return body(Codes<6>{});
    default:
      return body(Codes<8>{});
  }
}

// While some weights are multiplied, asks for as many that lie further on. It asks for a line from each of
// four pages in turn, because a core reads several pages at once faster than it reads one.
class Lookahead {
 public:
  // The requests are spread over so many calls.
  Lookahead(const std::byte* weights, size_t bytes, int num_calls)
      : next_((reinterpret_cast<uintptr_t>(weights) + kDistance) / kStep),
        end_(next_ + ceil_div(bytes, kStep)),
        steps_per_call_(ceil_div(bytes, kStep * num_calls)) {}

  [[gnu::always_inline]] void operator()() {
    for (const uintptr_t end = std::min(end_, next_ + steps_per_call_); next_ < end; ++next_) {
      const auto* line =
          reinterpret_cast<const char*>(next_ / kPageLines * kPages * kPage + next_ % kPageLines * 64);
#pragma GCC unroll 4
      for (int page = 0; page < kPages; ++page) __builtin_prefetch(line + page * kPage, 0, 2);
    }
  }

 private:
  static constexpr int kPage = 4096, kPageLines = kPage / 64, kPages = 4;
  static constexpr int kStep = kPages * 64, kDistance = (kPages + 1) * kPage;
  uintptr_t next_, end_, steps_per_call_;
};

class Stretch {
 public:
  static constexpr int kSteps = kMaxBlock, kChunks = kSteps / kChunk, kSpans = kSteps / kMinSpan;

  explicit Stretch(const MatrixPart& part) : format(*part.format), depth_(part.depth) {}

  // Finds the chunks from step `first` on, and works out each span's scales and mins.
  void open(const std::byte* panel, int first) {
    const int num_blocks = std::min(kSteps, depth_ - first) >> block_shift_;
    first_step = first;
    num_chunks = num_blocks * block_chunks_;
    start = panel + (first >> block_shift_) * block_bytes_;
    for (int b = 0; b < num_blocks; ++b) {
      const std::byte* codes = start + b * block_bytes_ + format.codes_offset * kPanel;
      for (int c = 0; c < block_chunks_; ++c)
        chunks[b * block_chunks_ + c] = codes + c * format.bits * kWordsBytes;
    }
    read_factors(format.scales, format.sub_scales, num_blocks, scales);
    if (has_mins()) read_factors(format.mins, format.sub_mins, num_blocks, mins);
  }

  Lookahead lookahead(int num_calls) const {
    return {start, (num_chunks * kChunk >> block_shift_) * block_bytes_, num_calls};
  }

  bool has_mins() const { return format.mins.type != QuantFormat::Number::kNone; }

  // From now on `chunks` are those of Codes<8>, with `offset` taken off each level.
  void unpack_to_bytes(uint8_t offset, Lookahead& lookahead) {
    with_codes(format, [&]<class C>(C) {
      const Bytes offsets = Bytes{} + offset;
      for (int c = 0; c < num_chunks; ++c) {
        lookahead();
        const std::byte* packed = std::exchange(chunks[c], reinterpret_cast<std::byte*>(bytes_[c]));
#pragma GCC unroll 2
        for (int vec = 0; vec < kPanelVecs; ++vec) {
#pragma GCC unroll 8
          for (int quad = 0; quad < kChunkQuads; ++quad)
            bytes_[c][quad][vec] = (Bytes)C::quad(format, packed, quad, vec) - offsets;
        }
      }
    });
  }

  // Calls emit(step, vec, weights) for each step of one chunk.
  template <class Emit>
  void for_each_weight(int chunk, const Emit& emit) const {
    const auto from_words = [&]<int WordSteps>(const auto& word_at, const auto& level_on_top) {
#pragma GCC unroll 1
      for (int word = 0; word < kChunk / WordSteps; ++word) {
        const int span = (chunk * kChunk + word * WordSteps) >> span_shift_;
#pragma GCC unroll 1
        for (int vec = 0; vec < kPanelVecs; ++vec) {
          const Bits words = word_at(word, vec);
          const Vec scale = scales[span][vec], min = has_mins() ? mins[span][vec] : Vec{};
#pragma GCC unroll 4
          for (int i = 0; i < WordSteps; ++i) {
            emit(word * WordSteps + i, vec,
                 level_on_top(words << (32 - 32 / WordSteps * (i + 1))) * scale - min);
          }
        }
      }
    };
    const auto stored = [&](int word, int vec) {
      return load<Bits>(chunks[chunk] + word * kWordsBytes + vec * sizeof(Bits));
    };
    if (format.float_codes == QuantFormat::Number::kFloat16) {
      from_words.template operator()<2>(stored, top_halves);
    } else if (format.float_codes == QuantFormat::Number::kE4m3) {
      from_words.template operator()<4>(stored, small_floats<4, 3>);
    } else {
      with_codes(format, [&]<class C>(C) {
        from_words.template operator()<4>(
            [&](int quad, int vec) { return C::quad(format, chunks[chunk], quad, vec); },
            [&](Bits words) { return to_floats((Ints)(words >> 24) - format.zero); });
      });
    }
  }

  const QuantFormat format;
  const std::byte* start;
  int first_step, num_chunks;
  const std::byte* chunks[kChunks];
  Vec scales[kSpans][kPanelVecs], mins[kSpans][kPanelVecs];

 private:
  // Calls body(read), where read(field, i) gives the field's i-th vector of numbers.
  template <class Body>
  static void with_reader(QuantFormat::Number type, const Body& body) {
    using enum QuantFormat::Number;
    using At = const std::byte*;
    switch (type) {
      case kInt8:
        return body([](At at, int i) { return to_floats(load_widened<int8_t>(at + i * kLanes)); });
      case kUint8:
        return body([](At at, int i) { return to_floats(load_widened<uint8_t>(at + i * kLanes)); });
      case kE4m3:
        return body([](At at, int i) {
          return small_floats<4, 3>((Bits)load_widened<uint8_t>(at + i * kLanes) << 24);
        });
      case kFloat16:
        return body([](At at, int i) { return load_halves(at + 2 * i * kLanes); });
      case kBfloat16:
        return body([](At at, int i) { return (Vec)(load_widened<uint16_t>(at + 2 * i * kLanes) << 16); });
      case kFloat32:
        return body([](At at, int i) { return load(at + 4 * i * kLanes); });
      case kNone:
        return body([](At, int) { return splat(1); });
    }
  }

  void read_factors(QuantFormat::Field of_blocks, QuantFormat::Field of_spans, int num_blocks,
                    Vec (&out)[kSpans][kPanelVecs]) const {
    const int count = 1 << (block_shift_ - span_shift_);
    const size_t block_bytes = block_bytes_;
    const std::byte *blocks = start + of_blocks.offset * kPanel, *spans = start + of_spans.offset * kPanel;
    with_reader(of_blocks.type, [&](const auto& read) {
      for (int b = 0; b < num_blocks; ++b) {
        for (int vec = 0; vec < kPanelVecs; ++vec) out[b * count][vec] = read(blocks + b * block_bytes, vec);
      }
    });
    if (count == 1 && of_spans.type == QuantFormat::Number::kNone) return;
    with_reader(of_spans.type, [&](const auto& read) {
      for (int b = 0; b < num_blocks; ++b) {
        for (int vec = 0; vec < kPanelVecs; ++vec) {
          const Vec factor = out[b * count][vec];
          for (int s = 0; s < count; ++s)
            out[b * count + s][vec] = factor * read(spans + b * block_bytes, s * kPanelVecs + vec);
        }
      }
    });
  }

  const int depth_;
  const int block_shift_ = std::countr_zero(unsigned(format.block)),
            span_shift_ = std::countr_zero(unsigned(format.span));
  const int block_chunks_ = format.block / kChunk;
  const size_t block_bytes_ = size_t(format.block_bytes) * kPanel;
  alignas(64) Bytes bytes_[kChunks][kChunkQuads][kPanelVecs];
};

}  // namespace kvrelay::KVRELAY_ISA
