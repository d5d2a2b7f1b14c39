// One n-gram table: which rows a token names, and where on disk they are.
#pragma once

#include <map>
#include <vector>

#include "lane/mapping.h"
#include "lane/row_format.h"

namespace kvrelay {

struct Shard {
  std::string path;
  uint64_t offset;  // of its first row in the file
  int64_t rows;
};

struct TableSpec {
  RowFormat format;
  int row_values;
  std::vector<Shard> shards;         // equally long, but the last may be shorter
  std::vector<int64_t> multipliers;  // one for each token of the longest n-gram
  // The heads of 2-grams, then as many of 3-grams, and so on. Each hashes into a range of rows.
  std::vector<int64_t> head_sizes, head_offsets;
};

class Table {
 public:
  // Throws std::invalid_argument unless every row that a token can name is in the files.
  explicit Table(TableSpec spec)
      : spec_(std::move(spec)), row_bytes_(kvrelay::row_bytes(format(), row_values())) {
    require(row_values() > 0 && (format() != RowFormat::kIq4Nl || row_values() % kIq4Values == 0),
            "a row of " + std::to_string(row_values()) + " values is not whole blocks");
    require(ngram_size() >= 2 && num_heads() > 0 && num_heads() % (ngram_size() - 1) == 0 &&
                spec_.head_offsets.size() == spec_.head_sizes.size(),
            "each n-gram length needs equally many heads, each with a size and an offset");
    map_shards();
    for (int head = 0; head < num_heads(); ++head) {
      const int64_t size = spec_.head_sizes[head], offset = spec_.head_offsets[head];
      require(size > 0 && offset >= 0 && size <= num_rows_ - offset,
              "the shards have " + std::to_string(num_rows_) + " rows, which don't cover head " +
                  std::to_string(head) + ": " + std::to_string(size) + " rows from " +
                  std::to_string(offset));
    }
  }

  RowFormat format() const { return spec_.format; }
  int row_values() const { return spec_.row_values; }
  size_t row_bytes() const { return row_bytes_; }
  int64_t num_rows() const { return num_rows_; }
  int num_heads() const { return spec_.head_sizes.size(); }
  int ngram_size() const { return spec_.multipliers.size(); }

  // Writes a row id for each head. token[-1] and on are the tokens before it. An n-gram doesn't reach back
  // past an EOS: from there on it sees only EOS.
  void hash(const int32_t* token, int32_t eos, int64_t* row_ids) const {
    const int heads_per_length = num_heads() / (ngram_size() - 1);
    uint64_t mixed = uint64_t(token[0]) * spec_.multipliers[0];
    bool ended = false;
    for (int back = 1, head = 0; back < ngram_size(); ++back) {
      ended |= token[-back] == eos;
      mixed ^= uint64_t(ended ? eos : token[-back]) * spec_.multipliers[back];
      for (; head < back * heads_per_length; ++head) {
        const int64_t size = spec_.head_sizes[head], remainder = int64_t(mixed) % size;
        row_ids[head] = spec_.head_offsets[head] + remainder + (remainder < 0 ? size : 0);
      }
    }
  }

  // Returns at once, with the number of pages that it asked for.
  int start_reading(int64_t row) const {
    const auto [file, offset] = locate(row);
    file->start_reading(offset, row_bytes_);
    return (offset + row_bytes_ - 1) / kPageBytes - offset / kPageBytes + 1;
  }

  // Valid until the next call. Null if the row can't be read.
  const std::byte* read(int64_t row) {
    // Each read leaves a page or more mapped, and in the end that would be the whole table.
    constexpr int kMaxMappedReads = 1024;
    if (++num_mapped_reads_ > kMaxMappedReads) {
      for (auto& [path, file] : files_) file.forget();
      num_mapped_reads_ = 1;
    }
    const auto [file, offset] = locate(row);
    return file->read(offset, row_bytes_);
  }

 private:
  static void require(bool condition, const std::string& message) {
    if (!condition) throw std::invalid_argument(message);
  }

  void map_shards() {
    for (const Shard& shard : spec_.shards) {
      const int64_t full = spec_.shards[0].rows;
      require(shard.rows > 0 && (shard.rows == full || (&shard == &spec_.shards.back() && shard.rows < full)),
              "shard " + std::to_string(shard_files_.size()) + " has " + std::to_string(shard.rows) +
                  " rows and shard 0 has " + std::to_string(full) + "; only the last may be shorter");
      MappedFile& file = files_.try_emplace(shard.path, shard.path).first->second;
      require(
          shard.offset <= file.size() && uint64_t(shard.rows) <= (file.size() - shard.offset) / row_bytes_,
          shard.path + " is truncated");
      shard_files_.push_back(&file);
      num_rows_ += shard.rows;
    }
  }

  std::pair<MappedFile*, size_t> locate(int64_t row) const {
    const int64_t shard = row / spec_.shards[0].rows, within = row % spec_.shards[0].rows;
    return {shard_files_[shard], spec_.shards[shard].offset + within * row_bytes_};
  }

  const TableSpec spec_;
  const size_t row_bytes_;
  std::map<std::string, MappedFile> files_;
  std::vector<MappedFile*> shard_files_;
  int64_t num_rows_ = 0;
  int num_mapped_reads_ = 0;
};

}  // namespace kvrelay
