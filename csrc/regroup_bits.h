// Loading packed weights spends its time here: it moves a plane's bits from a file's runs to the kernels'
// own. bit_planes.py describes planes and runs.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "kernels/quant_format.h"

namespace kvrelay {

struct PlaneMove {
  const uint8_t* from;  // the first block's plane
  uint8_t* to;          // its first chunk's run
  size_t num_blocks, from_block_stride, to_chunk_stride;
  int block_chunks, width, from_run;
};

// A Unit is as many bytes as move together, so it must divide the runs.
template <class Unit>
void regroup_bits(const PlaneMove& move) {
  const int width = move.width, num_layers = 8 / width, to_run = kChunk / num_layers;
  const Unit mask = Unit(-1) / 255 * ((1 << width) - 1);
  struct Source {
    int byte, shift;
  };
  std::vector<Source> sources;  // of a block's units, layer by layer
  for (int chunk = 0; chunk < move.block_chunks; ++chunk) {
    for (int byte = 0; byte < to_run; byte += sizeof(Unit)) {
      for (int code = chunk * kChunk + byte; code < (chunk + 1) * kChunk; code += to_run) {
        const int layer = code / move.from_run;
        sources.push_back(
            {layer / num_layers * move.from_run + code % move.from_run, layer % num_layers * width});
      }
    }
  }
  uint8_t* to = move.to;
  for (size_t block = 0; block < move.num_blocks; ++block) {
    const uint8_t* from = move.from + block * move.from_block_stride;
    const Source* source = sources.data();
    for (int chunk = 0; chunk < move.block_chunks; ++chunk, to += move.to_chunk_stride) {
      if (move.from_run == to_run) {
        std::memcpy(to, from + chunk * to_run, to_run);
        continue;
      }
      for (int byte = 0; byte < to_run; byte += sizeof(Unit)) {
        Unit gathered = 0, stored;
        for (int shift = 0; shift < 8; shift += width, ++source) {
          std::memcpy(&stored, from + source->byte, sizeof stored);
          gathered |= (stored >> source->shift & mask) << shift;
        }
        std::memcpy(to + byte, &gathered, sizeof gathered);
      }
    }
  }
}

}  // namespace kvrelay
