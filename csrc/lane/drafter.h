// Guesses a sequence's next tokens from what followed the same tokens earlier in it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

namespace kvrelay {

// It scores its own guess at every new token, whether or not that guess was sent as a draft. So it backs off
// from a text where it is often wrong, and comes back when it would be right, at no cost to the model.
class NgramDrafter {
 public:
  explicit NgramDrafter(std::span<const int32_t> prompt) {
    for (int32_t token : prompt) append(token);
    match();
  }

  int size() const { return tokens_.size(); }

  void extend(std::span<const int32_t> generated) {
    for (int32_t token : generated) {
      if (length_ > 0) {
        float& chance = chances_[level(length_)];
        const bool right = tokens_[source_] == token;
        chance += kLearningRate * (right - chance);
        length_ = right ? length_ + 1 : 0;
        ++source_;
      }
      append(token);
      if (length_ < kLongEnough) match();
    }
  }

  // Stops before the first token whose chance, with all before it being right too, is below `min_chance`.
  std::vector<int32_t> propose(int max_tokens, float min_chance) const {
    std::vector<int32_t> draft;
    float chance = 1;
    for (int i = 0; length_ > 0 && i < max_tokens; ++i) {
      chance *= chances_[level(length_ + i)];
      if (chance < min_chance) break;
      const int from = source_ + i;  // in a loop, it runs on into the draft itself
      draft.push_back(from < size() ? tokens_[from] : draft[from - size()]);
    }
    return draft;
  }

 private:
  static constexpr int kLongEnough = 32, kMaxCandidates = 32;
  static constexpr float kLearningRate = 0.125;

  // Matches of 2, 3 to 4, 5 to 8, 9 to 16, and more tokens.
  static int level(int length) { return std::min<int>(std::bit_width(unsigned(length - 1)) - 1, 4); }

  void append(int32_t token) {
    const auto pair = [&] { return uint64_t(tokens_.back()) << 32 | uint32_t(token); };
    earlier_.push_back(tokens_.empty() ? 0 : std::exchange(latest_[pair()], size()));
    tokens_.push_back(token);
  }

  // Finds the longest earlier match of the sequence's end among the latest few, and the latest on a tie.
  void match() {
    if (tokens_.empty()) return;
    const int last = size() - 1;
    for (int at = earlier_[last], tried = 0; at > 0 && tried < kMaxCandidates; at = earlier_[at], ++tried) {
      int length = 2;
      while (length < kLongEnough && length <= at && tokens_[at - length] == tokens_[last - length]) ++length;
      if (length > length_) {
        length_ = length;
        source_ = at + 1;
      }
    }
  }

  std::vector<int32_t> tokens_;
  std::vector<int> earlier_;                  // by position: where its pair of tokens last ended before, or 0
  std::unordered_map<uint64_t, int> latest_;  // by pair of tokens: where it last ended
  int source_ = 0, length_ = 0;               // the `length_` tokens before `source_` are also the last ones
  std::array<float, 5> chances_ = {0.3, 0.5, 0.7, 0.85, 0.95};  // that a match goes on, by its level
};

}  // namespace kvrelay
